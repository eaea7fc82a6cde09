"""`docker run`, `create`, `start` and `restart`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import MappingProxyType

from gpuwrap.finding import Finding
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA, Device
from gpuwrap.runtimes.command import LaunchGrammar
from gpuwrap.runtimes.container import Container, Unreachable
from gpuwrap.runtimes.docker import settings, toolkit
from gpuwrap.runtimes.docker.settings import find_socket, socket_of
from gpuwrap.runtimes.docker.tracker import Daemon
from gpuwrap.runtimes.oci import implicit
from gpuwrap.runtimes.oci.grammars import RUN_SWITCHES, RUN_VALUED, STARTS
from gpuwrap.runtimes.oci.launch import OciLaunch
from gpuwrap.runtimes.oci.route import Route, Way, by_cdi_name, by_uuid
from gpuwrap.runtimes.oci.start import StartCommand

RUN = LaunchGrammar(
    f"{RUN_SWITCHES} use-api-socket",
    f"""{RUN_VALUED}
    cpu-count cpu-percent domainname health-start-interval io-maxbandwidth io-maxiops isolation link
    link-local-ip net-alias umask volume-driver
    """,
)


class DockerLaunch(OciLaunch):
    grammar = RUN
    safe_policies = MappingProxyType({"always": "unless-stopped", "on-failure": "no"})
    _daemon: Daemon
    _configured = ""
    """The socket that the client's settings named when the daemon was found."""

    def require_local(self) -> None:
        find_socket(self.command.options, self.command.environment)

    def route(self, cards: Sequence[Device]) -> Route:
        """Keep to the command's own route if it has one. Else use --gpus, if the daemon has it."""
        if self.names_by_cdi or self.prefers_cdi:
            with suppress(Unreachable):
                return self._by_cdi(cards)
            return by_uuid(Way.CDI, cards, is_known=False)
        names_runtime = vendors.get(NVIDIA).is_runtime(self.oci_runtime)
        with suppress(Unreachable):  # A wrong route by UUID fails, and attaches no other card.
            daemon = self.tracker()
            setup = toolkit.read(daemon, cards)
            if names_runtime:
                return setup.by_variable(cards)
            if not setup.mode and toolkit.hook(daemon):
                return by_uuid(Way.GPUS, cards)
            return self._without_hook(cards, setup)
        return by_uuid(Way.VARIABLE if names_runtime else Way.GPUS, cards, is_known=False)

    def _without_hook(self, cards: Sequence[Device], setup: toolkit.Toolkit) -> Route:
        info = self.tracker().info
        if "Docker Desktop" in info.get("OperatingSystem", ""):  # It brings its own toolkit.
            return by_uuid(Way.GPUS, cards)
        listed = info["Runtimes"].items()
        runtimes = [name for name, e in listed if settings.is_vendors_runtime(NVIDIA, name, e)]
        if (self.oci_runtime or info.get("DefaultRuntime")) in runtimes:
            return setup.by_variable(cards)
        if setup.mode and runtimes and not self.oci_runtime:
            return setup.by_variable(cards)._replace(runtime=min(runtimes))
        if (by_cdi := self._by_cdi(cards)).is_known:
            return by_cdi
        by_hand = self.lists_nodes and not any(each.name == "gpus" for each in self.options)
        return by_uuid(Way.NODES if by_hand else Way.GPUS, cards, is_known=False)

    def _by_cdi(self, cards: Sequence[Device]) -> Route:
        folders = self.tracker().info.get("CDISpecDirs") or ()
        return by_cdi_name(Way.CDI, cards, folders, self.cdi_kind)

    def unset_options(self, names: list[str]) -> list[str]:
        # A name alone, which the client's environment lacks, makes the daemon drop the variable.
        return [word for name in names for word in ("-e", name)]

    def implicit_request(self) -> str:
        runtimes = settings.gpu_runtimes(self.command)
        return implicit.cause(self, runtimes.get(self.oci_runtime, ""))

    def diagnose(self, cards: list[Device]) -> Iterator[Finding]:
        from gpuwrap.runtimes.docker import doctor

        return doctor.check(self, cards)

    def check(self) -> None:
        self.tracker().check()

    def container(self) -> Container:
        return Container(
            "docker", self.tracker().place, self.restarts, is_attached=self.is_attached
        )

    def tracker(self) -> Daemon:
        # Look each time: `docker context use` during a wait sends the client to another daemon.
        configured = find_socket(self.command.options, self.command.environment)
        if configured != self._configured:
            self._daemon, self._configured = Daemon(socket_of(self.command.client())), configured
        return self._daemon


class DockerStart(StartCommand):
    grammars = STARTS

    def tracker(self) -> Daemon:
        daemon = Daemon(socket_of(self.client))
        daemon.check()
        return daemon
