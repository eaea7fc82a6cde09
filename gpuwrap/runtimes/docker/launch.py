"""The lines `docker run` and `create`.

Behind a shim, most of them are only read. What it takes to rewrite one is imported when it is used.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuwrap import flags
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.docker import settings
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.docker.settings import find_socket, socket_of
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.launch import Implicit, Invocation
from gpuwrap.runtimes.menu import LaunchGrammar
from gpuwrap.runtimes.oci import implicit
from gpuwrap.runtimes.oci.grammars import RUN_SWITCHES, RUN_VALUED
from gpuwrap.runtimes.oci.run_line import RunLine, repeated
from gpuwrap.settings.request import Share

if TYPE_CHECKING:
    from gpuwrap.runtimes.docker.tracker import DockerTracker
    from gpuwrap.runtimes.oci.edits import Edits, Machine
    from gpuwrap.runtimes.oci.route import Route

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

    def ask_machine(self, grant: GrantedCards, cdi: bool) -> "Machine":
        from gpuwrap.runtimes.docker import machine

        return machine.ask(self._daemon, self.config, grant, cdi)

    def runs_cdi_hooks_as_root(self, route: "Route") -> bool:
        from gpuwrap.runtimes.docker import machine

        return machine.runs_cdi_hooks_as_root(self._daemon(), route.way)

    def apply(self, changes: "Edits", machine: "Machine") -> Invocation:
        find_socket(self.command.options, self.environment)  # This refuses a remote daemon.
        return super().apply(changes, machine)

    def unset_options(self, names: Iterable[str]) -> list[str]:
        # A name alone, which the client's environment lacks, makes the daemon drop the variable.
        return repeated("-e", names)

    def inspect_image(self, name: str) -> Inspection | None:
        return settings.inspector(self.command.client()).image(name)

    def implicit_request(self) -> Implicit | None:
        if implicit.is_ruled_out(self.config, self.environment, self._image_at_hand()):
            return None
        vendor = settings.gpu_runtimes(self.command).get(self.config.runtime, "")
        return implicit.request(self.config, self.environment, vendor, self.pulled_image)

    def check(self) -> None:
        self._daemon().check()

    def earmarked(self) -> list[dict[str, Share]]:
        from gpuwrap.runtimes.docker import machine

        return machine.earmarked(self._daemon)

    def tracker(self) -> "DockerTracker":
        from gpuwrap.runtimes.docker.tracker import DockerTracker

        return DockerTracker(self._daemon().socket)

    def _image_at_hand(self) -> Inspection | None:
        """The image that the container will have, if the daemon itself can show it at once."""
        inspector = settings.inspector(self.command.client())
        may_change = flags.last(self.options, "pull") == "always"
        if isinstance(inspector, Daemon) and not (
            may_change or flags.values(self.options, "platform")
        ):
            with suppress(Unreachable):
                return inspector.image(self.image)
        return None

    def _daemon(self) -> Daemon:
        # Look each time: `docker context use` during a wait sends the client to another daemon.
        configured = find_socket(self.command.options, self.environment)
        if configured != self._configured:
            self._found, self._configured = Daemon(socket_of(self.command.client())), configured
        return self._found
