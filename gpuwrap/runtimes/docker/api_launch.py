"""A container that is created through the API. There need be no `docker` command to ask."""

from gpuwrap.runtimes.client import labels
from gpuwrap.runtimes.command import Command
from gpuwrap.runtimes.container import LABEL, Container
from gpuwrap.runtimes.docker import RUNTIME, replica, settings
from gpuwrap.runtimes.docker.body import Body
from gpuwrap.runtimes.docker.launch import DockerLaunch
from gpuwrap.runtimes.docker.tracker import Daemon
from gpuwrap.runtimes.oci import implicit


class ApiLaunch(DockerLaunch):
    def __init__(self, body: Body, daemon: Daemon, environment: dict[str, str]) -> None:
        environment = environment | {"DOCKER_HOST": f"unix://{daemon.place}"}
        super().__init__(Command(RUNTIME, body.words, environment).follow(RUNTIME.menu))
        self.body, self._daemon = body, daemon

    def tracker(self) -> Daemon:
        return self._daemon

    def container(self) -> Container:
        return super().container()._replace(may_start_later=True, is_attached=False)

    def implicit_request(self) -> str:
        """A Compose service gets cards only if it asks. See `unasked_cards`."""
        return "" if self.body.replica else self.unasked_cards()

    def unasked_cards(self) -> str:
        """Why the daemon's runtime would add cards though there is no GPU flag, if it would."""
        vendor = settings.vendors_by_runtime(self._daemon.info).get(self.oci_runtime, "")
        return implicit.cause(self, vendor, lambda _: self._daemon.image(self.body.image))

    def replaced(self) -> Container | None:
        """Compose creates a replica's new container first, and stops the old one before a start."""
        if not ((own := self.body.replica) and own.number):
            return None
        for found in self._daemon.having(f"{replica.PREFIX}project={own.project}"):
            mark = labels(found).get(LABEL)
            if mark and replica.of(labels(found)) == own and found["State"]["Running"]:
                return Container("docker", self._daemon.place, id=found["Id"], mark=mark)
        return None
