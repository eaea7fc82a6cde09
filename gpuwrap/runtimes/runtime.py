"""What gpuwrap needs from a container runtime.

A runtime sets `name` and `menu`, and returns a `job.Launch` for each launch. If its containers can
outlive the client's process, it also has a `container.Tracker`. Methods import what they need when
they are called, so that a command which is passed through loads none of it.
"""

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.command import Command, Menu

TYPE_CHECKING = False  # `typing` is too slow to load.
if TYPE_CHECKING:
    from gpuwrap.runtimes.container import Container, Target, Tracker
    from gpuwrap.runtimes.launch import Launch
    from gpuwrap.system.processes import Process

REQUEST_VARIABLES = "GPUWRAP_GPUS", "GPUWRAP_MEMORY", "GPUWRAP_MODEL"


class Runtime:
    """Used as it is, it stands for no runtime: the command runs on the host."""

    name = ""
    """Its key in `RUNTIMES`, which leases store."""
    menu = Menu(Grammar(), {})
    late_globals = Grammar()
    """The global options that may also follow a subcommand."""
    gpu_words: tuple[str, ...] = ()
    """A shim reads a launch in full if one of these is part of a word of its line..."""
    gpu_variables: tuple[str, ...] = ()
    """...or if one of these variables is set."""
    env_prefixes: tuple[str, ...] = ()
    """If its containers inherit the client's variables: the prefixes that override those."""
    preparations: tuple[str, ...] = ()
    """Subcommands that take no card, but that an engine runs with the same prefix as a launch."""
    restarts_containers = True
    """If not, a container has ended when its first process has, and /proc alone can show that."""

    # Reading a command.

    def read(self, words: list[str], environment: dict[str, str]) -> Command:
        return Command(self, words, environment).follow(self.menu)

    def can_rewrite(self, name: str, path: str) -> bool:
        """Whether gpuwrap can control the cards of the program `name`, found at `path`."""
        return True

    def launch(self, command: Command) -> "Launch":
        """For a command with the action LAUNCH or ENTER."""
        from gpuwrap.runtimes.host import HostLaunch

        return HostLaunch(command)

    def asks_on_entering(self, command: Command) -> bool:
        """For the action ENTER: whether the line's own options ask gpuwrap for cards."""
        if not any("GPUWRAP_" in word for word in command.rest):
            return False
        return any(name in REQUEST_VARIABLES for name in self.launch(command).variables)

    def targets(self, command: Command) -> "list[Target]":
        """For a command with the action START: ask which of gpuwrap's containers it will start."""
        return []

    def may_add_gpus(self, command: Command) -> bool:
        """Whether its own settings can give cards to a launch that has no GPU flag."""
        return False

    # Judging a lease for a caller other than its keeper. See `state.liveness`.

    def tracker(self, container: "Container", uid: int, env: dict[str, str]) -> "Tracker | None":
        """A tracker for the container of user `uid`, if this caller would use that one anyway.

        Any other tracker would truthfully say that it has no such container. And another user's
        record must not choose what this caller runs or connects to.
        """
        return None

    def may_run(self, lease: str, client: "Process", uid: int, container: "Container") -> bool:
        """False only if /proc shows nothing that is the container, or that may yet start it."""
        return True
