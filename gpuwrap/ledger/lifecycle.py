"""Release a lease, or restore its record. Only the lease's owner or its keeper does these."""

import os
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.ledger import fifo, history, records
from gpuwrap.ledger.ledger import Ledger, fifo_name
from gpuwrap.ledger.records import Caller, Lease
from gpuwrap.settings.request import Share
from gpuwrap.system.ending import UNKNOWN, Ending


class OwnedLease(NamedTuple):
    """A lease as the process that took it has it: with the open FIFO that its keeper inherits."""

    lease: Lease
    keeper_fifo: int
    parts: tuple[dict[str, Share], ...] = ()
    """The cards of each part of its request."""


def release(ledger: Ledger, lease: Lease, ending: Ending | None = None) -> None:
    with suppress(OSError):
        ledger.folder.refresh(create=False)
    if ledger.has(lease) or ledger.is_released(lease):
        with ledger.locked():
            ledger.folder.lease_locks.drop(lease.caller.id)
            ledger.mark_ended(lease, ending)
            ledger.sweep(queue=False)
    ledger.folder.lease_locks.drop(lease.caller.id)
    ledger.folder.remove(f"{lease.caller.id}.ended")
    # Wake waiters even if one has already swept the lease: it may not have read the whole queue.
    snapshot = ledger.read()
    ledger.wake(snapshot)
    if snapshot.stale_files:
        with ledger.locked():
            ledger.wake(ledger.sweep())


def give_up(ledger: Ledger, owned: OwnedLease) -> None:
    """Free cards that were never used, and so have no place in the history."""
    with ledger.locked():
        ledger.remove(owned.lease)
        os.close(owned.keeper_fifo)
        ledger.wake(ledger.sweep())


def record_ending(ledger: Ledger, caller: Caller, began: int, ending: Ending) -> None:
    """For a job's parent: see that the history gets this ending, even if the job had no lease."""
    with ledger.locked():
        for kind in "lease", "ended":
            if (lease := ledger.find(caller.id, kind)) and lease.cards:
                amended = records.encode(lease._replace(ending=ending))
                ledger.folder.write(f"{caller.id}.{kind}", amended)
                return
        if not (row := history.latest(ledger.folder, caller.id)):
            without_cards = Lease(caller, {}, (), 0, began, None)
            history.record(
                ledger.folder, [history.of_lease(without_cards, ending, has_keeper=True)]
            )
        elif row.get("outcome") == UNKNOWN and "container" not in row:  # Its keeper was killed.
            history.record(ledger.folder, [row | history.ending_fields(ending)])


def restore(ledger: Ledger, lease: Lease) -> None:
    """Put back the record and the FIFO of a running lease, if they are damaged or deleted."""
    folder, key, its_fifo = ledger.folder, lease.caller.id, fifo_name(lease)
    with suppress(Refusal, OSError):  # On a full disk it is tried again.
        folder.refresh()
        if ledger.is_released(lease) or (ledger.find(key) and fifo.has_reader(folder, its_fifo)):
            return
        with ledger.locked():
            if ledger.is_released(lease):
                return
            ledger.rewrite(ledger.find(key) or lease)
            if not fifo.has_reader(folder, its_fifo):
                fifo.create(folder, its_fifo)
            ledger.wake(ledger.sweep())
        ledger.flush(lease)
