"""Phrases about a waiter's prospects, which its own line and `gpuwrap status` share."""

import time

from gpuwrap.ledger.records import Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import duration
from gpuwrap.placement.backfill import Claim
from gpuwrap.system.processes import user_name


def expected(start: int) -> str:
    left = (start - time.time_ns()) / 10**9
    clock = time.strftime("%H:%M" if left < 86400 else "%b %d %H:%M", time.localtime(start / 10**9))
    return f"expected to start in {duration(left)}, at {clock}"


def kept_for(snapshot: Snapshot, claim: Claim, kept: Waiter) -> str:
    """For whom the free cards are kept, and what would let the `kept` waiter have them."""
    caller = next(each.caller for each in snapshot.queue if each.id == claim.waiter.id)
    whom = f"{user_name(caller.uid)} ({caller.title()}, {claim.waiter.need.describe()})"
    if caller.uid == kept.caller.uid and claim.waiter.need.priority > kept.need.priority:
        hint = "it has a lower --priority"
    elif claim.until is None:
        hint = "it might pass if it and the running jobs stated a --time"
    else:
        gap = duration((claim.until - time.time_ns()) / 10**9)
        hint = f"{'only ' if kept.need.time else ''}a --time under {gap} might let it pass"
    return f"free GPUs are kept for {whom}; {hint}"


def confinement(snapshot: Snapshot, waiter: Waiter, whose: str) -> str:
    """Empty unless the waiter is inside its user's reservation, and so cannot have other cards."""
    own = {lease.id for lease in snapshot.reservations(waiter.caller.uid)}
    if own.isdisjoint(waiter.need.within[-1:]):
        return ""
    return f"limited to {whose} own reservation until `gpuwrap release`"
