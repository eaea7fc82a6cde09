"""Find a lease's container by its label, and read its state from `inspect`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping

from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import (
    CARDS_LABEL,
    LABEL,
    Container,
    ContainerStatus,
    Made,
    Phase,
    Tracker,
)
from gpuwrap.runtimes.oci import policies
from gpuwrap.runtimes.oci.inspection import name_of, ownership, policy_of, variables_of
from gpuwrap.system import processes
from gpuwrap.system.processes import Process

LONG_VARIABLES = 100_000
"""In bytes. `ps` prints about 131,000 of a process's words and variables."""
_RUNNING = "paused", "restarting", "running"


class OciTracker(Tracker):
    runtime: str
    safe_policies: Mapping[str, str]
    """The restart policies that outlast a stop, and what each then becomes."""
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
            restarts=policies.restarts(policy_of(found)) or is_outgoing,
            process=process,
            id=found["Id"],
            name=name_of(found),
        )
        is_safe = phase is Phase.ACTIVE or _is_cardless(found)
        safe_policy = "" if is_safe else self._safe_policy(found, policy_of(found))
        code = found["State"].get("ExitCode") if phase is Phase.OVER else None
        return ContainerStatus(seen, phase, labels(found).get(LABEL, ""), safe_policy, code)

    def project_of(self, found: Inspection) -> str:
        """The Compose project whose cards this container may share, if any."""
        return ""

    def policy_to_restore(self, found: Inspection, mark: str) -> str:
        """The policy that a container was made with, if gpuwrap has since put another in its place.

        Any other policy is one that its user has chosen with `update`.
        """
        original = policies.labelled(labels(found), mark)
        stand_ins = [self.safe_policies.get(policies.name_of(original))]
        if self._phase(found) is not Phase.ACTIVE:
            stand_ins.append(self._safe_policy(found, original))
        return original if original and (policy_of(found) or "no") in stand_ins else ""

    def _find_command(
        self, lease: str, container: Container, found: Inspection
    ) -> ContainerStatus | None:
        """The oldest process that the lease's `exec` has started."""
        commands = self.commands(found) if found["State"]["Running"] else {}
        own = [pid for pid, text in commands.items() if f"GPUWRAP_LEASE={lease}".encode() in text]
        own += self._with_mark_cut_off(lease, container, commands)
        usual = self._variables_of_a_command(found)
        own = own or [
            pid for pid in commands if _may_have_lost_mark(pid, commands[pid], container, usual)
        ]
        if own:
            seen = min(filter(None, map(Process.find, own)), key=lambda e: e.start, default=None)
            return ContainerStatus(container._replace(process=seen), Phase.ACTIVE)
        # One that has never been seen may be about to start, and so gets a second look.
        return None if container.process else ContainerStatus(container, Phase.OVER)

    def _with_mark_cut_off(
        self, lease: str, command: Container, commands: dict[int, bytes]
    ) -> list[int]:
        """The processes that may be the lease's, if the runtime shows only part of a long list."""
        return []

    def _variables_of_a_command(self, found: Inspection) -> set[str]:
        """The names that every `exec` has. A shell drops those that are not identifiers."""
        return {"HOSTNAME", *filter(str.isidentifier, variables_of(found))}

    def _made(self, rows: Iterable[Inspection]) -> list[Made]:
        """Those of the rows of `ps` that gpuwrap gave cards."""
        made = []
        for row in rows:
            if not _is_cardless(row) and (owned := ownership(row, self)):
                name, is_running = row["Names"][0].lstrip("/"), row["State"] in _RUNNING
                made.append(
                    Made(name=name, mark=owned.mark, cards=owned.cards, is_running=is_running)
                )
        return made

    def _labelled(self, mark: str, *, but: str) -> Iterator[Inspection]:
        """The containers that have a mark, oldest first."""
        for container_id in reversed(self._marked(mark)):
            found = None if but.startswith(container_id) else self.inspect(container_id)
            if found and ownership(found, self):
                yield found

    def _idle_phase(self, found: Inspection) -> Phase:
        """The phase of a container that neither runs nor restarts."""
        was_tried = has_started(found) or found["State"].get("Error")
        return Phase.OVER if was_tried else Phase.UNSTARTED

    @abstractmethod
    def commands(self, found: Inspection) -> dict[int, bytes]:
        """By PID, the variables of each process in a running container."""

    @abstractmethod
    def _marked(self, mark: str) -> list[str]:
        """The ids of the containers that have this mark in their label, newest first."""

    @abstractmethod
    def inspect(self, container_id: str) -> Inspection | None: ...

    @abstractmethod
    def image_labels(self, image_id: str) -> dict[str, str]: ...

    @abstractmethod
    def _phase(self, found: Inspection) -> Phase: ...

    @abstractmethod
    def _safe_policy(self, found: Inspection, policy: str) -> str:
        """What must replace this policy of an idle container. See `ContainerStatus.safe_policy`."""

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


def has_started(found: Inspection) -> bool:
    return not found["State"]["StartedAt"].startswith("0001-")


def has_retries_left(found: Inspection, policy: str) -> bool:
    """Whether this `on-failure` policy would restart a container, by its last exit."""
    most = policies.retries(policy)
    return bool(found["State"]["ExitCode"] != 0 and (most == 0 or found["RestartCount"] < most))


def _is_cardless(found: Inspection) -> bool:
    """Whether a container had a lease of no cards, and so may start without one."""
    return labels(found).get(CARDS_LABEL) == ""


def runs(events: list[str]) -> list[list[str]]:
    """Split the names of a container's events at each start."""
    found: list[list[str]] = [[]]
    for event in events:
        if event == "start":
            found.append([])
        else:
            found[-1].append(event)
    return found
