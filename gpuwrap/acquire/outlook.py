"""Phrases about a waiter's prospects, which its own line and `gpuwrap status` share."""

import grp
import time
from contextlib import suppress

from gpuwrap.ledger.records import Lease, Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import duration, few
from gpuwrap.placement.backfill import Claim
from gpuwrap.placement.reservations import Reservations
from gpuwrap.system.processes import user_name


def expected(start: int) -> str:
    left = (start - time.time_ns()) / 10**9
    clock = time.strftime("%H:%M" if left < 86400 else "%b %d %H:%M", time.localtime(start / 10**9))
    return f"expected to start in {duration(left)}, at {clock}"


def kept_for(snapshot: Snapshot, claim: Claim, kept: Waiter) -> str:
    """For whom the free cards are kept, and what would let the `kept` waiter have them."""
    caller = next(each.caller for each in snapshot.queue if each.id == claim.waiter.id)
    whom = f"{user_name(caller.user)} ({caller.title()}, {claim.waiter.need.describe()})"
    if caller.user == kept.caller.user and claim.waiter.need.priority > kept.need.priority:
        hint = "it has a lower --priority"
    elif claim.doubts_time:
        hint = "its --time does not count while another job of its user's is overdue"
    elif claim.until is None:
        hint = "it might pass if it and the running jobs stated a --time"
    else:
        gap = duration((claim.until - time.time_ns()) / 10**9)
        hint = f"{'only ' if kept.need.time else ''}a --time under {gap} might let it pass"
    return f"free GPUs are kept for {whom}; {hint}"


def awaited(waiter: Waiter) -> str:
    parts = []
    for needs_success, verb in (True, "succeed"), (False, "end"):
        jobs = [each.job for each in waiter.after if each.needs_success == needs_success]
        parts += [f"{few(jobs)} to {verb}"] if jobs else []
    return f"it needs {', and '.join(parts)}"


def limited(waiter: Waiter) -> str:
    return f"--limit allows {waiter.need.limit} with this name at once"


def booked(snapshot: Snapshot, waiter: Waiter) -> str:
    """The planned reservation or drain that keeps the waiter off some card, if there is one."""
    now = time.time_ns()
    reservations = Reservations(snapshot.held, now)
    found = (reservations.in_the_way(waiter.summary, card) for card in waiter.need.candidates)
    first = min(filter(None, found), key=lambda each: each.since, default=None)
    if not first:
        return ""
    lease = next((each for each in snapshot.planned if each.id == first.id), None)
    what = f"a reservation for {holder_of(lease)}" if lease else "a drain"
    gap = duration((first.since - now) / 10**9)
    return f"{what} begins in {gap}; only a job with a --time under that can start before it"


def holder_of(reservation: Lease) -> str:
    if reservation.group is None:
        return user_name(reservation.caller.user)
    with suppress(KeyError, OverflowError):
        return f"the group {grp.getgrgid(reservation.group).gr_name}"
    return f"the group {reservation.group}"
