"""What stands between one waiter and its cards."""

import time
from collections.abc import Collection
from functools import cached_property
from itertools import takewhile

from gpuwrap.acquire import outlook
from gpuwrap.acquire.fairness import Fairness
from gpuwrap.gpus import names
from gpuwrap.ledger import strangers
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Lease, Waiter
from gpuwrap.ledger.snapshot import LeaseStatus, Snapshot
from gpuwrap.ledger.strangers import GpuProcess
from gpuwrap.phrases import duration, few, gpus
from gpuwrap.placement.planner import Plan
from gpuwrap.placement.usage import LIMIT, PLANNED, QUOTA
from gpuwrap.settings.request import WHOLE
from gpuwrap.system.processes import user_name


class Blockers:
    def __init__(self, snapshot: Snapshot, me: Waiter, gpu_processes: list[GpuProcess]) -> None:
        self.snapshot, self.me = snapshot, me
        self._earlier = list(takewhile(lambda each: each.id != me.id, snapshot.queue))
        self._unleased = strangers.among(gpu_processes, snapshot.leases)
        self.loads = strangers.loads(self._unleased)

    @cached_property
    def statuses(self) -> list[LeaseStatus]:
        """The leases on our cards, other than those that enclose us or are reserved for us."""
        need = self.me.need
        cards = {*need.uuids, *self.confusable.values()}
        return [
            status
            for status in self.snapshot.statuses
            if cards & status.lease.cards.keys()
            and status.lease.id not in need.within
            and not need.ignores(status.lease.job)
            and not self._is_reserved_for_us(status.lease)
        ]

    def _is_reserved_for_us(self, lease: Lease) -> bool:
        caller = self.me.caller
        may_use = lease.is_reservation and not self.me.need.reserves
        return may_use and lease.summary.admits(caller.user, caller.groups)

    @cached_property
    def confusable(self) -> dict[str, str]:
        return self.snapshot.confusable(self.me.need.uuids)

    @property
    def strangers(self) -> list[GpuProcess]:
        """The strangers that make one of our cards busy."""
        return [each for each in self._unleased if each.card in self.busy]

    @cached_property
    def busy(self) -> list[str]:
        """Those of our cards on which strangers use more memory than we tolerate."""
        need = self.me.need
        return [card for card in need.uuids if need.is_too_busy(card, self.loads.get(card, 0))]

    @cached_property
    def ahead(self) -> list[Waiter]:
        """The waiters before us that compete for our cards.

        Parked ones keep no cards back, and count only if we are parked too.
        """
        parked = self.snapshot.parked
        passed = () if self.me.id in parked else parked
        earlier = self.snapshot._replace(queue=self._earlier).contenders
        return [e for e in earlier if self.me.need.shares_queue_with(e.need) and e.id not in passed]

    @cached_property
    def nearest_ahead(self) -> list[Waiter]:
        """For each of our cards, the last waiter ahead that wants it."""
        by_card = {card: waiter for waiter in self.ahead for card in waiter.need.uuids}
        nearest = [by_card[card] for card in self.me.need.uuids if card in by_card]
        return list({waiter.id: waiter for waiter in nearest}.values())

    @cached_property
    def plan(self) -> Plan:
        """Use this only once we are in the snapshot's queue."""
        return self.snapshot.plan(self.loads)

    @cached_property
    def has_idle_room(self) -> bool:
        """Whether any of our cards is less than fully held."""
        ids = {each.lease.id for each in self.statuses}
        peers = [each.lease for each in self.statuses if ids.isdisjoint(each.lease.within)]
        return any(sum(e.cards.get(card, 0) for e in peers) < WHOLE for card in self.me.need.uuids)

    @property
    def waits_for_strangers(self) -> bool:
        """Whether it would be our turn if the strangers left."""
        return bool(self.busy and self.cards_without(self.busy))

    def cards_without(self, freed: Collection[str]) -> list[str]:
        """The cards that we would get if the strangers had left the `freed` ones."""
        me = self.me._replace(need=self.me.need.marked(set(self.busy) - set(freed), ()))
        return list(self.snapshot._replace(queue=[*self._earlier, me]).plan({}).cards(me.id))

    def is_own(self, lease: Lease) -> bool:
        """Whether the lease is of a container that our own run has started and left running."""
        me, holder = self.me.caller, lease.caller
        is_same_run = bool(me.pipeline) and (holder.pipeline, holder.uid) == (me.pipeline, me.uid)
        return is_same_run and lease.container is not None and not lease.container.is_attached

    def expected_start(self) -> int | None:
        return self.snapshot.expected_starts(self.loads).get(self.me.id)

    def describe(self, *, queue: bool = True) -> str:
        """What is in the way, with or without our place in the `queue`."""
        need, drains = self.me.need, self.snapshot.drains
        if self.me.after:
            return outlook.awaited(self.me)
        parked = self.snapshot.parked.get(self.me.id)
        if parked == LIMIT:
            return outlook.limited(self.me)
        if parked == PLANNED:
            return outlook.booked(self.snapshot, self.me)
        if parked == QUOTA and need.quota:
            return f"one user may hold {gpus(need.quota)} here, and yours are in use"
        inner = {status.lease.id for status in self.statuses}
        outermost = [each for each in self.statuses if inner.isdisjoint(each.lease.within)]
        holders = [_holder(each) for each in outermost if not each.lease.is_reservation]
        reservers = [_reserver(each.lease) for each in outermost if each.lease.is_reservation]
        reasons = [
            drains[card].reason or "no reason given" for card in need.uuids if card in drains
        ]
        claim = self.plan.kept_from.get(self.me.id)
        unleased = [stranger.describe() for stranger in self.strangers]
        parts = [
            outlook.booked(self.snapshot, self.me),
            claim and outlook.kept_for(self.snapshot, claim, self.me),
            holders and f"held by {few(holders)}",
            reservers and f"reserved by {few(reservers)}",
            reasons and f"{gpus(len(reasons))} drained ({few(reasons)})",
            self.confusable and names.explain(self.confusable),
            unleased and f"used without a lease by {few(unleased)}",
            queue and (ahead := self.ahead) and f"{len(ahead)} ahead in the queue",
            queue and self.ahead and self._fair_share(),
            queue and _own_containers([e.lease.name for e in outermost if self.is_own(e.lease)]),
        ]
        return (
            "; ".join(part for part in parts if part and isinstance(part, str))
            or "see `gpuwrap status`"
        )

    def _fair_share(self) -> str:
        snapshot = self.snapshot._replace(queue=[*self.ahead, self.me])
        return Fairness(snapshot).explain(self.me, is_own=True)


def _holder(status: LeaseStatus) -> str:
    caller = status.lease.caller
    job = status.lease.name
    if status.verdict.survivor:
        job = f"{status.survivor_name}, left running by {job}"
    is_doubtful = status.verdict.state is State.UNSURE and not status.has_keeper
    doubt = ", perhaps ended" if is_doubtful else ""
    late = ", overdue" if status.lease.overdue_by(time.time_ns()) else ""
    return f"{user_name(caller.user)} ({job}, PID {status.process.pid}{doubt}{late})"


def _own_containers(own: list[str]) -> str:
    """Say how to share with these containers, which may never end by themselves."""
    if not own:
        return ""
    return (
        f"this run itself has started {few(own)}; to have its containers share a GPU, use"
        " gpuwrap -n 0.5 pipeline or, if they state a count, give each GPUWRAP_GPUS=0.5"
    )


def _reserver(lease: Lease) -> str:
    left = ((lease.until or 0) - time.time_ns()) / 10**9
    return f"{outlook.holder_of(lease)} ({duration(left)} more)"
