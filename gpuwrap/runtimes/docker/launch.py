"""The lines `docker run`, `create` and `exec`."""

from collections.abc import Iterable
from functools import cached_property

from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.docker import existing, machine, settings
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.docker.settings import find_socket, socket_of
from gpuwrap.runtimes.docker.tracker import DockerTracker
from gpuwrap.runtimes.launch import Implicit, Invocation
from gpuwrap.runtimes.menu import LaunchGrammar
from gpuwrap.runtimes.oci import implicit
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.edits import Edits, Machine
from gpuwrap.runtimes.oci.exec import ExecLine
from gpuwrap.runtimes.oci.grammars import RUN_SWITCHES, RUN_VALUED
from gpuwrap.runtimes.oci.route import Route
from gpuwrap.runtimes.oci.run_line import RunLine, repeated
from gpuwrap.settings.request import Share

RUN = LaunchGrammar(
    f"{RUN_SWITCHES} use-api-socket",
    f"""{RUN_VALUED}
    cpu-count cpu-percent domainname health-start-interval io-maxbandwidth io-maxiops isolation link
    link-local-ip net-alias umask volume-driver
    """,
)


class DockerRun(RunLine):
    grammar = RUN
    _found: Daemon
    _configured = ""
    """The socket that the client's settings named when the daemon was `_found`."""

    def ask_machine(self, grant: GrantedCards, cdi: bool) -> Machine:
        return machine.ask(self._daemon, self.config, grant, cdi)

    def runs_cdi_hooks_as_root(self, route: Route) -> bool:
        return machine.runs_cdi_hooks_as_root(self._daemon(), route.way)

    def apply(self, changes: Edits, machine: Machine) -> Invocation:
        find_socket(self.command.options, self.environment)  # This refuses a remote daemon.
        return super().apply(changes, machine)

    def unset_options(self, names: Iterable[str]) -> list[str]:
        # A name alone, which the client's environment lacks, makes the daemon drop the variable.
        return repeated("-e", names)

    def inspect_image(self, name: str) -> Inspection | None:
        return settings.inspector(self.command.client()).image(name)

    def implicit_request(self) -> Implicit | None:
        vendor = settings.gpu_runtimes(self.command).get(self.config.runtime, "")
        return implicit.request(self.config, self.environment, vendor, self.pulled_image)

    def check(self) -> None:
        self._daemon().check()

    def earmarked(self) -> list[dict[str, Share]]:
        return machine.earmarked(self._daemon)

    def tracker(self) -> DockerTracker:
        return DockerTracker(self._daemon().socket)

    def _daemon(self) -> Daemon:
        # Look each time: `docker context use` during a wait sends the client to another daemon.
        configured = find_socket(self.command.options, self.environment)
        if configured != self._configured:
            self._found, self._configured = Daemon(socket_of(self.command.client())), configured
        return self._found


class DockerExec(ExecLine):
    def tracker(self) -> DockerTracker:
        return DockerTracker(self._socket)

    def inspect(self, name: str) -> Inspection | None:
        found = self._inspector.containers(name)
        return found[0] if found else None

    def config_of(self, found: Inspection) -> Config:
        return existing.config_of(found, self._inspector)

    @cached_property
    def _socket(self) -> str:
        return socket_of(self.command.client())

    @cached_property
    def _inspector(self) -> settings.Inspector:
        return settings.inspector(self.command.client())
