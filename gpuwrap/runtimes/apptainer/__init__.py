"""Apptainer and Singularity. `job` rewrites a launch, and `tracker` follows an instance."""

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.command import Action, Command, LaunchGrammar, Menu
from gpuwrap.runtimes.runtime import Runtime

TYPE_CHECKING = False  # `typing` is too slow to load.
if TYPE_CHECKING:
    from gpuwrap.runtimes.container import Container
    from gpuwrap.runtimes.launch import Launch
    from gpuwrap.system.processes import Process

# Both prefixes are set: Apptainer prints a notice for the old one alone, and Singularity does not
# know the new one.
PRODUCTS = "APPTAINER", "SINGULARITY"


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
    env_prefixes = tuple(f"{product}ENV_" for product in PRODUCTS)
    preparations = "", "pull"  # As miniwdl's `exe` does. The first is for --version.
    restarts_containers = False

    def launch(self, command: Command) -> "Launch":
        from gpuwrap.runtimes.apptainer.launch import ApptainerLaunch

        return ApptainerLaunch(command)

    def may_add_gpus(self, command: Command) -> bool:
        from gpuwrap.runtimes.apptainer import settings

        return bool(settings.always_used(command))

    def may_run(self, lease: str, client: "Process", uid: int, container: "Container") -> bool:
        from gpuwrap.runtimes.apptainer import tracker

        return tracker.has_processes(lease, uid, container)


RUNTIME = Apptainer()
