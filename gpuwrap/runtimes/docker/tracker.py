"""Ask the Docker daemon about a lease's container."""

import re
import time
from types import MappingProxyType

from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import LABEL, Container, Made, Phase, label
from gpuwrap.runtimes.docker import replica
from gpuwrap.runtimes.docker.daemon import ANSWER_SECONDS, Daemon
from gpuwrap.runtimes.oci import policies
from gpuwrap.runtimes.oci.tracker import (
    LONG_VARIABLES,
    OciTracker,
    has_retries_left,
    has_started,
    runs,
)
from gpuwrap.system import processes
from gpuwrap.system.processes import Process

# The daemon tells of a container's end a moment after the kernel does.
_EVENT_SECONDS, _EVENT_PAUSE = 5, 0.05


class DockerTracker(OciTracker):
    runtime = "docker"
    safe_policies = MappingProxyType({"always": "unless-stopped", "on-failure": "no"})

    def __init__(self, socket: str) -> None:
        self.place = socket

    def at(self, container: Container) -> "DockerTracker":
        return self if container.place == self.place else DockerTracker(container.place)

    def check(self) -> None:
        self._daemon.check()

    def project_of(self, found: Inspection) -> str:
        own = replica.of(labels(found))
        return own.project_on(self.place) if own else ""

    def remove(self, container_id: str) -> None:
        self._daemon.remove(container_id)

    def stop(self, container_id: str, grace: int) -> None:
        Daemon(self.place, grace + ANSWER_SECONDS).stop(container_id, grace)

    def execute(self, container_id: str, words: list[str]) -> None:
        self._daemon.execute(container_id, words)

    def set_policy(self, container_id: str, policy: str) -> None:
        self._daemon.set_policy(container_id, policies.name_of(policy), policies.retries(policy))

    def last_exit_code(self, lease: str) -> int | None:
        return self._daemon.last_exit_code(label(lease))

    def was_stopped(self, lease: str, container: Container) -> bool:
        which = {"container": container.id} if container.id else {"label": label(lease)}
        deadline = time.monotonic() + _EVENT_SECONDS
        while True:
            events = self._daemon.events(type="container", **which)
            each_run = runs([event.get("Action", "") for event in events])
            ended = [run for run in each_run if "die" in run or "stop" in run]
            is_ending = "kill" in each_run[-1] and each_run[-1] not in ended
            if not is_ending or time.monotonic() > deadline:
                return bool(ended) and "stop" in ended[-1]
            time.sleep(_EVENT_PAUSE)

    def made(self) -> list[Made]:
        return self._made(self._daemon.listed(label=LABEL))

    def commands(self, found: Inspection) -> dict[int, bytes]:
        """The variables of a container's processes are hidden from its user, but not from `top`."""
        rows = self._daemon.top(found, "eww -o pid,args")
        return {int(pid): f" {text} ".encode(errors="replace") for pid, text in rows}

    def inspect(self, container_id: str) -> Inspection | None:
        return self._daemon.inspect(container_id)

    def image_labels(self, image_id: str) -> dict[str, str]:
        return self._daemon.image_labels(image_id)

    def _with_mark_cut_off(
        self, lease: str, command: Container, commands: dict[int, bytes]
    ) -> list[int]:
        # A row's length alone does not tell, since the daemon squeezes runs of spaces out of it.
        return [
            pid
            for pid, text in commands.items()
            if (command.has_long_variables or len(text) > LONG_VARIABLES)
            and not re.search(rb"GPUWRAP_LEASE=[0-9a-f]{16}", text)
            and _may_be_of(pid, lease, command)
        ]

    def _marked(self, mark: str) -> list[str]:
        return self._daemon.find(label(mark))

    def _phase(self, found: Inspection) -> Phase:
        active = any(found["State"].get(key) for key in ("Running", "Paused", "Restarting"))
        return Phase.ACTIVE if active else self._idle_phase(found)

    def _safe_policy(self, found: Inspection, policy: str) -> str:
        # At its start, a daemon restarts stopped containers too, except with `unless-stopped`.
        if not (policies.restarts(policy) and has_started(found)):
            return ""
        if policies.name_of(policy) == "on-failure":
            return "no" if has_retries_left(found, policy) else ""
        if found["State"].get("Error"):  # It was not stopped, but failed to start again.
            return "no"
        return self.safe_policies.get(policy, "")

    def _process(self, found: Inspection) -> Process | None:
        # The PID is in the daemon's namespace. If that is not ours, it is some other process here.
        pid = found["State"]["Pid"]
        return Process.find(pid) if found["Id"].encode() in processes.read(pid, "cgroup") else None

    @property
    def _daemon(self) -> Daemon:
        return Daemon(self.place, self._timeout(ANSWER_SECONDS))


def _may_be_of(pid: int, lease: str, command: Container) -> bool:
    """False only if /proc shows that a process is not from the lease's `exec`."""
    if variables := processes.read(pid, "environ"):  # Only root and the process's user can.
        return f"GPUWRAP_LEASE={lease}".encode() in variables
    if not (its := processes.stat(pid)):
        return True
    # A runtime gives each command a session of its own.
    return (processes.stat(its.session) or its).start >= command.not_before
