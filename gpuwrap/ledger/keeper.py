"""The keeper: a detached process that releases a lease as soon as its work ends.

It only makes the release prompt: if it dies, the next caller judges the lease instead.
While the work goes on, it restores the lease's record if that is deleted or damaged.
"""

import os
import time
from contextlib import closing, suppress

from gpuwrap import this_job
from gpuwrap.errors import Refusal
from gpuwrap.ledger import crash, liveness, ties
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.lifecycle import OwnedLease, release, restore
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import Container, Tracker, Unreachable
from gpuwrap.settings import intervals
from gpuwrap.system import children, descendants
from gpuwrap.system.ending import FAILED, KILLED, Ending
from gpuwrap.system.processes import Life, Process
from gpuwrap.system.watch import Watch, wait_for_any

_FIRST_PAUSE = 0.02
# Nothing can be released while the client lives, and asking the runtime would slow the client down.
_CLIENT_PAUSE = 0.5
_IDLE_SECONDS = 60.0
# A fault of the machine that lasts through this many tries in a row counts as a crash.
_MOST_TRIES = 30


def start(ledger: Ledger, owned: OwnedLease, tracker: Tracker | None) -> None:
    """Fork the keeper of the work that this process is about to become, or release the lease."""
    lease, folder = owned.lease, ledger.folder
    descendants.untag()  # From here on, an enclosing lease no longer covers this process.
    try:
        if tracker := tracker.at(lease.container) if tracker and lease.container else None:
            tracker.check()  # A daemon can stop during a long wait.
        this_job.current.about_to_start()
        if this_job.current.has_forked:
            lease = _take_over(ledger, lease)
        if children.can_detach():
            client = Watch.on_self()
            kept = [folder.descriptor, folder.lease_locks.descriptor, owned.keeper_fifo]
            kept += client.descriptors
            children.detach(lambda: _main(ledger, lease, tracker, client), kept, "gpuwrap-keeper")
    except (Refusal, OSError):
        release(ledger, lease, Ending(FAILED, Refusal.status))
        raise
    if lease.covers_descendants and not lease.caller.by_variable:
        descendants.tag(lease.caller.id)


def _take_over(ledger: Ledger, lease: Lease) -> Lease:
    """Put this process in the lease, in place of the one that waited for it."""
    caller = lease.caller._replace(process=Process.current())
    if not ledger.amend(caller.id, caller=caller):
        raise Refusal("the lease has ended before its job could start")
    return lease._replace(caller=caller)


def _main(ledger: Ledger, lease: Lease, tracker: Tracker | None, client: Watch) -> None:
    """After a fault, start again: every step of `_keep` can be repeated."""
    os.chdir("/")
    failures = 0
    while True:
        began = time.monotonic()
        try:
            return _keep(ledger, lease, tracker, client)
        except Exception as error:
            failures = failures + 1 if time.monotonic() - began < _IDLE_SECONDS else 1
            if failures == _MOST_TRIES or not isinstance(error, Refusal | OSError | MemoryError):
                return crash.record(ledger.folder, lease.caller.id, error)
        time.sleep(intervals.KEEPER_RETRY)


def _keep(ledger: Ledger, lease: Lease, tracker: Tracker | None, client: Watch) -> None:
    ending = _follow_container(ledger, lease, tracker, client) if tracker else None
    while not (client.ended() or ledger.is_released(lease)):
        _wait(ledger, lease, [client], _IDLE_SECONDS)
    if lease.covers_descendants:
        _follow_descendants(ledger, lease)
    release(ledger, lease, ending or (None if tracker else lease.ending or client.ending()))


def _follow_descendants(ledger: Ledger, lease: Lease) -> None:
    """Return when all that the job started has ended, or `gpuwrap release` has freed the cards."""
    pause = _FIRST_PAUSE
    while not ledger.is_released(lease):
        if not (survivor := liveness.of_descendants(lease, has_keeper=False).survivor):
            return
        if survivor != lease.survivor:
            lease = lease._replace(survivor=survivor)
            _amend(ledger, lease, survivor=survivor)
        if watch := Watch.on(survivor):
            with closing(watch):
                _wait(ledger, lease, [watch], pause)
        elif survivor.life() is not Life.DEAD:
            _wait(ledger, lease, [], intervals.KEEPER_RETRY)
        # Search again now and then: the survivor may have become a helper, or taken its own lease.
        pause = min(pause * 2, _IDLE_SECONDS)


def _follow_container(
    ledger: Ledger, lease: Lease, tracker: Tracker, client: Watch
) -> Ending | None:
    """Return when both the client and its container have ended, with how that ended, if known.

    The runtime is asked until it names the container's process, and again when that process ends.
    No connection stays open in between, so a restart of the daemon does not disturb the keeper.
    """
    pause, watched, has_outlived_client = _FIRST_PAUSE, None, False
    while True:
        wait_for_any([client], _CLIENT_PAUSE)
        client_ended = client.ended()
        verdict = liveness.from_runtime(lease, tracker, client_ended=client_ended)
        # It is released if a `restart` has moved the cards to a new lease.
        if verdict.state is State.ENDED or ledger.is_released(lease):
            if verdict.container:  # It still exists, and can be started again.
                _note_ties(ledger, verdict.container, tracker)
            own = None if has_outlived_client else client.ending()
            return verdict.ending or _of_removed(lease, tracker, own, watched)
        if verdict.container and verdict.container != lease.container:
            lease = lease._replace(container=verdict.container)
            _amend(ledger, lease, container=lease.container)

        process = lease.container and lease.container.process
        running = Watch.on(process) if process else None
        has_outlived_client |= client_ended and bool(running)
        watches = [watch for watch in (None if client_ended else client, running) if watch]
        _wait(ledger, lease, watches, _IDLE_SECONDS if running else pause)
        changed = running or client.ended() != client_ended
        pause = _FIRST_PAUSE if changed else min(pause * 1.5, intervals.KEEPER_RETRY)
        if running:
            watched = running.ending() or watched
            running.close()


def _note_ties(ledger: Ledger, container: Container, tracker: Tracker) -> None:
    with suppress(Unreachable):
        made, leases = tracker.made(), ledger.read(queue=False).leases
        ties.note(ledger.folder, container.runtime, container.place, made, leases)


def _of_removed(
    lease: Lease, tracker: Tracker, client: Ending | None, watched: Ending | None
) -> Ending:
    """How a container that no longer exists ended, given how its client and its process did."""
    assert lease.container
    if client and client.outcome != KILLED and lease.container.is_attached:
        return Ending.of_container(client.status or 0)
    with suppress(Unreachable):
        if (
            not lease.container.is_entered
            and (code := tracker.last_exit_code(lease.mark)) is not None
        ):
            return Ending.of_container(code)
    never_ran = client and client.status and not lease.container.process
    return watched or (client if client and never_ran else lease.ending or Ending())


def _wait(ledger: Ledger, lease: Lease, watches: list[Watch], seconds: float) -> None:
    """Sleep until one of the processes ends, or for `seconds`. Restore the record meanwhile."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        wait_for_any(watches, min(left, intervals.RESTORE))
        is_released = lease.survivor and ledger.is_released(lease)
        if is_released or any(watch.ended() for watch in watches):
            return
        restore(ledger, lease)


def _amend(ledger: Ledger, lease: Lease, **changes: object) -> None:
    """Record the process that holds the cards, for other callers that could not find it."""
    with suppress(Refusal, OSError):  # On a full disk the old record still holds the cards.
        if ledger.has(lease) and ledger.amend(lease.caller.id, **changes):
            ledger.flush(lease)
