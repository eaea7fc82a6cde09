"""A waiter's own entry in the queue: its record and its FIFO in the ledger."""

import os
from contextlib import suppress

from gpuwrap.errors import Cancelled, Refusal
from gpuwrap.ledger import history
from gpuwrap.ledger.ledger import Ledger, record_name
from gpuwrap.ledger.records import Waiter
from gpuwrap.system.ending import Ending


class QueueEntry:
    def __init__(self, ledger: Ledger, waiter: Waiter) -> None:
        self._ledger = ledger
        self.waiter = waiter
        self.fifo: int | None = None
        """The descriptor on which wake-ups arrive. None while the entry is not in the ledger."""
        self.was_ever_saved = False

    def save(self, stored: Waiter | None) -> None:
        """Bring the record up to date, if it is `stored` otherwise. The caller holds the lock."""
        need = self.waiter.need
        if not stored or (stored.need.uuids, stored.need.within) != (need.uuids, need.within):
            self.remove()  # Wakes the waiters behind, for whom other cards may now be free.
            self.fifo = self._ledger.add(self.waiter)
            self.was_ever_saved = True
        elif stored != self.waiter:
            self._ledger.rewrite(self.waiter)
        else:  # If this process is killed, the record's time tells how long it had waited.
            with suppress(OSError):
                os.utime(
                    record_name(stored),
                    dir_fd=self._ledger.folder.descriptor,
                    follow_symlinks=False,
                )

    def refresh(self) -> None:
        """Learn what other calls have done to this entry. The caller holds the lock."""
        if self._ledger.is_cancelled(self.waiter.caller):
            raise Cancelled("this launch was cancelled while it waited, and will not run")
        stored = self._ledger.find_waiter(self.waiter.caller.id) if self.was_ever_saved else None
        if stored and stored.caller == self.waiter.caller:
            self.waiter = self.waiter._replace(turn=stored.turn, moved=stored.moved)

    def leave(self, ending: Ending, why: str) -> None:
        """Leave the queue without cards, and enter the history. `why` says what was in the way."""
        with suppress(Refusal), self._ledger.locked(deadline=0):
            history.record(self._ledger.folder, [history.of_waiter(self.waiter, ending, why)])
            self.remove()

    def remove(self) -> None:
        """This needs no lock: closing the FIFO wakes the next waiter, who reads the ledger anew."""
        if self.fifo is not None:
            self._ledger.remove(self.waiter)
            self._ledger.folder.remove(f"{self.waiter.caller.id}.cancel")
            os.close(self.fifo)
            self.fifo = None
