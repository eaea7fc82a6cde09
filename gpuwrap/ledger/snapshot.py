"""A snapshot: what one reading of the ledger shows."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import takewhile
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.gpus import names
from gpuwrap.ledger import order
from gpuwrap.ledger.estimates import Estimates, retried
from gpuwrap.ledger.liveness import BUSY, State, Verdict
from gpuwrap.ledger.records import Drain, Lease, Waiter
from gpuwrap.placement import estimate, forecast, planner
from gpuwrap.placement.need import LeaseSummary, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.placement.standing import Standings
from gpuwrap.system import processes
from gpuwrap.system.processes import Process


class RestorableDamage(Refusal):
    """Damage to a lease whose keeper lives, and will write the record again."""


class LeaseStatus(NamedTuple):
    lease: Lease
    verdict: Verdict
    has_keeper: bool

    @property
    def ends_with_its_process(self) -> bool:
        """Whether the lease is held by a process that we can see, and by nothing else."""
        lease = self.lease
        return self.verdict.state is State.BUSY and not lease.container and not lease.is_reservation

    @property
    def process(self) -> Process:
        """The process that holds the cards: the job's own, then a descendant or container."""
        caller, container = self.lease.caller, self.lease.container
        if container and container.process and not caller.life().alive:
            return self.verdict.survivor or container.process
        return self.verdict.survivor or caller.process

    @property
    def survivor_name(self) -> str:
        found = (survivor := self.verdict.survivor) and processes.stat(survivor.pid)
        return found.name if found else "a process"

    @property
    def lacks_keeper(self) -> bool:
        return not self.has_keeper and not self.lease.is_reservation


