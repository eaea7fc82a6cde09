"""A project's services, as Compose itself reads them from its files, and their containers."""

import os
import re
import subprocess
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from gpuwrap import flags
from gpuwrap.compose.line import Line
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.client import documents, labels
from gpuwrap.runtimes.docker import replica
from gpuwrap.runtimes.docker.body import Json
from gpuwrap.runtimes.docker.daemon import PATIENT_SECONDS, Daemon
from gpuwrap.runtimes.docker.existing import can_compute
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.runtimes.docker.settings import find_socket, socket_of
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.oci.inspection import name_of, ownership
from gpuwrap.settings.request import Share


class Unreadable(Unreachable):
    """Compose does not show the project, as when a file has a mistake."""


class Existing(NamedTuple):
    """A container of the project."""

    replica: Replica
    id: str
    name: str
    is_running: bool
    config_hash: str
    mark: str
    cards: dict[str, Share]
    """Those that gpuwrap gave it."""
    has_unleased_cards: bool
    """Whether it was made without gpuwrap, and can compute on a GPU."""


class Project:
    def __init__(
        self, line: Line, daemon: Daemon, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """`meanwhile` is called while Compose reads the project's files."""
        self._line, self._daemon = line, daemon
        self._pipes = [each for each in map(_keep_if_piped, line.files) if each is not None]
        try:
            self.name, services = self._config(meanwhile)
        except Unreadable:  # `start` and `restart` need no file, if they are told the name.
            self.name = flags.last(line.command.options, "project-name")
            if line.creates or not self.name:
                raise
            services = {each.replica.service: {} for each in self.containers()}
            services = {name: {} for name in line.services} or services
        self.services = {name: each for name, each in services.items() if line.acts_on(name)}
        """Those that the line acts on."""

    def stop_name(self, service: str) -> str:
        """The name by which `down` cancels a wait for one service or, given none, for any."""
        return f"compose {self._daemon.socket} {self.name}/{service}"

    def containers(self) -> list[Existing]:
        """Without those of `compose run`."""
        found = []
        for each in self._daemon.having(f"{replica.PREFIX}project={self.name}"):
            if not ((own := replica.of(given := labels(each))) and own.number):
                continue
            owned = ownership(each, self._daemon)
            found.append(
                Existing(
                    own,
                    each["Id"],
                    name_of(each),
                    each["State"]["Running"],
                    given.get(f"{replica.PREFIX}config-hash", ""),
                    owned.mark if owned else "",
                    owned.cards if owned else {},
                    not owned and can_compute(each, self._daemon),
                )
            )
        return found

    def count(self, service: str) -> int:
        fields = self.services[service]
        configured = fields.get("scale", (fields.get("deploy") or {}).get("replicas", 1))
        return 0 if "provider" in fields else self._line.scales.get(service, int(configured))

    def has_changed(self, container: Existing) -> bool:
        """Whether Compose will make the container anew. False if that cannot be told.

        Compose hashes some services only after it has added a socket, or other containers' ids.
        """
        service = self.services[container.replica.service]
        shared = (service.get(key, "") for key in ("ipc", "network_mode", "pid"))
        refers_to_others = any(each.startswith("service:") for each in shared)
        if refers_to_others or service.get("volumes_from") or service.get("use_api_socket"):
            return False
        return self._hashes.get(container.replica.service) != container.config_hash

    def is_orphan(self, container: Existing) -> bool:
        return container.replica.service not in self._all_services

    def body(self, own: Replica) -> Json:
        """What bears on GPUs in the request with which Compose will create this container."""
        service = self.services[own.service]
        variables = service.get("environment", {}) | ({} if own.number else self._line.variables)
        reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {})
        requests = list(map(_request, [*reserved.get("devices", []), *service.get("gpus", [])]))
        devices = [e if isinstance(e, str) else e["source"] for e in service.get("devices", [])]
        if names := [each for each in devices if not each.startswith("/")]:
            requests.append({"Driver": "cdi", "DeviceIDs": names})
        host = {
            "Binds": [f"{e.get('source')}:{e.get('target')}" for e in service.get("volumes", [])],
            "DeviceCgroupRules": service.get("device_cgroup_rules"),
            "DeviceRequests": requests,
            "Devices": [{"PathOnHost": each} for each in devices if each.startswith("/")],
            "Privileged": service.get("privileged"),
            "RestartPolicy": {"Name": service.get("restart") if own.number else ""},
            "Runtime": service.get("runtime"),
        }
        entries = [f"{name}={value}" for name, value in variables.items() if value is not None]
        image = service.get("image")
        return {"Env": entries, "HostConfig": host, "Image": image, "Labels": own.labels()}

    def _config(self, meanwhile: Callable[[], None]) -> tuple[str, dict[str, Json]]:
        printed = self._ask("config", "--format=json", *self._line.services, meanwhile=meanwhile)
        for document, _ in documents(printed):
            if "name" in document:
                return document["name"], document.get("services") or {}
        raise Unreadable("Compose does not print the project as JSON")

    @cached_property
    def _hashes(self) -> dict[str, str]:
        """Compose makes a container anew if its service's hash differs from its label."""
        printed = self._ask("--profile=*", "config", f"--hash={','.join(self.services)}")
        return dict(re.findall(r"(?m)^(\S+) ([0-9a-f]{64})$", printed))

    @cached_property
    def _all_services(self) -> list[str]:
        return self._ask("--profile=*", "config", "--services").split()

    def _ask(self, *words: str, meanwhile: Callable[[], None] = lambda: None) -> str:
        command = self._line.command
        asker = command.client()
        try:
            with subprocess.Popen(
                [asker.path, *command.head[1:-1], *words],
                env=asker.environment,
                stdin=None if 0 in self._pipes else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                close_fds=False,
            ) as compose:
                meanwhile()
                printed, complaint = compose.communicate()
        finally:
            for descriptor in self._pipes:
                os.lseek(descriptor, 0, os.SEEK_SET)
        if compose.returncode:
            raise Unreadable(complaint.strip().rpartition("\n")[2][:300] or "Compose fails")
        return printed


def daemon_of(command: Command) -> Daemon:
    """The daemon that this Compose would use. It is refused if it is remote, or does not answer."""
    client = command.client()
    client.options = [each for each in client.options if each.name in ("config", "context", "host")]
    is_plugin = "compose" in command.name.split()
    socket = socket_of(client) if is_plugin else find_socket(client.options, client.environment)
    daemon = Daemon(socket, PATIENT_SECONDS)
    daemon.check()
    return daemon


def _request(device: dict[str, Any]) -> Json:
    return {
        "Capabilities": [device.get("capabilities") or []],
        "Count": -1 if device.get("count") == "all" else device.get("count"),
        "DeviceIDs": device.get("device_ids"),
        "Driver": device.get("driver"),
    }


def _keep_if_piped(path: str) -> int | None:
    """Put a copy in place of a file that can be read only once, and return its descriptor."""
    if not (found := re.fullmatch("-|/dev/stdin|/(?:dev|proc/self)/fd/([0-9]+)", path)):
        return None
    descriptor = int(found[1] or 0)
    with open(descriptor, "rb", closefd=False) as piped, open(os.memfd_create(""), "wb") as copy:
        copy.write(piped.read())
        copy.seek(0)
        os.dup2(copy.fileno(), descriptor)
    return descriptor
