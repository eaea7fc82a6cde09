"""Release a lease, or restore its record. Only the lease's owner or its keeper does these."""

from contextlib import suppress
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.request import Share
from gpuwrap.state import fifo
from gpuwrap.state.ledger import Ledger, fifo_name
from gpuwrap.state.records import Lease


class OwnedLease(NamedTuple):
    """A lease as the process that took it has it: with the open FIFO that its keeper inherits."""

    lease: Lease
    keeper_fifo: int
    parts: tuple[dict[str, Share], ...] = ()
    """The cards of each part of its request."""


def release(ledger: Ledger, lease: Lease) -> None:
    with suppress(OSError):
        ledger.folder.refresh(create=False)
    if ledger.has(lease):
        with ledger.locked():
            ledger.mark_ended(lease)
            ledger.sweep(queue=False)
    ledger.folder.lease_locks.drop(lease.caller.id)
    ledger.folder.remove(f"{lease.caller.id}.ended")
    # Wake waiters even if one has already swept the lease: it may not have read the whole queue.
    snapshot = ledger.read()
    ledger.wake(snapshot)
    if snapshot.stale_files:
        with ledger.locked():
            ledger.wake(ledger.sweep())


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
