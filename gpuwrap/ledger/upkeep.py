"""What the process that keeps a lease does to its record."""

from contextlib import suppress

from gpuwrap.errors import Refusal
from gpuwrap.ledger import bell
from gpuwrap.ledger.book import Ledger, bell_name
from gpuwrap.ledger.records import Lease

MEND_SECONDS = 2.0


def release(ledger: Ledger, lease: Lease) -> None:
    with suppress(OSError):
        ledger.folder.refresh(create=False)
    if ledger.has(lease):
        with ledger.locked():
            ledger.mark_ended(lease)
            ledger.sweep(queue=False)
    ledger.folder.roll.leave(lease.caller.id)
    ledger.folder.remove(f"{lease.caller.id}.ended")
    # Also if a waiter has swept it, since that one may not have read the whole queue.
    page = ledger.read()
    ledger.wake(page)
    if page.litter:
        with ledger.locked():
            ledger.wake(ledger.sweep())


def mend(ledger: Ledger, lease: Lease) -> None:
    """Put back the record and the bell of a lease whose work goes on, if they need it."""
    folder, key, its_bell = ledger.folder, lease.caller.id, bell_name(lease)
    with suppress(Refusal, OSError):  # On a full disk it is tried again.
        folder.refresh()
        if ledger.is_struck(lease) or (ledger.find(key) and bell.is_attended(folder, its_bell)):
            return
        with ledger.locked():
            if ledger.is_struck(lease):
                return
            ledger.rewrite(ledger.find(key) or lease)
            if not bell.is_attended(folder, its_bell):
                bell.hang(folder, its_bell)
            ledger.wake(ledger.sweep())
        ledger.flush(lease)
