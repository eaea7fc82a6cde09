"""One try for the cards, under the lock. This is where a lease is granted."""

import time
from collections.abc import Callable
from contextlib import suppress

from gpuwrap.acquire import priority, wakeup
from gpuwrap.acquire.blockers import Blockers
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.acquire.entry import QueueEntry
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.console import Console
from gpuwrap.ledger.folder import Vanished
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Caller, Lease, Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.ledger.transaction import Transaction
from gpuwrap.placement.need import LeaseSummary
from gpuwrap.runtimes.container import Container

_MOST_RETRIES = 10


class Attempt:
    def __init__(
        self,
        ledger: Ledger,
        caller: Caller,
        view: NodeView,
        container: Callable[[], Container | None],
        cancellation: Cancellation,
    ) -> None:
        self.ledger, self.view, self.cancellation = ledger, view, cancellation
        self._container = container
        self.entry = QueueEntry(ledger, Waiter(caller, view.need, turn=0, since=0))
        self.offered: list[str] = []
        """The cards that are ours once the driver has confirmed that they are healthy and idle."""
        self._last_seen: object = None

    def run(self, deadline: float, console: Console, *, join: bool) -> OwnedLease | Blockers:
        """Take a lease if it is our turn. If not, keep our place in the queue, or `join` it."""
        for _ in range(_MOST_RETRIES):
            with suppress(Vanished):
                return self._run_once(deadline, console, join)
        return self._run_once(deadline, console, join)

    def _run_once(self, deadline: float, console: Console, join: bool) -> OwnedLease | Blockers:
        ledger, entry, key = self.ledger, self.entry, self.entry.waiter.caller.id
        container = self._container()  # Asked each time: a daemon can stop during a long wait.
        is_new = entry.fifo is None
        with ledger.change(deadline, console.note) as change:
            self.cancellation.check()
            entry.refresh()
            snapshot = change.sweep(up_to=None if is_new else entry.waiter.place)
            if is_new and (damage := snapshot.lasting_damage):
                raise damage
            stored = next((each for each in snapshot.queue if each.caller.id == key), None)
            blockers, outranked = self._take_place(snapshot, is_new=is_new)
            plan = blockers.plan
            cards = plan.cards(key)
            if join or cards:
                for waiter in outranked:
                    change.rewrite(waiter)
            offered = self._best_offer(list(cards), blockers)
            if cards and not self.view.unchecked(offered):
                owned = self._grant(change, plan.grants[key], container)
                change.wake_only(snapshot, plan.grants)
                return owned
            self.offered = offered
            if join or cards:
                need = self.view.need.marked(blockers.busy, offered)
                entry.waiter = entry.waiter._replace(need=need)
                entry.save(change, stored, has_turn=bool(cards))
            else:
                snapshot.queue.remove(entry.waiter)
        with ledger.folder.explained():
            wakeup.ping(ledger.folder, blockers)
        # Not on every try: waiters that see different strangers would wake each other for ever.
        if self._may_let_others_pass(blockers):
            ledger.wake_waiters()
        return blockers

    def _take_place(self, snapshot: Snapshot, *, is_new: bool) -> tuple[Blockers, list[Waiter]]:
        """Put this waiter in the snapshot's queue, with all that it now knows about the cards.

        Also returns the waiters that its priority has moved back, whose records must be rewritten.
        """
        me, now = self.entry.waiter._replace(need=self.view.need), time.time_ns()
        snapshot.stopped.discard(me.caller.id)  # Our FIFO may be unread after a stop, but we run.
        if not me.since:
            me = me._replace(turn=Blockers(snapshot, me, []).next_turn(), since=now)
        me, outranked = priority.step_ahead(me, snapshot.queue, now) if is_new else (me, [])
        blockers = Blockers(snapshot, me, self.view.gpu_processes)
        me = self.entry.waiter = me._replace(need=me.need.marked(blockers.busy, self.offered))
        by_id = {waiter.caller.id: waiter for waiter in (*snapshot.queue, *outranked, me)}
        snapshot.queue[:] = sorted(by_id.values(), key=lambda waiter: waiter.place)
        return blockers, outranked

    def _may_let_others_pass(self, blockers: Blockers) -> bool:
        """Whether a claim on idle cards may have gone since our last try, which nobody announces.

        That is so if a waiter just ahead has left, or if our own claim has lapsed by the clock.
        """
        key, before = blockers.me.caller.id, self._last_seen
        claims = blockers.plan.claims().items() if blockers.has_idle_room else ()
        self._last_seen = (
            [waiter.caller.id for waiter in blockers.nearest_ahead],
            [(card, claim.until) for card, claim in claims if claim.waiter.id == key],
        )
        return blockers.has_idle_room and before not in (None, self._last_seen)

    def _best_offer(self, cards: list[str], blockers: Blockers) -> list[str]:
        """`cards`, or better ones whose strangers may have left since the driver was asked."""
        if not (cards and (doubtful := self.view.unchecked(blockers.busy))):
            return cards
        others, need = blockers.cards_without(doubtful), self.view.need
        is_better = need.merit(others) > need.merit(cards) and self.view.unchecked(others)
        return others if is_better else cards

    def _grant(
        self, change: Transaction, planned: LeaseSummary, container: Container | None
    ) -> OwnedLease:
        me, now = self.entry.waiter, planned.since
        lease = Lease(me.caller, planned.cards, me.need.within, me.turn, now, container)
        lease = lease._replace(
            waited=max(now - me.since, 0), due=planned.due, passed=planned.passed
        )
        lease = lease._replace(borrows=me.need.borrows, job=me.need.job, keeper_records=True)
        lease = lease._replace(wanted=me.need.describe())
        owned = OwnedLease(lease, change.add(lease), planned.parts)
        self.entry.remove()
        return owned
