"""`docker run` and `create`."""

from gpuwrap.containers.docker import Daemon, find_socket
from gpuwrap.containers.model import Container, Store
from gpuwrap.runtimes import tables
from gpuwrap.runtimes.gpu_flags import csv_field, csv_record
from gpuwrap.runtimes.grant import NVIDIA_LIST, Grant
from gpuwrap.runtimes.oci import OciJob

_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"


class DockerJob(OciJob):
    grammar = tables.DOCKER_RUN
    _daemon: Daemon

    def require_local(self) -> None:
        self._daemon = Daemon(find_socket(self.command.options, self.command.environment))

    def attach_nvidia(self, grant: Grant) -> tuple[list[str], dict[str, str]]:
        if self.cdi_kind or self.prefers_cdi:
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
        self.require_local()
        self._daemon.check()

    def container(self) -> Container:
        self.require_local()  # Afresh: `docker context use` during a wait redirects the client.
        return Container("docker", self._daemon.socket, self.restarts)

    def store(self) -> Store:
        return self._daemon


JOB = DockerJob
