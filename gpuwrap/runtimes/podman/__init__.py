"""Podman. `launch` rewrites a launch, `tracker` follows its container, and `doctor` checks both."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuwrap.flags import Grammar
from gpuwrap.runtimes import oci
from gpuwrap.runtimes.menu import Action, LaunchGrammar, Menu
from gpuwrap.runtimes.runtime import Command, Runtime

if TYPE_CHECKING:
    from gpuwrap.finding import Finding
    from gpuwrap.gpus.device import Device
    from gpuwrap.runtimes.container import Container, Targets, Tracker
    from gpuwrap.runtimes.launch import Invocation, Launch
    from gpuwrap.system.processes import Process

_LATE = Grammar(f"{oci.LATE_SWITCHES} h,help", oci.LATE_VALUED)


class Podman(Runtime):
    name = "podman"
    menu = Menu(
        LaunchGrammar(
            f"{oci.LATE_SWITCHES} D,debug h,help noout r,remote v,version",
            f"""{oci.LATE_VALUED} config c,connection context H,host identity module out ssh tls-ca
            tls-cert tls-details tls-key url""",
        ),
        {
            **oci.CONTAINER_SUBCOMMANDS,
            "container": Menu(
                _LATE,
                {
                    **oci.CONTAINER_SUBCOMMANDS,
                    **dict.fromkeys(["clone", "restore"], Action.START),
                    "runlabel": Action.UNSUPPORTED,
                },
            ),
            "pod": Menu(_LATE, dict.fromkeys(["clone", "restart", "start"], Action.START)),
            "kube": Menu(_LATE, {"play": Action.UNSUPPORTED}),
            "play": Menu(_LATE, {"kube": Action.UNSUPPORTED}),
            "compose": Menu(
                Grammar(oci.COMPOSE_SWITCHES, oci.COMPOSE_VALUED),
                dict.fromkeys(oci.COMPOSE_STARTS, Action.UNSUPPORTED),
            ),
        },
    )
    late_globals = _LATE
    gpu_words = oci.GPU_WORDS

    def launch(self, command: Command) -> "Launch[Invocation]":
        from gpuwrap.runtimes.podman.launch import PodmanExec, PodmanRun

        return PodmanExec(command) if command.subcommand == "exec" else PodmanRun(command)

    def targets(self, command: Command) -> "Targets":
        from gpuwrap.runtimes.podman import existing

        return existing.targets(command)

    def diagnose(self, command: Command, cards: "list[Device]", cdi: bool) -> "Iterable[Finding]":
        from gpuwrap.runtimes.podman import doctor

        return doctor.check(command, cards, cdi)

    def may_add_gpus(self, command: Command) -> bool:
        from gpuwrap.runtimes.podman import settings

        return settings.may_add_gpus(command)

    def tracker(self, container: "Container", uid: int, env: dict[str, str]) -> "Tracker | None":
        from gpuwrap.runtimes.podman import tracker

        return tracker.callers_own(container, env)

    def may_run(self, lease: str, client: "Process", uid: int, container: "Container") -> bool:
        from gpuwrap.runtimes.podman import tracker

        return tracker.may_run(client, uid)


RUNTIME = Podman()
