"""How a waiter sleeps, and what wakes it. It sleeps in one `poll`, which ends when:

- someone who has made room for it writes to its FIFO (`Ledger.change`);
- the waiter just ahead leaves the queue, and so closes its own FIFO;
- a job with no container exits on one of its cards. Only the first waiter watches for that;
- it is cancelled;
- its timer runs out, which covers the changes that cause no event.
"""

import os
import time
from contextlib import ExitStack, suppress

from gpuwrap.acquire.blockers import Blockers
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.acquire.entry import check_not_cancelled
from gpuwrap.ledger import fifo
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.reader import is_stopped
from gpuwrap.ledger.records import Waiter
from gpuwrap.settings import intervals
from gpuwrap.system.watch import Watch, ready

# Each takes two descriptors. When any other job ends, its keeper wakes us.
_MOST_WATCHES = 128


def sleep(
    folder: Folder, blockers: Blockers, own_fifo: int, cancellation: Cancellation, seconds: float
) -> bool:
    """Sleep for at most `seconds`. Returns whether an event ended the sleep, and not a timer."""
    by_event = _sleep(folder, blockers, own_fifo, cancellation, seconds)
    # Look before the next try, so that a cancelled queue does not line up for the lock.
    check_not_cancelled(folder, blockers.me)
    return by_event


def sleep_on(
    folder: Folder,
    me: Waiter,
    own_fifo: int,
    cancellation: Cancellation,
    ends: list[int],
    seconds: float,
) -> None:
    """Sleep as a waiter that does not compete yet, until one of other jobs' `ends` is ready."""
    if cancellation.cancel_file:
        seconds = min(seconds, intervals.CANCEL_FILE_CHECK)
    ready([own_fifo, *cancellation.descriptors, *ends], seconds)
    fifo.receive(own_fifo)
    check_not_cancelled(folder, me)


def _sleep(
    folder: Folder, blockers: Blockers, own_fifo: int, cancellation: Cancellation, seconds: float
) -> bool:
    nearest, deadline = blockers.nearest_ahead, time.monotonic() + seconds
    jobs = [] if blockers.ahead else [e for e in blockers.statuses if e.ends_with_its_process]
    descriptors = [own_fifo, *cancellation.descriptors]
    with folder.explained(), ExitStack() as undo:
        for waiter in nearest:
            if (end := fifo.open_writer(folder, waiter.fifo)) is None:
                return True
            undo.callback(os.close, end)
            descriptors.append(end)
        with suppress(OSError):  # Out of descriptors.
            for job in jobs[:_MOST_WATCHES]:
                if watch := Watch.on(job.process):
                    undo.callback(watch.close)
                    descriptors += [] if watch.pidfd is None else [watch.pidfd]
                elif not job.process.life().alive:
                    return True
        in_pipeline = bool(cancellation.cancel_file)
        period = intervals.CANCEL_FILE_CHECK if in_pipeline else intervals.NEIGHBOUR_CHECK
        next_check = time.monotonic() + period
        while True:
            events = ready(descriptors, min(deadline, next_check) - time.monotonic())
            if own_fifo in events and not fifo.receive(own_fifo):
                events.remove(own_fifo)  # It was only a ping.
            if events or time.monotonic() >= deadline:
                return bool(events)
            if time.monotonic() >= next_check:
                if _may_never_be_woken(folder, blockers.me, nearest):
                    return False
                ping(folder, blockers)
                cancellation.check()
                next_check = time.monotonic() + period


def ping(folder: Folder, blockers: Blockers) -> None:
    """Ping the waiters just ahead. Where /proc hides one, only an unread ping shows it stopped."""
    for waiter in blockers.nearest_ahead:
        fifo.ping(folder, waiter.fifo)


def _may_never_be_woken(folder: Folder, me: Waiter, nearest: list[Waiter]) -> bool:
    """Whether our own files have been deleted, or a waiter just ahead has been stopped."""
    is_listed = folder.status(me.fifo) and folder.status(me.file)
    return not is_listed or any(
        is_stopped(each, fifo.unread_for(folder, each.fifo) or 0) for each in nearest
    )
