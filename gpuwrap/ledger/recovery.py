"""Judge the leases that /proc alone leaves in doubt, by asking their runtimes, outside the lock."""

import os
import time
from contextlib import suppress

from gpuwrap import runtimes
from gpuwrap.errors import Refusal
from gpuwrap.ledger import fifo, files
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.snapshot import LeaseStatus
from gpuwrap.system.processes import Life
from gpuwrap.system.watch import wait_for_events

_GRACE_SECONDS = 5.0
_KEEPER_SECONDS = 1.0
_PAUSE = 0.01


def investigate(
    ledger: Ledger,
    statuses: list[LeaseStatus],
    env: dict[str, str],
    seconds: float = _GRACE_SECONDS,
) -> list[LeaseStatus]:
    """Return the leases that still hold their cards. The next sweep removes the others.

    Each runtime gets `seconds` for all its answers, so one that hangs costs that only once.
    """
    deadlines: dict[str, float] = {}
    remaining = []
    for status in statuses:
        lease, verdict = status.lease, status.verdict
        if verdict.state is State.UNSURE:
            tracker = None
            if container := lease.container:
                tracker = runtimes.get(container.runtime).tracker(container, lease.caller.uid, env)
                if tracker:
                    limit = time.monotonic() + min(seconds, _GRACE_SECONDS)
                    tracker.deadline = deadlines.setdefault(container.place, limit)
            verdict = lease.work.from_outside(tracker, has_keeper=status.has_keeper)
        if verdict.state is State.ENDED:
            ledger.mark_ended(lease, verdict.ending)
        else:
            seen = lease.with_container(verdict.container) if verdict.container else lease
            remaining.append(LeaseStatus(seen, verdict, status.has_keeper))
    return remaining


def judge(ledger: Ledger, lease_id: str, env: dict[str, str]) -> LeaseStatus | None:
    """Investigate one lease. None if it holds no cards any more, or cannot be read."""
    own = [each for each in ledger.read(queue=False).statuses if each.lease.id == lease_id]
    return next(iter(investigate(ledger, own, env)), None)


def last_look(ledger: Ledger, statuses: list[LeaseStatus], env: dict[str, str]) -> bool:
    """Judge the leases once more, before giving up. Returns whether any may have ended."""
    deadline = time.monotonic() + _GRACE_SECONDS
    remaining = investigate(ledger, statuses, env)
    if len(remaining) < len(statuses):
        return True
    # Perhaps only its keeper can tell that the work has just ended. Give the keeper a moment.
    doubts = [each.lease.id for each in remaining if each.verdict.state is State.UNSURE]
    await_keepers(ledger, doubts, deadline)
    return bool(doubts)


def settle(ledger: Ledger, cards: set[str], env: dict[str, str]) -> None:
    """Have any lease on these cards whose work has just ended count as ended now.

    Only its keeper can tell that of a container in another user's store, so it gets a moment.
    """
    statuses = [e for e in ledger.read(queue=False).statuses if cards & e.lease.cards.keys()]
    doubts = [
        each.lease.id
        for each in investigate(ledger, statuses, env)
        if each.verdict.state is State.UNSURE and each.lease.caller.life() is Life.DEAD
    ]
    await_keepers(ledger, doubts, time.monotonic() + _KEEPER_SECONDS)


def await_keepers(ledger: Ledger, lease_ids: list[str], deadline: float) -> None:
    """Sleep until these leases' keepers have written their last records, or until `deadline`."""
    for lease_id in lease_ids:
        keeper = fifo.open_writer(ledger.folder, files.name(lease_id, Kind.KEEPER_FIFO))
        if keeper is not None:
            wait_for_events([keeper], deadline - time.monotonic())
            os.close(keeper)
        # A sweep by another process removes the FIFO, and leaves the history to the keeper.
        while ledger.has(lease_id, Kind.ENDED) and ledger.is_kept(lease_id):
            ended = ledger.find(lease_id, Kind.ENDED)
            if not ended or ended.is_withdrawn or time.monotonic() > deadline:
                break
            time.sleep(_PAUSE)
    if lease_ids:  # A keeper removes its files just before it adds its line, both under the lock.
        with suppress(Refusal), ledger.change(deadline=0):
            pass
