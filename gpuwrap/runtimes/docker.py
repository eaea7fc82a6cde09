"""`docker run`."""

import os
from functools import cached_property

from gpuwrap.containers.docker import Daemon, find_socket, is_down
from gpuwrap.containers.model import Container, Store
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import tables
from gpuwrap.runtimes.gpu_flags import csv_field, csv_record
from gpuwrap.runtimes.grant import NVIDIA_LIST, Grant
from gpuwrap.runtimes.oci import OciJob

_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"


class DockerJob(OciJob):
    grammar = tables.DOCKER_RUN

    @cached_property
    def _socket(self) -> str:
        return find_socket(self.command.options, self.command.environment)

    def require_local(self) -> None:
        find_socket(self.command.options, self.command.environment)

    def attach_nvidia(self, grant: Grant) -> tuple[list[str], dict[str, str]]:
        if self.cdi_kind:
            return self.attach_by_cdi(grant)
        settings = dict(field.split("=", 1) for wish in self.wishes for field in wish.settings)
        variables = {NVIDIA_LIST: grant.uuids}
        if self.runtime.startswith("nvidia"):  # It reads only the environment.
            wanted = [each for each in settings.get("capabilities", "").split(",") if each != "gpu"]
            return [], {**variables, _CAPABILITIES: ",".join(wanted)} if any(wanted) else variables
        # Docker reads this value as CSV: without the inner quotes, "device=1,0" is one GPU.
        value = csv_field(f"device={grant.uuids}")
        if settings:
            value += "," + csv_record([f"{key}={text}" for key, text in settings.items()])
        return ["--gpus", value], variables

    def check(self) -> None:
        if not is_down(self._socket) and not os.access(self._socket, os.W_OK):
            raise Refusal(
                f"no permission to use the Docker daemon at {self._socket}",
                "Join its group, or write: sudo gpuwrap --pool 0,1 docker ...",
            )

    def container(self) -> Container:
        # With no daemon the client gives its own error, and then there is no container to look for.
        down = is_down(self._socket)
        return Container("docker", self._socket, self.restarts, daemon_was_down=down)

    def store(self) -> Store:
        return Daemon(self._socket)


JOB = DockerJob