class Snapshot(NamedTuple):
    """The ledger at one moment, without whatever the kernel proves to have ended."""

    statuses: list[LeaseStatus]
    queue: list[Waiter]
    """In order. The waiters whose ids are in `stopped` keep their places, but are passed over."""
    stopped: set[str]
    damage: list[Refusal]
    """Records that cannot be read. Each may cover any card, so nothing is granted meanwhile."""
    stale_files: list[str]
    drains: dict[str, Drain]
    """By card."""
    ended: list[LeaseStatus]
    """The ended leases among the stale files, for the history."""
    recorded: set[str]
    """The ids of all the leases that have a file, ended and damaged ones included."""
    ties: dict[str, int]
    """By card, how many stopped containers can have no other."""
    planned: list[Lease]
    """The reservations that have yet to begin. They are not among the `leases`."""
    all_drains: list[Drain]
    """The planned ones too, and each of several that one card may have."""
    estimates: Estimates
    standings: Standings
    """What each user has lately had. It is only read if someone waits, or a lease has ended."""
    unread: list[Waiter]
    """The waiters that count for the order, but are left out of `queue`. See `Reader.read`."""

    @classmethod
    def blank(cls) -> "Snapshot":
        return cls([], [], set(), [], [], {}, [], set(), {}, [], [], Estimates(), Standings(), [])

    @property
    def leases(self) -> list[Lease]:
        return [status.lease for status in self.statuses]

    @property
    def contenders(self) -> list[Waiter]:
        return [each for each in self.queue if each.id not in self.stopped and not each.after]

    @property
    def has_several_users(self) -> bool:
        """Whether several users wait. Only then can a grant or an end reorder the queue."""
        return len({each.caller.user for each in (*self.queue, *self.unread)}) > 1

    @property
    def front(self) -> set[str]:
        """The first two waiters for each card, if the order can have changed. Otherwise none.

        The first looks out for dead keepers and lapsed claims, and the second for the first. So
        each must be woken when it comes to be there.
        """
        if not self.has_several_users:
            return set()
        parked, ahead, found = self.parked, Counter[object](), set()
        for waiter in self.contenders:
            cards = [(waiter.need.within or waiter.need.job, card) for card in waiter.need.uuids]
            if waiter.id not in parked and any(ahead[card] < 2 for card in cards):
                found.add(waiter.id)
                ahead.update(cards)
        return found

    def sort_queue(self, up_to: str = "") -> set[str]:
        """Put the queue in order. Returns the unread waiters that come before the one `up_to`."""
        unread = {each.id for each in self.unread}
        everyone = order.sort([*self.queue, *self.unread], self.leases, self.standings)
        self.queue[:] = [each for each in everyone if each.id not in unread]
        return unread.intersection(takewhile(up_to.__ne__, (each.id for each in everyone)))

    def after_grant(self, waiter_id: str, granted: Iterable[Lease]) -> "Snapshot":
        """The ledger once this waiter has these leases. Unread waiters are assumed to live."""
        after = self._replace(
            statuses=[*self.statuses, *(LeaseStatus(each, BUSY, True) for each in granted)],
            queue=[each for each in (*self.queue, *self.unread) if each.id != waiter_id],
            unread=[],
        )
        after.sort_queue()
        return after

    @property
    def planned_drains(self) -> list[Drain]:
        now = time.time_ns()
        return [drain for drain in self.all_drains if drain.is_planned and drain.since > now]

    @property
    def has_plans(self) -> bool:
        return bool(self.planned or self.planned_drains)

    @property
    def lasting_damage(self) -> Refusal | None:
        return next((each for each in self.damage if not isinstance(each, RestorableDamage)), None)

    @property
    def orphans(self) -> set[str]:
        """The waiters whose enclosing lease has ended. They may now have other cards to use."""
        live = {lease.id for lease in self.leases}
        inside = [waiter for waiter in self.queue if waiter.need.within]
        return {waiter.id for waiter in inside if waiter.need.within[-1] not in live}

    def reservations(self, uid: int) -> list[Lease]:
        """The current and planned reservations that this user has made, or been given."""
        every = (each for each in (*self.leases, *self.planned) if each.is_reservation)
        return [each for each in every if uid in (each.caller.uid, each.caller.user)]

    def reserved_for(self, uid: int, groups: Collection[int]) -> set[str]:
        """The cards of the current reservations that this user may use."""
        own = (e for e in self.leases if e.is_reservation and e.summary.admits(uid, groups))
        return {card for each in own for card in each.cards}

    def confusable(self, cards: Iterable[str]) -> dict[str, str]:
        """Those of `cards` that may be held or drained under another name, each with that name."""
        taken = {*self.drains, *(card for lease in self.leases for card in lease.cards)}
        return names.confusable(set(cards), taken)

    def plan(self, loads: dict[str, float]) -> Plan:
        """Who can be granted what now, given strangers' memory by card."""
        held, waiting = self._summaries()
        waiting = [] if self.damage else waiting
        return Plan(held, waiting, loads, self._withheld(), time.time_ns(), self.ties)

    def expected_starts(self, loads: dict[str, float]) -> dict[str, int]:
        """By waiter, for those that cannot start now and whose start the stated times show."""
        now = time.time_ns()
        found = forecast.starts(*self._summaries(), loads, self._withheld(), now)
        return {key: start for key, start in found.items() if start > now and not self.damage}

    @property
    def parked(self) -> dict[str, str]:
        """The waiters that no free card would help, each with a reason from `placement.usage`."""
        return planner.parked(*self._summaries(), self._withheld(), time.time_ns())

    @property
    def held(self) -> list[LeaseSummary]:
        """What placement must know of the leases, and of the planned reservations and drains."""
        held = [
            estimate.raised(lease.summary, lease.memory, self.estimates.of(lease.caller.kind))
            if lease.is_packed
            else lease.summary
            for lease in self.leases
        ]
        planned: list[Lease | Drain] = [*self.planned, *self.planned_drains]
        return held + [each.summary for each in planned]

    def _summaries(self) -> tuple[list[LeaseSummary], list[WaiterSummary]]:
        return self.held, list(map(self._as_planned, self.contenders))

    def _as_planned(self, waiter: Waiter) -> WaiterSummary:
        if not waiter.caller.kind:
            return waiter.summary
        known = self.estimates.of(waiter.caller.kind)
        if retried(known, waiter.caller, waiter.since):
            return waiter.summary
        return estimate.packed(waiter.summary, known)

    def _withheld(self) -> set[str]:
        """The cards that no waiter may be given, whatever room they have."""
        wanted = (card for waiter in self.queue for card in waiter.need.uuids)
        return {*self.drains, *self.confusable(wanted)}
