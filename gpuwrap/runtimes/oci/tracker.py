"""Find a lease's container by its label, and read its state from `inspect`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import (
    CARDS_LABEL,
    LABEL,
    Container,
    ContainerStatus,
    Made,
    Phase,
    Tracker,
    label,
    labelled_cards,
)
from gpuwrap.system import processes
from gpuwrap.system.processes import Process

_RUNNING = "paused", "restarting", "running"


class OciTracker(Tracker):
    place: str
    """What a lease stores as `Container.place`."""
    outgoing: Process | None = None
    """The first process that a `restart` is replacing. Its end does not end the container."""

    def find(self, lease: str, container: Container) -> ContainerStatus | None:
        known = self.inspect(container.id) if container.id else None
        if container.is_entered:
            return self._find_command(lease, container, known) if known else None
        seen = self.status_of(known, container) if known else None
        if seen and seen.phase is Phase.ACTIVE:
            return seen
        # A program can put one lease's label on several containers.
        for found in self._labelled(container.mark or lease, but=container.id):
            other = self.status_of(found, container)
            if other.phase is Phase.ACTIVE:
                return other
            if not seen and not container.id:
                seen = other
        return seen

    def status_of(self, found: Inspection, container: Container) -> ContainerStatus:
        phase = self._phase(found)
        process = (phase is Phase.ACTIVE and self._process(found)) or container.process
        is_outgoing = process is not None and process == self.outgoing
        seen = container._replace(
            restarts=is_restart_policy(restart_policy(found)) or is_outgoing,
            process=process,
            id=found["Id"],
            name=name_of(found),
        )
        safe_policy = "" if phase is Phase.ACTIVE else self._safe_policy(found)
        code = found["State"].get("ExitCode") if phase is Phase.OVER else None
        return ContainerStatus(seen, phase, labels(found).get(LABEL, ""), safe_policy, code)

    def _find_command(
        self, lease: str, container: Container, box: Inspection
    ) -> ContainerStatus | None:
        """The oldest process that the lease's `exec` has started."""
        commands = self.commands(box) if box["State"]["Running"] else {}
        own = [pid for pid, text in commands.items() if f"GPUWRAP_LEASE={lease}".encode() in text]
        usual = self._variables_of_a_command(box)
        own = own or [
            pid for pid in commands if _may_have_lost_mark(pid, commands[pid], container, usual)
        ]
        if own:
            seen = min(filter(None, map(Process.find, own)), key=lambda e: e.start, default=None)
            return ContainerStatus(container._replace(process=seen), Phase.ACTIVE)
        # One that has never been seen may be about to start, and so gets a second look.
        return None if container.process else ContainerStatus(container, Phase.OVER)

    def _variables_of_a_command(self, box: Inspection) -> set[str]:
        """The names that every `exec` has. A shell drops those that are not identifiers."""
        entries = (entry.partition("=") for entry in box["Config"]["Env"] or ())
        return {
            "HOSTNAME",
            *(name for name, is_set, _ in entries if is_set and name.isidentifier()),
        }

    def _made(self, listed: Iterable[dict[str, Any]]) -> list[Made]:
        """From the runtime's list of containers. One whose image has its label does not count."""
        image_labels, found = cache(self._image_labels), []
        for each in listed:
            mark, cards = (each["Labels"].get(key, "") for key in (LABEL, CARDS_LABEL))
            if image_labels(each["ImageID"]).get(LABEL) != mark:
                name, is_running = each["Names"][0].lstrip("/"), each["State"] in _RUNNING
                found.append(Made(name, mark, labelled_cards(cards), is_running))
        return found

    def inherits_label(self, found: Inspection) -> bool:
        """`commit` copies a label to an image, whose containers do not count as having it."""
        return self._image_labels(found["Image"]).get(LABEL) == labels(found).get(LABEL)

    def _labelled(self, lease: str, *, but: str) -> Iterator[Inspection]:
        """Oldest first."""
        for container_id in reversed(self._list("label", label(lease))):
            found = None if but.startswith(container_id) else self.inspect(container_id)
            if found and not self.inherits_label(found):
                yield found

    def _has_retries_left(self, found: Inspection) -> bool:
        """Whether `on-failure` would restart it, by its last exit."""
        most = found["HostConfig"]["RestartPolicy"].get("MaximumRetryCount", 0)
        return bool(found["State"]["ExitCode"] != 0 and (most == 0 or found["RestartCount"] < most))

    def _idle_phase(self, found: Inspection) -> Phase:
        """The phase of a container that neither runs nor restarts."""
        state = found["State"]
        unstarted = state["StartedAt"].startswith("0001-") and not state.get("Error")
        return Phase.UNSTARTED if unstarted else Phase.OVER

    @abstractmethod
    def commands(self, box: Inspection) -> dict[int, bytes]:
        """By PID, the variables of each process in a running container."""

    @abstractmethod
    def _list(self, key: str, value: str) -> list[str]:
        """The ids of the containers that pass a filter, newest first."""

    @abstractmethod
    def inspect(self, container_id: str) -> Inspection | None: ...

    @abstractmethod
    def _image_labels(self, image_id: str) -> dict[str, str]: ...

    @abstractmethod
    def _phase(self, found: Inspection) -> Phase: ...

    @abstractmethod
    def _safe_policy(self, found: Inspection) -> str:
        """See `ContainerStatus.safe_policy`."""

    @abstractmethod
    def _process(self, found: Inspection) -> Process | None:
        """Its first process, if it has one that this process can see."""


def _may_have_lost_mark(pid: int, variables: bytes, command: Container, usual: set[str]) -> bool:
    """Whether a process may be a command's own, with its variables reset by `su -` or `env -i`."""
    if not (its := processes.stat(pid)):
        return False
    if command.process:  # A runtime gives each command a session of its own.
        return its.session == command.process.pid
    is_reset = any(f"{name}=".encode() not in variables for name in usual)
    return is_reset and b"GPUWRAP_LEASE=" not in variables and its.start >= command.not_before


def name_of(found: Inspection) -> str:
    return str(found["Name"].lstrip("/"))


def is_restart_policy(policy: str) -> bool:
    return policy.lower() not in ("", "no", "never")


def restart_policy(found: Inspection) -> str:
    return str((found["HostConfig"].get("RestartPolicy") or {}).get("Name", ""))
