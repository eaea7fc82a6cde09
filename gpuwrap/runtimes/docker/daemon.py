"""The one client of a Docker daemon. No answer raises `Unreachable`.

A keeper finds and watches its container with the `docker` package. That takes longer to import
than all the rest of a launch, so the questions that a launch asks are plain GET requests.
"""

import json
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuwrap.errors import Refusal
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.system import processes
from gpuwrap.system.programs import parse_environment

if TYPE_CHECKING:
    from docker import APIClient

ANSWER_SECONDS = 10
PATIENT_SECONDS = 600
"""For a caller that stands in for a client, which would outlast a daemon that hangs."""


class Daemon:
    """Each question has a new connection, which a daemon that is shutting down does not accept.

    On an old one it would report as exited the containers that it will restart when it returns.
    """

    def __init__(self, path: str, seconds: float = ANSWER_SECONDS) -> None:
        self.socket = path
        self._seconds = seconds

    def check(self) -> None:
        """Refuse a daemon that this caller cannot reach."""
        # If the client were left to fail by itself, it might instead reach a daemon unknown to us.
        if self.is_down():
            raise Refusal(
                f"no Docker daemon listens at {self.socket}",
                "Start it. If `docker` uses another socket, name that one in DOCKER_HOST.",
            )
        if not os.access(self.socket, os.W_OK):
            raise Refusal(
                f"no permission to use the Docker daemon at {self.socket}",
                "Join its group, or write: sudo gpuwrap --pool 0,1 docker ...",
            )

    def is_down(self) -> bool:
        """Whether it is certain that no daemon listens there."""
        try:
            with self._connected(0):
                return False
        except OSError as error:
            return isinstance(error, FileNotFoundError | ConnectionRefusedError)

    def environment(self) -> dict[str, str]:
        """The daemon's variables. Empty unless it is this user's, or this user is root."""
        with suppress(OSError), self._connected(0) as connection:
            pid = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
            if (
                processes.read(pid, "comm") == b"systemd\n"
            ):  # It has made the socket for the daemon.
                pid = self._recorded_pid()
            return parse_environment(processes.read(pid, "environ"))
        return {}

    def _recorded_pid(self) -> int:
        """The PID in the file that a daemon writes beside its usual socket. 0 if there is none."""
        path = os.path.realpath(self.socket).removesuffix(".sock") + ".pid"
        with suppress(OSError, ValueError), open(path) as file:
            pid = int(file.read(20))
            if processes.read(pid, "comm") == b"dockerd\n":
                return pid
        return 0

    # What a launch asks.

    @cached_property
    def info(self) -> dict[str, Any]:
        """What `docker info` shows."""
        info = self._get("/info")
        if not (isinstance(info, dict) and "Runtimes" in info):
            raise self._silent()
        return info

    def inspect(self, name: str) -> Inspection | None:
        """A container, by its name or id. None if there is none."""
        name = name.strip().lstrip("/")  # The client takes these spellings too.
        found: Inspection | None = self._get(f"/containers/{_quote(name)}/json") if name else None
        return found

    def containers(self, *names: str) -> list[Inspection]:
        """The named containers, less those that do not exist."""
        return list(filter(None, map(self.inspect, dict.fromkeys(names))))

    def image(self, name: str) -> Inspection | None:
        found: Inspection | None = self._get(f"/images/{_quote(name)}/json") if name else None
        return found

    def image_labels(self, image_id: str) -> dict[str, str]:
        return labels(self.image(image_id) or {})

    def listed(self, **filters: str) -> list[Inspection]:
        """The rows of `docker ps --all` that pass the filters, newest first."""
        wanted = json.dumps({key: [value] for key, value in filters.items()})
        rows = self._get(f"/containers/json?all=1&filters={_quote(wanted)}")
        if not isinstance(rows, list):
            raise self._silent()
        return rows

    def having(self, label: str) -> list[Inspection]:
        """The containers that have a label, given as NAME=VALUE."""
        return self.containers(*(row["Id"] for row in self.listed(label=label)))

    def top(self, found: Inspection, ps_options: str) -> list[list[str]]:
        """The rows of `docker top` for a running container, with any `exec` that is starting."""
        for exec_id in found["ExecIDs"] or ():
            self._get(f"/exec/{exec_id}/json")  # The daemon answers once that one has started.
        answer = self._get(f"/containers/{found['Id']}/top?ps_args={_quote(ps_options)}")
        return list((answer or {}).get("Processes") or ())

    # Finding and watching a lease's container.

    def find(self, label: str) -> list[str]:
        """The ids of the containers that have a label, newest first."""
        with self._sdk() as client:
            return [each["Id"] for each in client.containers(all=True, filters={"label": label})]

    def last_exit_code(self, label: str) -> int | None:
        """That of the last container with this label to die."""
        events = self.events(event="die", label=label)
        with suppress(LookupError, ValueError):
            return int(events[-1]["Actor"]["Attributes"]["exitCode"])
        return None

    def events(self, **filters: str) -> list[dict[str, Any]]:
        """Those that pass the filters, oldest first. The daemon keeps 256 events in all."""
        with self._sdk() as client:
            return list(client.events(1, f"{time.time():.9f}", filters, decode=True))  # type: ignore[call-overload]

    def remove(self, container_id: str) -> None:
        with self._sdk() as client:
            client.remove_container(container_id)

    def stop(self, container_id: str, grace: int) -> None:
        """Threads call this, so it does without `_sdk`, which edits the environment."""
        self._request("POST", f"/containers/{container_id}/stop?t={grace}")

    def execute(self, container_id: str, words: list[str]) -> None:
        with self._sdk() as client:
            created = client.exec_create(container_id, words, user="0")
            client.exec_start(created["Id"], detach=True)

    def set_policy(self, container_id: str, name: str, retries: int) -> None:
        policy: Any = {"Name": name, "MaximumRetryCount": retries}
        with self._sdk() as client:
            from docker.errors import NotFound

            with suppress(NotFound):
                client.update_container(container_id, restart_policy=policy)

    def _get(self, path: str) -> Any:
        """The JSON at a path of the API. None if the daemon has no such thing."""
        return self._request("GET", path)

    def _request(self, method: str, path: str) -> Any:
        try:
            with self._connected(self._seconds) as connection:
                # In HTTP/1.0 an answer is not chunked, and ends with the connection.
                connection.sendall(f"{method} {path} HTTP/1.0\r\nHost: docker\r\n\r\n".encode())
                answer = b"".join(iter(lambda: connection.recv(1 << 16), b""))
            head, _, body = answer.partition(b"\r\n\r\n")
            status = int(head.split()[1])
            if status == 200:
                return json.loads(body)
        except (OSError, ValueError, IndexError) as error:
            raise self._silent() from error
        if status in (204, 304, 404):  # Done, nothing to do, or no such thing.
            return None
        complaint = f"status {status}"
        with suppress(ValueError, LookupError, TypeError):
            complaint = str(json.loads(body)["message"])[:300]
        raise Unreachable(f"the Docker daemon at {self.socket} fails: {complaint}")

    @contextmanager
    def _connected(self, seconds: float) -> Iterator["socket.socket"]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(self.socket)
            yield connection

    @contextmanager
    def _sdk(self) -> Iterator["APIClient"]:
        version = (self._get("/version") or {}).get("ApiVersion")
        try:
            from docker import APIClient

            with _without_users_config():
                client = APIClient(f"unix://{self.socket}", version, self._seconds)  # type: ignore[arg-type]
            client.trust_env = False  # Neither proxies nor ~/.netrc apply to a socket.
            with closing(client):
                yield client
        except OSError as error:
            raise self._silent() from error
        except Exception as error:  # Python may even have imported a docker.py of the user's.
            raise Unreachable(f"Python's docker package failed: {error!r}") from error

    def _silent(self) -> Unreachable:
        return Unreachable(f"the Docker daemon at {self.socket} does not answer")


@contextmanager
def _without_users_config() -> Iterator[None]:
    """Hide ~/.docker/config.json, in which the package rejects credentials that `docker` takes."""
    before = {name: os.environ.get(name) for name in ("DOCKER_CONFIG", "HOME")}
    os.environ.update(dict.fromkeys(before, os.devnull))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _quote(text: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9_./:@-]+", text):  # Most names are spared a slow import.
        return text
    from urllib.parse import quote

    return quote(os.fsencode(text), safe="/:@")
