"""Ask the Docker daemon about a lease's container."""

import _socket
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuwrap.errors import Refusal
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import LABEL, Container, Made, Phase, Unreachable, label
from gpuwrap.runtimes.docker.settings import connected, is_down
from gpuwrap.runtimes.oci.tracker import OciTracker, is_restart_policy, restart_policy
from gpuwrap.system import processes
from gpuwrap.system.processes import Process
from gpuwrap.system.programs import parse_environment

if TYPE_CHECKING:
    from docker import APIClient


class Daemon(OciTracker):
    answer_seconds = 10

    def __init__(self, socket: str) -> None:
        self.place = socket

    def at(self, container: Container) -> "Daemon":
        return self if container.place == self.place else Daemon(container.place)

    def check(self) -> None:
        # If the client were left to fail by itself, it might instead reach a daemon unknown to us.
        if is_down(self.place):
            raise Refusal(
                f"no Docker daemon listens at {self.place}",
                "Start it. If `docker` uses another socket, name that one in DOCKER_HOST.",
            )
        if not os.access(self.place, os.W_OK):
            raise Refusal(
                f"no permission to use the Docker daemon at {self.place}",
                "Join its group, or write: sudo gpuwrap --pool 0,1 docker ...",
            )

    @cached_property
    def info(self) -> dict[str, Any]:
        """What `docker info` shows. Launches ask this, so it avoids the slow `docker` package."""
        with suppress(OSError, ValueError):
            with connected(self.place, self.answer_seconds) as connection:
                # In HTTP/1.0 an answer is not chunked, and ends with the connection.
                connection.sendall(b"GET /info HTTP/1.0\r\nHost: docker\r\n\r\n")
                answer = b"".join(iter(lambda: connection.recv(1 << 16), b""))
            info = json.loads(answer.partition(b"\r\n\r\n")[2])
            if isinstance(info, dict) and "Runtimes" in info:
                return info
        raise Unreachable(f"the Docker daemon at {self.place} does not answer")

    def environment(self) -> dict[str, str]:
        """The daemon's variables. Empty unless it is this user's, or this user is root."""
        with suppress(OSError), connected(self.place) as connection:
            pid = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED)
            return parse_environment(processes.read(pid, "environ"))
        return {}

    def remove(self, container_id: str) -> None:
        with self._client() as client:
            client.remove_container(container_id)

    def set_policy(self, container_id: str, policy: str) -> None:
        changed: Any = {"Name": policy}
        with self._client() as client, _unless_absent():
            client.update_container(container_id, restart_policy=changed)

    def last_exit_code(self, lease: str) -> int | None:
        wanted = {"event": "die", "label": label(lease)}
        with self._client() as client:  # The daemon keeps its last 256 events.
            events = list(client.events(1, f"{time.time():.9f}", wanted, decode=True))  # type: ignore[call-overload]
            return int(events[-1]["Actor"]["Attributes"]["exitCode"]) if events else None

    def made(self) -> list[Made]:
        with self._client() as client:
            return self._made(client.containers(all=True, filters={"label": LABEL}))

    def commands(self, box: Inspection) -> dict[int, bytes]:
        """The variables of a container's processes are hidden from its user, but not from `top`."""
        with self._client() as client, _unless_absent():
            for key in box["ExecIDs"] or ():
                with _unless_absent():
                    client.exec_inspect(key)  # This waits for one that is starting.
            rows = client.top(box["Id"], "eww -o pid,args")["Processes"] or ()
            return {int(pid): f" {text} ".encode(errors="replace") for pid, text in rows}
        return {}

    def having(self, pair: str) -> list[Inspection]:
        return list(filter(None, map(self.inspect, self._list("label", pair))))

    def image(self, name: str) -> Inspection | None:
        with self._client() as client, _unless_absent():
            return dict(client.inspect_image(name))  # type: ignore[no-untyped-call]
        return None

    def _list(self, key: str, value: str) -> list[str]:
        with self._client() as client:
            return [each["Id"] for each in client.containers(all=True, filters={key: value})]

    def inspect(self, container_id: str) -> Inspection | None:
        with self._client() as client, _unless_absent():
            return dict(client.inspect_container(container_id))
        return None

    def _image_labels(self, image_id: str) -> dict[str, str]:
        return labels(self.image(image_id) or {})

    def _phase(self, found: Inspection) -> Phase:
        active = any(found["State"].get(key) for key in ("Running", "Paused", "Restarting"))
        return Phase.ACTIVE if active else self._idle_phase(found)

    def _safe_policy(self, found: Inspection) -> str:
        """At its start, a daemon restarts stopped containers too, except with `unless-stopped`."""
        state, policy = found["State"], restart_policy(found)
        if not is_restart_policy(policy) or state["StartedAt"].startswith("0001-"):
            return ""
        if policy == "on-failure":
            return "no" if self._has_retries_left(found) else ""
        if state.get("Error"):  # It was not stopped, but failed to start again.
            return "no"
        return "unless-stopped" if policy == "always" else ""

    def _process(self, found: Inspection) -> Process | None:
        # The PID is in the daemon's namespace. If that is not ours, it is some other process here.
        pid = found["State"]["Pid"]
        return Process.find(pid) if found["Id"].encode() in processes.read(pid, "cgroup") else None

    @contextmanager
    def _client(self) -> Iterator["APIClient"]:
        # A new connection each time. A daemon that is shutting down accepts none, but on an old one
        # it would report as exited the containers that it will restart when it returns.
        seconds = self._timeout(self.answer_seconds)
        try:
            with closing(_connect(self.place, seconds)) as client:
                yield client
        except OSError as error:
            raise Unreachable(f"the Docker daemon at {self.place} does not answer") from error
        except Exception as error:  # Python may even have imported a docker.py of the user's.
            raise Unreachable(f"Python's docker package failed: {error!r}") from error


class PatientDaemon(Daemon):
    """For a caller that stands in for a client, which would outlast a daemon that hangs."""

    answer_seconds = 600

    def at(self, container: Container) -> Daemon:
        return Daemon(container.place)


def _connect(socket: str, seconds: float) -> "APIClient":
    """The `docker` package's client, without the user's settings. The package is slow to import."""
    from docker import APIClient
    from docker.transport import UnixHTTPAdapter

    class LocalClient(APIClient):
        def __init__(self) -> None:
            # Skip APIClient's constructor. It always parses ~/.docker/config.json, and rejects
            # credentials there that `docker` itself accepts.
            super(APIClient, self).__init__()
            self.trust_env = False  # Nor do proxies or ~/.netrc apply to a socket.
            self.base_url = "http+docker://localhost"
            self.timeout = seconds  # type: ignore[assignment]
            adapter = UnixHTTPAdapter(f"http+unix://{socket}", seconds)  # type: ignore[arg-type]
            self.mount("http+docker://", adapter)
            self._general_configs: dict[str, object] = {}
            self._version = self.version(api_version=False)["ApiVersion"]

    return LocalClient()


def _unless_absent() -> suppress:
    from docker.errors import NotFound

    return suppress(NotFound)
