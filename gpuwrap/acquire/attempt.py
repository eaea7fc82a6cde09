"""One try for the cards, under the lock."""

import time
from collections.abc import Iterator

from gpuwrap.acquire import leases, notes, quota, wakeup
from gpuwrap.acquire.blockers import Blockers
from gpuwrap.acquire.entry import QueueEntry
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import Want
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger import order
from gpuwrap.ledger.folder import despite_deletion
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Dependency, Lease, Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.ledger.transaction import Transaction
from gpuwrap.placement.need import NO_CARDS, Need
from gpuwrap.settings.request import LONGEST_NAME


class Outdated(Exception):
    """The wants must be asked for again before anything is granted."""


class Attempt:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        self.after: tuple[Dependency, ...] = ()
        """The jobs that must end first. Set this before the wants."""
        self.wants: list[Want] = []
        self.view: NodeView | None = None
        """Of the wants that must queue. None if each takes over a lease, or needs no card."""
        self.entry: QueueEntry | None = None
        """None unless the call may have to wait."""
        self.offered: list[str] = []
        """The cards that are ours once the driver has confirmed that they are healthy and idle."""
        self._last_seen: object = None
        self._last_counts: tuple[int, int] | None = None
        self._last_woken: set[str] = set()

    @property
    def need(self) -> Need:
        need = self.view.need if self.view else NO_CARDS
        return need._replace(limit=self._waiting.settings.limit)

    def set_wants(self, wants: list[Want]) -> bool:
        """Try for these from now on, in the same turn. Returns whether they need other cards."""
        waiting, queueing = self._waiting, _queueing(wants)
        has_changed = [w.terms for w in queueing] != [w.terms for w in _queueing(self.wants)]
        waiting.cancellation.rename(name for want in wants for name in want.stop_names)
        if has_changed:
            self.view = self._new_view(queueing) if queueing else None
            self.offered = []
        waiting.listen()
        if wants and not self.entry and (self.view or waiting.settings.has_conditions):
            names = ", ".join(dict.fromkeys(filter(None, (want.name for want in queueing))))
            caller = waiting.caller._replace(name=waiting.caller.name or names[:LONGEST_NAME])
            self.entry = QueueEntry(
                waiting.ledger, Waiter(caller, self.need, turn=0, since=0, after=self.after)
            )
        self.wants = wants
        return has_changed

    def become_ready(self) -> None:
        """Compete for the cards from now on, as a waiter that has just arrived."""
        self.after = ()
        if self.entry:
            self.entry.waiter = self.entry.waiter._replace(after=(), since=0)

    def run(self, *, join: bool, may_grant: bool) -> list[OwnedLease] | Blockers:
        """Take the leases if it is our turn. If not, keep our place in the queue, or `join` it."""
        return despite_deletion(lambda: self._run_once(join, may_grant))

    def _new_view(self, wants: list[Want]) -> NodeView:
        view = NodeView(wants, self._waiting)
        notes.describe_pool(view.resolution, self._waiting.console)
        for want, _, match, need in view.resolution.parts:
            if want.precheck:
                some_card = match.pool.pick(tuple(need.uuids[:1]))
                want.precheck(GrantedCards(some_card, vendors=match.node.vendors))
        return view

    def _run_once(self, join: bool, may_grant: bool) -> list[OwnedLease] | Blockers:
        waiting, ledger = self._waiting, self._waiting.ledger
        with ledger.change(waiting.deadline, waiting.console.note) as change:
            waiting.cancellation.check()
            if self.entry:
                self.entry.refresh()
            if not self.entry:
                return self._grant(change, change.sweep(queue=False), iter(()))
            outcome = self._try_in_queue(change, self.entry, join, may_grant)
        if isinstance(outcome, Blockers):
            with ledger.folder.explained():
                wakeup.ping(ledger.folder, outcome)
                self._wake_those_due(outcome)
            # Not on every try: waiters that see different strangers would wake each other for ever.
            if any([self._may_let_others_pass(outcome), self._may_have_been_reordered(outcome)]):
                ledger.wake_waiters()
        return outcome

    def _try_in_queue(
        self, change: Transaction, entry: QueueEntry, join: bool, may_grant: bool
    ) -> list[OwnedLease] | Blockers:
        view = self.view
        snapshot = self._sweep_without_queue(change, entry) or self._sweep(change, entry)
        if entry.fifo is None and (damage := snapshot.lasting_damage):
            raise damage
        stored = next((each for each in snapshot.queue if each.id == entry.waiter.id), None)
        blockers = self._take_place(snapshot, entry)
        plan = blockers.plan
        planned = plan.grants.get(entry.waiter.id)
        if planned and not may_grant:
            raise Outdated
        offered = _best_offer(list(planned.cards), blockers, view) if planned and view else []
        if planned and not (view and view.unchecked(offered)):
            queued = leases.from_queue(entry.waiter, planned, view.resolution if view else None)
            owned = self._grant(change, snapshot, queued)
            change.wake_only(snapshot, _due_after_grant(blockers, owned))
            return owned
        self.offered = offered
        if join or planned:
            need = blockers.me.need.marked(blockers.busy, offered)
            entry.waiter = entry.waiter._replace(need=need)
            entry.save(change, stored, has_turn=bool(planned))
        else:
            snapshot.queue.remove(entry.waiter)
        return blockers

    def _sweep_without_queue(self, change: Transaction, entry: QueueEntry) -> Snapshot | None:
        """Leave the queue out, if that is long, wants none of our cards, and those are free."""
        need, may_start = self.need, entry.fifo is None or self.offered
        # With a quota or a --limit, our user's waiters count whatever cards they want.
        if not may_start or need.quota or need.limit:
            return None
        if not self._waiting.ledger.is_long_queue_elsewhere(need.uuids):
            return None
        snapshot = change.sweep(queue=False)
        alone = snapshot._replace(queue=[entry.waiter._replace(need=need)])
        # If the sweep has freed a card, only the queue tells whom to wake.
        if change.owes_wakeups or entry.waiter.id not in alone.plan({}).grants:
            return None
        if entry.fifo is not None:
            snapshot.queue.append(entry.waiter)
        return snapshot

    def _sweep(self, change: Transaction, entry: QueueEntry) -> Snapshot:
        """Sweep the ledger. A waiter that keeps its place need not read those behind it."""
        me = entry.waiter
        keeps_place = entry.fifo is not None and me.since and me.need.within == self.need.within
        return change.sweep(up_to=me.id if keeps_place else "")

    def _grant(
        self, change: Transaction, snapshot: Snapshot, queued: Iterator[Lease]
    ) -> list[OwnedLease]:
        live = {lease.id: lease for lease in snapshot.leases}
        if any(want.takeover and want.takeover.lease_id not in live for want in self.wants):
            raise Outdated
        waiter = self.entry.waiter if self.entry else None
        owned = leases.write(change, self._waiting.caller, self.wants, waiter, queued, live)
        if self.entry:
            self.entry.remove()
        return owned

    def _take_place(self, snapshot: Snapshot, entry: QueueEntry) -> Blockers:
        """Put this waiter in the snapshot's queue, with all that it now knows about the cards."""
        me = entry.waiter._replace(need=self.need)
        is_exempt = me.need.reserves and not me.need.quota  # As root's reservations for others are.
        if entry.was_ever_saved and not is_exempt:
            limit = quota.current(me.need, last=entry.waiter.need.quota)
            me = me._replace(need=me.need._replace(quota=limit))
        snapshot.stopped.discard(me.id)  # Our FIFO may be unread after a stop, but we run.
        if not me.since:
            me = order.arrived(me, time.time_ns())
        snapshot.queue[:] = [*(each for each in snapshot.queue if each.id != me.id), me]
        snapshot.sort_queue()
        blockers = Blockers(snapshot, me, self.view.gpu_processes if self.view else [])
        entry.waiter = me._replace(need=me.need.marked(blockers.busy, self.offered))
        snapshot.queue[:] = [entry.waiter if e.id == me.id else e for e in snapshot.queue]
        return blockers

    def _wake_those_due(self, blockers: Blockers) -> None:
        """Wake the waiters that can start or are in front, unless we did so on our last try.

        An arrival or a departure can reorder the queue, and an older gpuwrap's keeper does not know
        the order at all. So whoever finds another waiter due tells that one.
        """
        due = blockers.plan.grants.keys() | blockers.snapshot.front
        if news := due - self._last_woken - {blockers.me.id}:
            self._waiting.ledger.wake(blockers.snapshot, news)
        self._last_woken = due

    def _may_let_others_pass(self, blockers: Blockers) -> bool:
        """Whether idle cards that were kept for a waiter may have come free since our last try.

        That happens if a waiter just ahead has left, or if our own claim has run out by the clock.
        Nobody announces either, so it is for us to wake the waiters behind.
        """
        claims = blockers.plan.claims().items() if blockers.has_idle_room else ()
        before = self._last_seen
        self._last_seen = (
            [waiter.id for waiter in blockers.nearest_ahead],
            [(card, claim.until) for card, claim in claims if claim.waiter.id == blockers.me.id],
        )
        return blockers.has_idle_room and before not in (None, self._last_seen)

    def _may_have_been_reordered(self, blockers: Blockers) -> bool:
        """Whether a waiter or a lease has come or gone while several users wait for idle cards.

        That can reorder waiters whom no wake-up reaches, so the first waiter looks out for it.
        """
        snapshot, before = blockers.snapshot, self._last_counts
        self._last_counts = len(snapshot.queue) + len(snapshot.unread), len(snapshot.statuses)
        is_lookout = snapshot.has_several_users and not (blockers.ahead or self.offered)
        return is_lookout and blockers.has_idle_room and before not in (None, self._last_counts)


def _queueing(wants: list[Want]) -> list[Want]:
    return [want for want in wants if not (want.takeover or want.is_cardless)]


def _due_after_grant(blockers: Blockers, owned: list[OwnedLease]) -> set[str]:
    """The waiters to wake. If several users wait, the grant may have changed their order."""
    snapshot, due = blockers.snapshot, set(blockers.plan.grants)
    if not snapshot.has_several_users:
        return due
    after = snapshot.after_grant(blockers.me.id, (each.lease for each in owned))
    return due | after.plan({}).grants.keys() | after.front


def _best_offer(cards: list[str], blockers: Blockers, view: NodeView) -> list[str]:
    """Return `cards`, or better ones whose strangers may have left since the driver was asked."""
    doubtful = view.unchecked(blockers.busy)
    if not (cards and doubtful):
        return cards
    others = blockers.cards_without(doubtful)
    is_better = view.need.merit(others) > view.need.merit(cards) and view.unchecked(others)
    return others if is_better else cards
