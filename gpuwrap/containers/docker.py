"""The Docker daemon: which one a command uses, and what it says about a container."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gpuwrap.console import quoted
from gpuwrap.containers.model import Inspection, Store, Unreachable
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option, last
from gpuwrap.system import processes
from gpuwrap.system.processes import Process

if TYPE_CHECKING:
    from docker import APIClient

DEFAULT_SOCKET = "/var/run/docker.sock"
_ANSWER_SECONDS = 10


class Daemon(Store):
    def __init__(self, socket: str) -> None:
        self._socket = socket

    def inspect(self, label: str) -> list[Inspection]:
        from docker.errors import NotFound

        found = []
        with self._client() as client:
            for listed in client.containers(all=True, quiet=True, filters={"label": label}):
                with suppress(NotFound):  # --rm took it meanwhile.
                    found.append(client.inspect_container(listed["Id"]))
        return found

    def remove(self, container_id: str) -> None:
        with self._client() as client:
            client.remove_container(container_id)

    def is_active(self, found: Inspection) -> bool:
        return any(found["State"].get(key) for key in ("Running", "Paused", "Restarting"))

    def process(self, found: Inspection) -> Process | None:
        # The PID is in the daemon's namespace. If that is not ours, it is some other process here.
        pid = found["State"]["Pid"]
        return Process.find(pid) if found["Id"].encode() in processes.read(pid, "cgroup") else None

    @contextmanager
    def _client(self) -> Iterator["APIClient"]:
        # A new connection each time. A daemon that is shutting down accepts none, but on an old one
        # it would report as exited the containers that it will restart when it returns.
        from docker import APIClient
        from docker.errors import DockerException

        try:
            url = f"unix://{self._socket}"
            with closing(APIClient(url, version="auto", timeout=_ANSWER_SECONDS)) as client:
                yield client
        except (DockerException, OSError) as error:
            raise Unreachable(f"the Docker daemon at {self._socket} does not answer") from error


def is_down(socket: str) -> bool:
    """Whether it is certain that no daemon listens there."""
    import _socket  # `socket` takes milliseconds to load, and every launch comes this way.

    with closing(_socket.socket(_socket.AF_UNIX)) as probe:
        probe.setblocking(False)
        try:
            probe.connect(socket)
        except OSError as error:
            return isinstance(error, FileNotFoundError | ConnectionRefusedError)
    return False


def find_socket(options: list[Option], environment: dict[str, str]) -> str:
    """The socket that the client picks, given its global options. A remote daemon is refused."""
    address, origin = _address(options, environment)
    if address in ("", "unix://"):
        return DEFAULT_SOCKET
    if not address.startswith("unix://"):
        raise Refusal(
            f"{origin} selects the remote Docker daemon {quoted(address)}",
            "Its GPUs may not be this machine's. Run gpuwrap there, or use a unix:// socket.",
        )
    return os.path.abspath(address.removeprefix("unix://"))


def usual_sockets(environment: dict[str, str]) -> list[str]:
    """The sockets that this caller has a reason of its own to connect to."""
    with suppress(Refusal):
        return [DEFAULT_SOCKET, find_socket([], environment)]
    return [DEFAULT_SOCKET]


def _address(options: list[Option], environment: dict[str, str]) -> tuple[str, str]:
    context = last(options, "context")
    if not context:
        if host := last(options, "host"):
            return host.strip(), "--host"
        if host := environment.get("DOCKER_HOST", ""):
            return host.strip(), "DOCKER_HOST"

    folder = last(options, "config") or environment.get("DOCKER_CONFIG")
    folder = folder or os.path.expanduser("~/.docker")
    context = context or environment.get("DOCKER_CONTEXT", "")
    context = context or _setting(f"{folder}/config.json", "currentContext")
    if context in ("", "default"):
        return environment.get("DOCKER_HOST", "").strip(), "DOCKER_HOST"

    from hashlib import sha256

    digest = sha256(os.fsencode(context)).hexdigest()
    host = _setting(f"{folder}/contexts/meta/{digest}/meta.json", "Endpoints", "docker", "Host")
    if not host:
        raise Refusal(
            f"cannot find the daemon of the Docker context {quoted(context)}",
            "See `docker context ls`.",
        )
    return host, f"the context {quoted(context)}"


def _setting(path: str, *keys: str) -> str:
    """A string from one of Docker's JSON files. Like the client, do without an unreadable one."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            value: Any = json.load(file)
        for key in keys:
            value = value[key]
    except (OSError, ValueError, LookupError, TypeError):
        return ""
    return value if isinstance(value, str) else ""
