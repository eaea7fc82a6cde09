"""Podman's store, asked through its command line, since it has no daemon."""

import json
import os

from gpuwrap.containers.model import Inspection, Store, Unreachable, restart_policy
from gpuwrap.flags import Option, switched_on, values
from gpuwrap.system import processes
from gpuwrap.system.processes import Process

_ANSWER_SECONDS = 30

_STORE_OPTIONS = "db-backend", "module", "root", "runroot", "tmpdir", "transient-store"
_STORE_VARIABLES = (
    "CONTAINERS_CONF",
    "CONTAINERS_CONF_OVERRIDE",
    "CONTAINERS_STORAGE_CONF",
    "HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
)
# With these, Podman would send our answers elsewhere, or overwrite the user's file with them.
_OUTPUT_OPTIONS = "cpu-profile", "memory-profile", "noout", "out"


class Podman(Store):
    def __init__(self, path: str, options: list[Option], environment: dict[str, str]) -> None:
        kept = [each for each in options if each.name not in _OUTPUT_OPTIONS]
        self._command = [os.path.abspath(path), *(f"--{each.name}={each.value}" for each in kept)]
        self._environment = environment
        self._folder = os.path.realpath("/proc/self/cwd")  # Its settings may hold relative paths.
        self._selectors = [
            os.geteuid(),
            [(each.name, each.value) for each in options if each.name in _STORE_OPTIONS],
            [environment.get(name) for name in _STORE_VARIABLES],
        ]

    @property
    def place(self) -> str:
        """Equal for two callers only if they see the same containers."""
        from hashlib import sha256

        return sha256(json.dumps(self._selectors).encode()).hexdigest()[:32]

    def inspect(self, label: str) -> list[Inspection]:
        ids = self._list(label)
        try:
            return list(json.loads(self._ask("container", "inspect", *ids))) if ids else []
        except (Unreachable, ValueError) as error:
            if not self._list(label):  # --rm took it meanwhile.
                return []
            raise Unreachable("Podman cannot inspect the container") from error

    def remove(self, container_id: str) -> None:
        self._ask("rm", container_id)

    def is_active(self, found: Inspection) -> bool:
        return found["State"]["Status"] in ("running", "paused", "stopping") or _restarts(found)

    def process(self, found: Inspection) -> Process | None:
        return Process.find(found["State"].get("Pid", 0))

    def _list(self, label: str) -> list[str]:
        return self._ask("ps", "--all", "--quiet", f"--filter=label={label}").split()

    def _ask(self, *words: str) -> str:
        import subprocess

        try:
            return subprocess.run(
                [*self._command, *words],
                env=self._environment,
                cwd=self._folder if os.path.isdir(self._folder) else "/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_ANSWER_SECONDS,
                check=True,
            ).stdout
        except (OSError, subprocess.SubprocessError) as error:
            raise Unreachable("Podman does not answer") from error


def is_remote(options: list[Option], environment: dict[str, str]) -> bool:
    if values(options, "connection", "context", "host", "url"):
        return True
    if values(options, "remote"):
        return switched_on(options, "remote")
    return "CONTAINER_HOST" in environment or "CONTAINER_CONNECTION" in environment


def left_no_process(client: Process, uid: int) -> bool:
    """Whether the kernel shows that no container of this client's can be alive.

    Each one has a conmon beside it, and a podman between one run and a restart.
    """
    if not client.in_view or not processes.sees_processes_of(uid):
        return False
    return not any(
        (found := processes.stat(pid))
        and found.name.startswith(("conmon", "podman"))
        and found.life.alive
        and found.start >= client.start
        and processes.real_uid(pid) == uid
        for pid in processes.pids()
    )


def _restarts(found: Inspection) -> bool:
    """Podman has no "restarting" state, so repeat its own decision about an exited container."""
    state = found["State"]
    if state.get("StoppedByUser") or state["StartedAt"].startswith("0001-"):
        return False
    if restart_policy(found) == "on-failure":
        most = found["HostConfig"]["RestartPolicy"].get("MaximumRetryCount", 0)
        return bool(state["ExitCode"] != 0 and (most == 0 or found["RestartCount"] < most))
    return restart_policy(found) in ("always", "unless-stopped")
