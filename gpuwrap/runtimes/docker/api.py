"""Launches that come through Docker's API. There need be no `docker` command to ask."""

from collections.abc import Mapping
from contextlib import suppress

from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes import monitors, scripts
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import Container
from gpuwrap.runtimes.docker import existing, machine, replica, settings
from gpuwrap.runtimes.docker.body import CreateBody, ExecBody
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.docker.tracker import DockerTracker
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.launch import Implicit
from gpuwrap.runtimes.oci import implicit
from gpuwrap.runtimes.oci.config import Config, read_spec
from gpuwrap.runtimes.oci.edits import Edits, Machine
from gpuwrap.runtimes.oci.exec import ExecLaunch
from gpuwrap.runtimes.oci.inspection import ownership
from gpuwrap.runtimes.oci.launch import OciLaunch
from gpuwrap.runtimes.oci.route import Route
from gpuwrap.settings.request import Share


class ApiCreate(OciLaunch[bytes]):
    """`POST /containers/create`. Compose's plan makes one from only the fields that matter."""

    def __init__(
        self, fields: object, name: str, daemon: Daemon, environment: dict[str, str]
    ) -> None:
        super().__init__("docker", "docker", environment)
        self._body, self._daemon = CreateBody(fields), daemon
        self.config = self._body.config
        self.spec = read_spec(self.config)
        self.variables = dict(self.config.variables)
        self.name = name
        self.image = self._body.image
        self.labels = self._body.labels
        self.replica = self._body.replica

    def ask_machine(self, grant: GrantedCards, cdi: bool) -> Machine:
        return machine.ask(lambda: self._daemon, self.config, grant, cdi)

    def runs_cdi_hooks_as_root(self, route: Route) -> bool:
        return machine.runs_cdi_hooks_as_root(self._daemon, route.way)

    def inspect_image(self, name: str) -> Inspection | None:
        return self._daemon.image(name)

    def apply(self, changes: Edits, machine: Machine) -> bytes:
        return self._body.apply(changes, self.environment)

    def unchanged(self) -> bytes:
        return self._body.with_variables({})

    def with_variables(self, variables: Mapping[str, str]) -> bytes:
        return self._body.with_variables(variables)

    def implicit_request(self) -> Implicit | None:
        """Like `unasked_cards`, except that a Compose service gets cards only if it asks."""
        must_ask = self.replica and not monitors.is_known_image(self.image)
        return None if must_ask else self._implicit()

    def unasked_cards(self) -> str:
        """Why the daemon's runtime would add cards though there is no GPU flag, if it would."""
        found = self._implicit()
        return found.cause if found else ""

    def check(self) -> None:
        self._daemon.check()

    def container(self) -> Container:
        return super().container()._replace(may_start_later=True, is_attached=False)

    def tracker(self) -> DockerTracker:
        return DockerTracker(self._daemon.socket)

    def earmarked(self) -> list[dict[str, Share]]:
        return machine.earmarked(lambda: self._daemon)

    def replaced(self) -> Container | None:
        """The replica's running container, which Compose stops before it starts the new one."""
        if not (self.replica and self.replica.number):
            return None
        for row in self._daemon.listed(label=f"{replica.PREFIX}project={self.replica.project}"):
            is_running = row["State"] in ("paused", "restarting", "running")
            is_same = is_running and replica.of(labels(row)) == self.replica
            if is_same and (owned := ownership(row, self._daemon)):
                socket = self._daemon.socket
                return Container(runtime="docker", place=socket, id=row["Id"], mark=owned.mark)
        return None

    def _implicit(self) -> Implicit | None:
        with suppress(Unreachable):  # It may be a name that the daemon will refuse by itself.
            if implicit.is_ruled_out(self.config, self.environment, self._daemon.image(self.image)):
                return None
        vendor = settings.vendors_by_runtime(self._daemon.info).get(self.config.runtime, "")
        return implicit.request(
            self.config, self.environment, vendor, lambda: self._daemon.image(self.image)
        )


class ApiExec(ExecLaunch[bytes]):
    """`POST /containers/NAME/exec`. Send the rewritten body to the id in `container()`."""

    def __init__(
        self, fields: object, container: str, daemon: Daemon, environment: dict[str, str]
    ) -> None:
        super().__init__("docker", "docker", environment)
        self._body, self._daemon = ExecBody(fields), daemon
        self.joins = container
        self.words = self._body.words
        self.is_attached = False
        self.variables = self._body.variables

    @property
    def title(self) -> str:
        return scripts.name(self.words)

    def apply(self, passed: list[str], variables: dict[str, str]) -> bytes:
        copies = {name: self.environment[name] for name in passed}
        return self._body.with_variables(copies | variables)

    def unchanged(self) -> bytes:
        return self._body.with_variables({})

    def with_variables(self, variables: Mapping[str, str]) -> bytes:
        return self._body.with_variables(variables)

    def tracker(self) -> DockerTracker:
        return DockerTracker(self._daemon.socket)

    def inspect(self, name: str) -> Inspection | None:
        return self._daemon.inspect(name)

    def config_of(self, found: Inspection) -> Config:
        return existing.config_of(found, self._daemon)
