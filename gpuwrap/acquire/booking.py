"""Book cards for a reservation that begins later. It does not queue: nobody holds them yet."""

import math
import os
import time
from collections import Counter

from gpuwrap.acquire import leases, notes
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import Want
from gpuwrap.errors import Refusal
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.records import Lease, Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import few, gpus
from gpuwrap.placement.need import LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.placement.reservations import ASSUMED_TIME
from gpuwrap.settings.moments import show_moment
from gpuwrap.settings.request import WHOLE, total


def book(
    want: Want, waiting: Waiting, start: int, until: int, group: int | None
) -> tuple[GrantedCards, Lease | None]:
    """Choose cards that nobody else has booked between these times. A dry run takes no lease."""
    view = NodeView([want], waiting)
    (part,) = view.resolution.parts
    notes.describe_pool(view.resolution, waiting.console)
    if waiting.settings.dry_run:
        planned = _choose(view.need, read_snapshot(waiting.state, queue=False), start, until)
        return notes.describe_grant(part, planned.cards, waiting.console), None
    with waiting.ledger.change() as change:
        snapshot = change.sweep()
        check_is_only_one(snapshot, waiting.caller)
        planned = _choose(view.need, snapshot, start, until)
        _check_quota(view.need, planned, snapshot, waiting.caller, start)
        _check_passes_nobody(planned, snapshot, waiting.caller, start)
        waiter = Waiter(waiting.caller, view.need, turn=0, since=start)
        (lease,) = leases.from_queue(waiter, planned._replace(since=start), view.resolution)
        booked = lease._replace(until=until, group=group)
        (owned,) = leases.write(change, waiting.caller, [want], waiter, iter([booked]), {})
    waiting.ledger.flush(owned.lease)
    late = (job for job in _may_still_run(snapshot, start) if job.cards.keys() & lease.cards.keys())
    if names := [job.name for job in late]:
        waiting.console.note(f"{few(names)} may still run there by then, and will not be ended")
    return notes.describe_grant(part, lease.cards, waiting.console), owned.lease


def check_is_only_one(snapshot: Snapshot, caller: Caller) -> None:
    """Refuse an ordinary user a second reservation of their own making."""
    if os.geteuid() == 0:
        return
    for other in snapshot.reservations(caller.uid):
        if other.id != caller.id and other.caller.uid == caller.uid:
            raise already_reserved(other)


def already_reserved(existing: Lease) -> Refusal:
    return Refusal(
        f"you already have the reservation {existing.id}",
        "To move its end, give only --for. For other GPUs, `gpuwrap release` it first.",
    )


def check_is_unbooked(snapshot: Snapshot, lease: Lease, until: int) -> None:
    """Refuse to let a reservation last into another one."""
    for other in snapshot.planned:
        both = (share + other.cards.get(card, 0) for card, share in lease.cards.items())
        if other.id != lease.id and lease.since < other.since < until and max(both) > WHOLE:
            raise Refusal(
                f"its GPUs are booked from {show_moment(other.since)}, as {other.id}",
                "Give an earlier end.",
            )


def _check_quota(
    need: Need, planned: LeaseSummary, snapshot: Snapshot, caller: Caller, start: int
) -> None:
    own = (job for job in _may_still_run(snapshot, start) if job.caller.user == caller.user)
    held = Counter(total(job.cards for job in own)) | Counter(planned.cards)
    if need.quota and sum(min(share, WHOLE) for share in held.values()) > need.quota * WHOLE:
        raise Refusal(
            f"one user may hold {gpus(need.quota)} here, and your jobs may still hold others then",
            "Book their GPUs with --pool, or a time after the --time that they have stated.",
        )


def _check_passes_nobody(
    planned: LeaseSummary, snapshot: Snapshot, caller: Caller, start: int
) -> None:
    """A booking at short notice would be a way round the queue, so only root may make one then."""
    others = (each for each in snapshot.contenders if each.caller.user != caller.user)
    is_wanted = any(each.need.competes_for(planned.cards) for each in others)
    if is_wanted and caller.uid != 0 and start < time.time_ns() + ASSUMED_TIME:
        raise Refusal(
            "others wait for these GPUs, so they can be booked only from a day ahead",
            "Give a later time, or leave --at out to wait your turn.",
        )


def _choose(need: Need, snapshot: Snapshot, start: int, until: int) -> LeaseSummary:
    """Prefer the cards on which no job may still run."""
    reservations = (each.summary for each in (*snapshot.leases, *snapshot.planned))
    booked = [
        LeaseSummary(each.id, each.cards)
        for each in (*reservations, *(drain.summary for drain in snapshot.all_drains))
        if each.reserved and each.since < until and (each.due or math.inf) > start
    ]
    jobs = [LeaseSummary(job.id, job.cards) for job in _may_still_run(snapshot, start)]
    me = WaiterSummary("me", need._replace(quota=None, job=""))
    for taken in [*booked, *jobs], booked:
        if planned := Plan(taken, [me], {}).grants.get(me.id):
            return planned
    raise Refusal(
        f"cannot book {need.describe()} from {show_moment(start)}:"
        " too many are reserved or drained then",
        "`gpuwrap status` lists the plans. Choose another time, or fewer GPUs.",
    )


def _may_still_run(snapshot: Snapshot, start: int) -> list[Lease]:
    jobs = (lease for lease in snapshot.leases if not lease.is_reservation)
    return [job for job in jobs if (job.due or math.inf) > start or job.overdue_by(time.time_ns())]
