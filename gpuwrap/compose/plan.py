"""Which of a project's containers need cards, which keep theirs, and which give them up."""

from collections.abc import Callable
from itertools import count

from gpuwrap.compose.line import Line
from gpuwrap.compose.project import Existing, Project
from gpuwrap.docker_api.reading import made_without_gpuwrap
from gpuwrap.errors import Refusal
from gpuwrap.ledger.records import Lease
from gpuwrap.placement.need import MOST_PARTS
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.settings.request import Part, Share


class Plan:
    """It repeats Compose's own decisions. A container that it misses waits for cards by itself."""

    def __init__(
        self,
        line: Line,
        project: Project,
        leases: list[Lease],
        request_of: Callable[[Replica], Part | None],
    ) -> None:
        self._line, self._project, self._request_of = line, project, request_of
        self._leases = {lease.mark: lease for lease in leases}
        self.new: dict[Replica, tuple[str, ...]] = {}
        """The containers that will be created and need cards, with any that they have had."""
        self.stopped: list[Existing] = []
        """These need the cards that they were made for."""
        self.kept: list[Existing] = []
        """These run, and stay on their cards even if Compose makes them anew."""
        self.unleased: list[Existing] = []
        """These have been started without gpuwrap, and need a lease on the cards that they have."""
        self.leaving: list[Existing] = []
        """These run, and will be removed before any container starts."""

        existing = project.containers()
        for service in project.services:
            if line.subcommand == "run" and service in line.services:
                self._add(Replica(project.name, service, 0))
            else:
                self._converge(service, [e for e in existing if e.replica.service == service])
        if line.removes_orphans:
            self.leaving += filter(project.is_orphan, filter(self.lease_of, existing))

    def lease_of(self, container: Existing) -> Lease | None:
        return self._leases.get(container.mark) if container.is_running else None

    def _converge(self, service: str, existing: list[Existing]) -> None:
        line, project = self._line, self._project
        outdated = [
            each
            for each in existing
            if line.creates and line.recreates(service, has_changed=project.has_changed(each))
        ]
        existing.sort(key=lambda each: (each in outdated, each.replica.number))
        wanted = project.count(service) if line.creates else len(existing)
        self.leaving += filter(self.lease_of, existing[wanted:])
        for container in existing[:wanted]:
            if container in outdated:
                self._recreate(container)
            else:
                self._leave_as_it_is(container)
        numbers = count(max((each.replica.number for each in existing), default=0) + 1)
        for _ in range(wanted - len(existing)):
            if not self._add(Replica(project.name, service, next(numbers))):
                break

    def _recreate(self, old: Existing) -> None:
        part = self._request_of(old.replica)
        if self.lease_of(old):
            if part and part.is_met_by(old.cards) and not self._line.only_creates:
                self.kept.append(old)
                return
            self.leaving.append(old)
        self._add(old.replica, old.cards)

    def _leave_as_it_is(self, container: Existing) -> None:
        if container.has_unleased_cards:
            raise made_without_gpuwrap(container.name)
        if not container.cards:
            return
        if not container.is_running:
            self.stopped.append(container)
        elif self.lease_of(container):
            self.kept.append(container)
        else:
            self.unleased.append(container)

    def _add(self, replica: Replica, old_cards: dict[str, Share] | None = None) -> bool:
        """Returns whether the replica asks for cards."""
        if not self._request_of(replica):
            return False
        if len(self.new) == MOST_PARTS:
            raise Refusal(f"more than {MOST_PARTS} containers of the project ask for GPUs")
        self.new[replica] = tuple(old_cards or ())
        return True
