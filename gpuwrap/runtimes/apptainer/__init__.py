"""Apptainer and Singularity. `launch` rewrites a launch, and `tracker` follows an instance."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.apptainer import settings
from gpuwrap.runtimes.apptainer.settings import PRODUCTS
from gpuwrap.runtimes.menu import Action, LaunchGrammar, Menu
from gpuwrap.runtimes.runtime import Command, Runtime

if TYPE_CHECKING:
    from gpuwrap.finding import Finding
    from gpuwrap.gpus.device import Device
    from gpuwrap.runtimes.container import Container
    from gpuwrap.runtimes.launch import Invocation, Launch
    from gpuwrap.system.processes import Process


class Apptainer(Runtime):
    name = "apptainer"
    menu = Menu(
        LaunchGrammar(
            "build-config d,debug h,help nocolor q,quiet s,silent v,verbose version", "c,config"
        ),
        {
            **dict.fromkeys(["exec", "run", "shell", "test"], Action.LAUNCH),
            "instance": Menu(Grammar("h,help"), dict.fromkeys(["run", "start"], Action.LAUNCH)),
        },
    )
    gpu_words = "--gpus", "--nv", "--rocm", "instance://"
    gpu_variables = tuple(f"{a}_{b}" for a in PRODUCTS for b in ("NV", "NVCCLI", "ROCM"))
    preparations = "", "pull"  # As miniwdl's `exe` does. The first is for --version.
    restarts_containers = False

    def launch(self, command: Command) -> "Launch[Invocation]":
        from gpuwrap.runtimes.apptainer.launch import ApptainerLaunch

        return ApptainerLaunch(command)

    def diagnose(self, command: Command, cards: "list[Device]", cdi: bool) -> "Iterable[Finding]":
        from gpuwrap.runtimes.apptainer import doctor

        return doctor.check(command, cards)

    def may_add_gpus(self, command: Command) -> bool:
        return bool(settings.always_used(command))

    def may_run(self, lease: str, client: "Process", uid: int, container: "Container") -> bool:
        from gpuwrap.runtimes.apptainer import tracker

        return tracker.has_processes(lease, uid, container)


RUNTIME = Apptainer()
