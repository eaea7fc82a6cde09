"""What a lease's owner or its keeper does with it after the grant. Nothing here forks."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.ledger import fifo, history, recovery
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.lease_locks import LeaseLocks
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import Container
from gpuwrap.settings import intervals
from gpuwrap.system.ending import UNKNOWN, Ending

_PAUSE = 0.05
# A keeper that takes longer than this over a small task is stopped or stuck.
_KEEPER_SECONDS = 10


class OwnedLease(NamedTuple):
    """A lease as the process that took it has it: with the open FIFO that its keeper inherits."""

    lease: Lease
    keeper_fifo: int


def release(ledger: Ledger, lease: Lease, ending: Ending | None = None) -> None:
    """End a lease of this process's own, and add it to the history."""
    with suppress(OSError):
        ledger.folder.refresh(create=False)
    if ledger.has(lease.id, Kind.LEASE, Kind.ENDED):
        with ledger.change() as change:
            change.end_own(lease, ending)
    ledger.folder.lease_locks.drop(lease.id)
    # Wake waiters even if one has already swept the lease: it may not have read the whole queue.
    if ledger.wake_waiters().stale_files:
        with ledger.change() as change:
            change.sweep()


def give_up(ledger: Ledger, owned: OwnedLease) -> None:
    """Free cards that were never used, and so have no place in the history."""
    with ledger.change() as change:
        change.withdraw(owned.lease)
        os.close(owned.keeper_fifo)


def record_ending(ledger: Ledger, job_id: str, ending: Ending) -> None:
    """For a job's parent: see that the history gets the ending of the job's own process."""
    with ledger.change() as change:
        if lease := ledger.find(job_id):
            change.rewrite(lease._replace(ending=ending))
        elif (lease := ledger.find(job_id, Kind.ENDED)) and not lease.is_withdrawn:
            change.rewrite_ended(lease._replace(ending=ending))
        elif not (row := history.latest(ledger.folder, job_id)):
            return
        elif row.get("outcome") == UNKNOWN and "container" not in row:  # Its keeper was killed.
            change.record([row | history.ending_fields(ending)])


def restore(ledger: Ledger, lease: Lease) -> int | None:
    """Put back the record and the FIFO of a running lease, if they are damaged or deleted.

    Returns the keeper's end of the FIFO, if that had to be made again.
    """
    folder, new_fifo = ledger.folder, None
    with suppress(Refusal, OSError):  # On a full disk it is tried again.
        folder.refresh()
        is_whole = ledger.find(lease.id) and fifo.has_reader(folder, lease.fifo)
        if is_whole or ledger.is_released(lease):
            return None
        with ledger.change() as change:
            if ledger.is_released(lease):
                return None
            change.rewrite(ledger.find(lease.id) or lease)
            if not fifo.has_reader(folder, lease.fifo):
                new_fifo = change.add_keeper_fifo(lease)
        ledger.flush(lease)
    return new_fifo


# For a program that holds a lease through `gpuwrap.lease`. Any of its threads may call these.


def attach_container(state: str, lease_id: str, container: Container) -> bool:
    """Have the containers with the lease's label hold its cards. False if the lease has ended."""

    def attach(lease: Lease) -> Lease:
        never_removed = container._replace(may_start_later=True)
        return lease._replace(shares_label=True).with_container(lease.container or never_removed)

    return _tell_keeper(state, lease_id, attach)


def leave(state: str, lease_id: str, ending: Ending) -> None:
    """Note that the `with` block is over. Only containers and descendants now hold the cards.

    If there are none, this returns once the lease is gone and the history has its line.
    """

    def as_left(lease: Lease) -> Lease:
        return lease._replace(caller=lease.caller._replace(has_left=True), ending=ending)

    _tell_keeper(state, lease_id, as_left)
    with open_ledger(state) as ledger:
        if not ledger:
            return
        if recovery.judge(ledger, lease_id, dict(os.environ)):
            return
        recovery.await_keepers(ledger, [lease_id], time.monotonic() + _KEEPER_SECONDS)
        with ledger.change() as change:  # If the keeper was killed, this sweep ends the lease.
            change.sweep(queue=False)


def _tell_keeper(state: str, lease_id: str, edit: Callable[[Lease], Lease]) -> bool:
    """Edit a lease's record, and wake its keeper to read it. False if the lease has ended."""
    deadline = time.monotonic() + intervals.RESTORE + _KEEPER_SECONDS
    while True:
        with open_ledger(state) as ledger:
            if ledger:
                with ledger.change() as change:
                    if ledger.has(lease_id, Kind.ENDED):
                        return False
                    if lease := ledger.find(lease_id):
                        lease = edit(lease)
                        change.rewrite(lease)
                        fifo.wake(ledger.folder, lease.fifo)
                if lease:
                    ledger.flush(lease)
                    return True
        # The record is damaged or deleted. If its keeper lives, it is about to be restored.
        with closing(LeaseLocks(state)) as locks:
            if not locks.has(lease_id) or time.monotonic() > deadline:
                return False
        time.sleep(_PAUSE)
