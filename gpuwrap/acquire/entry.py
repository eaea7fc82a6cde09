"""A waiter's own entry in the queue: its record, its FIFO and its lock."""

import os

from gpuwrap.errors import Cancelled
from gpuwrap.ledger import history
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.lease_locks import LeaseLocks
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.reader import is_cancelled
from gpuwrap.ledger.records import Waiter
from gpuwrap.ledger.transaction import Transaction
from gpuwrap.system.ending import Ending


class QueueEntry:
    def __init__(self, ledger: Ledger, waiter: Waiter) -> None:
        self._ledger = ledger
        self.waiter = waiter
        self.fifo: int | None = None
        """The descriptor on which wake-ups arrive. None while the entry is not in the ledger."""
        self.was_ever_saved = False
        self._locks: LeaseLocks | None = None

    def save(self, change: Transaction, stored: Waiter | None, *, has_turn: bool = False) -> None:
        """Bring the record up to date, if it is `stored` otherwise. See `Transaction.add`."""
        need = self.waiter.need
        if not stored or (stored.need.uuids, stored.need.within) != (need.uuids, need.within):
            if not self._locks:
                self._locks = LeaseLocks(self._ledger.folder.path, of_waiters=True)
                self._locks.take(self.waiter.id)
            self._remove_files()
            self._close_fifo()  # Wakes the waiters behind, for whom other cards may now be free.
            self.fifo = change.add(self.waiter, has_turn=has_turn)
            self.was_ever_saved = True
        elif stored != self.waiter:
            change.rewrite(self.waiter)
        else:
            change.touch(stored)

    def refresh(self) -> None:
        """Learn what other calls have done to this entry. Call this inside a transaction."""
        check_not_cancelled(self._ledger.folder, self.waiter)
        stored = self._ledger.find_waiter(self.waiter.id) if self.was_ever_saved else None
        if stored and stored.caller == self.waiter.caller:  # An older gpuwrap moves waiters back.
            self.waiter = self.waiter._replace(turn=stored.turn, moved=stored.moved)

    def leave(self, ending: Ending, why: str) -> None:
        """Leave the queue without cards, and enter the history. `why` says what was in the way."""
        self.remove(history.of_waiter(self.waiter, ending, why))

    def remove(self, row: history.Row | None = None) -> None:
        """Leave the queue. Closing the FIFO wakes the next waiter, who reads the ledger anew."""
        self._remove_files(row)
        if self._locks:
            self._locks.drop(self.waiter.id)
            self._locks.close()
            self._locks = None
        self._close_fifo()

    def _remove_files(self, row: history.Row | None = None) -> None:
        if self.fifo is not None:
            self._ledger.remove_waiter(self.waiter, row)

    def _close_fifo(self) -> None:
        if self.fifo is not None:
            os.close(self.fifo)
            self.fifo = None


def check_not_cancelled(folder: Folder, waiter: Waiter) -> None:
    if is_cancelled(folder, waiter.caller):
        raise Cancelled("this launch was cancelled while it waited, and will not run")
