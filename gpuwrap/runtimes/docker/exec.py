"""The line `docker exec`."""

from functools import cached_property

from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.docker import existing, settings
from gpuwrap.runtimes.docker.settings import socket_of
from gpuwrap.runtimes.docker.tracker import DockerTracker
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.exec import ExecLine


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
