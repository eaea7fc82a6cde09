"""Get cards for a list of wants: `acquire` holds them, and `preview` only shows them."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.acquire import auto, chain, notes
from gpuwrap.acquire.attempt import Attempt
from gpuwrap.acquire.blockers import Blockers
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.resolution import Resolution, resolve
from gpuwrap.acquire.wait import Wait
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import Want, without_cards
from gpuwrap.errors import Refusal, Unavailable
from gpuwrap.gpus.device import labels
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger import keeper, order
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.ledger.keeper import Beside
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Lease, Waiter
from gpuwrap.ledger.transaction import Transaction
from gpuwrap.placement.planner import Plan
from gpuwrap.settings.request import WHOLE
from gpuwrap.system import descendants
from gpuwrap.system.processes import Process

_FAULT_PAUSE = 0.25


class Held(NamedTuple):
    """A want that has its lease."""

    want: Want
    owned: OwnedLease
    grant: GrantedCards | None
    """None after a takeover, for which the driver is not asked, and for a job with no card."""

    @property
    def lease(self) -> Lease:
        return self.owned.lease


def acquire(wants: Callable[[], list[Want]], waiting: Waiting) -> list[Held]:
    """Wait until every want can be met at once, and give each a lease. Then call `keep`.

    `wants` is asked again during the wait. If its answer changes, the waiter keeps its turn.
    Raises `Impossible` if the wants can never be met, and `OutOfTime` or `Cancelled`.
    """
    if not (waiting.caller.part_of or waiting.job.is_detached):
        waiting.caller = waiting.caller._replace(part_of=_enclosing_job(waiting))
    descendants.untag()  # As part of another job, this process could wait for itself.
    if waiting.caller.part_of:
        with suppress(Refusal):  # The wait reports a faulty ledger.
            waiting.caller = chain.give_way(waiting.caller, waiting.state)
    if waiting.caller.kind:
        auto.await_earlier_try(waiting.ledger, waiting.caller)
    attempt = Attempt(waiting)
    # The containers that a job was to start may have gone meanwhile.
    own = [without_cards(waiting.settings)] if waiting.job.is_detached else []
    owned = Wait(lambda: wants() or own, attempt, waiting).run()
    parts = iter(attempt.view.resolution.parts if attempt.view else ())
    held = []
    for want, each in zip(attempt.wants, owned, strict=True):
        lease, grant = each.lease, None
        waiting.ledger.flush(lease)
        if not (want.takeover or want.is_cardless):
            part = next(parts)
            # An estimate is no limit: a packed job may grow, and so may the calls inside one.
            is_estimate = lease.is_packed or (part.match.parent and part.match.parent.is_packed)
            shares = dict.fromkeys(lease.cards, WHOLE) if is_estimate else lease.cards
            grant = notes.describe_grant(part, shares, waiting.console, lease.id)
        held.append(Held(want, each, grant))
    if waiting.caller.kind and held:
        auto.describe(waiting.ledger, held[0].lease, waiting.console)
    if cards := tuple(card for each in held if each.grant for card in each.grant.cards):
        waiting.job.granted(labels(cards))
    return held


def keep(held: Sequence[Held], waiting: Waiting, beside: Beside | None = None) -> None:
    """Leave a keeper for each lease. A detached job forks first, and this returns in the child."""
    owned = [each.owned for each in held]
    waiting.job.fork_if_detached()
    if waiting.job.is_detached:
        owned = _move_to_this_process(owned, waiting)
    # The first lease is the job's own, so its tag is the one that this process must be left with.
    for each, lease in reversed(list(zip(held, owned, strict=True))):
        keeper.start(waiting.ledger, lease, each.want.tracker, beside)
    waiting.cancellation.check()


def preview(wants: Sequence[Want], waiting: Waiting) -> list[GrantedCards]:
    """What the wants would get now, or else what they would get on an idle node."""
    view, snapshot = NodeView(wants, waiting), read_snapshot(waiting.state)
    notes.describe_pool(view.resolution, waiting.console)
    me = order.arrived(Waiter(waiting.caller, view.need, turn=0, since=0), time.time_ns())
    snapshot.queue.append(me)
    snapshot.sort_queue()
    loads = Blockers(snapshot, me, view.gpu_processes).loads
    if not (planned := snapshot.plan(loads).grants.get(me.id)):
        waiting.console.note(f"this launch would wait for {view.need.describe()}")
        planned = Plan([], [me.summary], {}).grants[me.id]
    parts = zip(view.resolution.parts, view.resolution.split(planned), strict=True)
    return [notes.describe_grant(part, cards, waiting.console) for part, cards in parts]


def estimate(wants: Sequence[Want], waiting: Waiting) -> Resolution:
    """Which cards could serve the wants, by the cached node. The driver confirms any refusal."""
    if node := CardCache(waiting.state, waiting.settings.environment).load():
        with suppress(Refusal):
            return resolve(wants, node, read_snapshot(waiting.state, queue=False))
    return NodeView(wants, waiting).resolution


def _enclosing_job(waiting: Waiting) -> str:
    """The id of the running job that has started this call, if there is one."""
    soft, hard = descendants.own_tag()
    marks = waiting.settings.environment.get("GPUWRAP_LEASE"), waiting.caller.pipeline
    if soft == hard and not any(marks):
        return ""
    with suppress(Refusal):  # The wait reports a faulty ledger.
        leases = read_snapshot(waiting.state, queue=False).leases
        # Compose's own process has the tag of a slot, which is about to be withdrawn.
        jobs = [lease for lease in leases if lease.container or not lease.project]
        tagged = [job for job in jobs if descendants.has_tag(os.getpid(), job.id)]
        for job in tagged or [job for job in jobs if job.mark in marks]:
            return job.id
    return ""


def _move_to_this_process(owned: list[OwnedLease], waiting: Waiting) -> list[OwnedLease]:
    """Name this process in the leases, in place of the parent that waited for them.

    The job has been accepted, so it outlasts a full disk or a deleted record, as a waiter does.
    """
    while True:
        try:
            with waiting.ledger.change() as change:
                return [_moved(each, change, waiting.ledger) for each in owned]
        except (Unavailable, OSError):
            if time.monotonic() > waiting.deadline:
                raise
        time.sleep(_FAULT_PAUSE)


def _moved(owned: OwnedLease, change: Transaction, ledger: Ledger) -> OwnedLease:
    if ledger.is_released(owned.lease):
        raise Refusal("the lease has ended before its job could start")
    lease = ledger.find(owned.lease.id) or owned.lease
    lease = lease._replace(caller=lease.caller._replace(process=Process.current()))
    change.rewrite(lease)
    return owned._replace(lease=lease)
