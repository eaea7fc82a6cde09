"""The ledger as its users have it: a `Reader`, and `change`, the way to a `Transaction`."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from gpuwrap.errors import Refusal
from gpuwrap.ledger import files, history, lock, ties, transaction
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.folder import Folder, Vanished
from gpuwrap.ledger.lease_locks import LeaseLocks
from gpuwrap.ledger.reader import Reader, deleted_lease
from gpuwrap.ledger.records import Drain, Lease, Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.ledger.transaction import Transaction
from gpuwrap.runtimes.container import Container, Made


class Ledger(Reader):
    @contextmanager
    def change(
        self, deadline: float = math.inf, tell: Callable[[str], None] = lambda _: None
    ) -> Iterator[Transaction]:
        """Hold the lock, and afterwards wake the waiters for which the block has made room.

        At `deadline` (monotonic) this gives up, but only if the lock's holder is stuck.
        """
        change = Transaction(self)
        try:
            with lock.held(self.folder, deadline, tell):
                yield change
                change.finish()
        finally:
            if change.owes_wakeups:
                # The change has been made, and every waiter also has a timer.
                with suppress(Refusal, OSError):
                    self.wake_waiters()

    def wake_waiters(self) -> Snapshot:
        """Wake the waiters that the leases leave room for. Each then looks for strangers itself.

        This needs no lock, since it comes after the change that made room. Any waiter that has come
        since has seen the change, and any that has left has woken the next.
        """
        snapshot = self.read()
        self.wake(snapshot, snapshot.plan({}).grants.keys() | snapshot.orphans | snapshot.front)
        return snapshot

    def wake(self, snapshot: Snapshot, waiter_ids: Iterable[str]) -> None:
        transaction.wake(self, snapshot, waiter_ids)

    def read_for_report(self) -> Snapshot:
        """Read as a report does: with the lock only if that is needed, and can be had."""
        snapshot = self.read()
        return (self.lacks_a_record(snapshot) and self.try_sweep()) or snapshot

    def try_sweep(self) -> Snapshot | None:
        """Sweep if that is possible now. A report needs neither the lock nor the right to write."""
        with suppress(Refusal), self.change(deadline=0) as change:
            return change.sweep()
        return None

    def flush(self, lease: Lease) -> None:
        """Flush a lease's record to disk if the lease can outlast a reboot. This is slow."""
        if lease.work.outlasts_reboot:
            with self.folder.explained(), suppress(FileNotFoundError):  # Its keeper restores it.
                self.folder.flush(lease.file)

    def change_service(self, drains: list[Drain], resumed: list[str]) -> Snapshot:
        """Take some cards out of service, across reboots too, and put others back."""
        with self.change() as change:
            for drain in drains:
                change.drain(drain)
            for card in resumed:
                change.resume(card)
            snapshot = change.sweep()
        with self.folder.explained():
            for drain in drains:
                self.folder.flush(drain.file)
        return snapshot

    def note_ties(self, where: Container, made: list[Made]) -> None:
        """Save the containers that the daemon or store of `where` has just shown, if possible."""
        with suppress(Refusal):
            cards = ties.count(made, self.read(queue=False).leases)
            if ties.read(self.folder).get((where.runtime, where.place)) != cards:
                with self.change(deadline=0) as change:
                    change.note_ties(where, cards)

    # A process takes its own files away without the lock, so that a thousand can leave at once.

    def remove_waiter(self, waiter: Waiter, row: history.Row | None = None) -> None:
        """Remove this process's waiter, after adding `row` to the history."""
        if row and not history.record_unlocked(self.folder, row):
            with suppress(Refusal), self.change(deadline=0) as change:
                change.record([row])
        # The record is removed twice: until the FIFO is gone, an older gpuwrap may write it again.
        cancelled = files.name(waiter.id, Kind.CANCELLED)
        self.folder.remove(waiter.file, waiter.fifo, waiter.file, cancelled)

    def remove_name_fifo(self, job_id: str, container_name: str) -> None:
        self.folder.remove(files.name_fifo(job_id, container_name))

    def remove_parent_fifo(self, job_id: str) -> None:
        self.folder.remove(files.name(job_id, Kind.PARENT_FIFO))


@contextmanager
def open_ledger(state: str) -> Iterator[Ledger | None]:
    """The ledger, or None if there is no state folder yet. A report never creates one."""
    try:
        folder = Folder(state, create=False)
    except Vanished:
        if os.path.islink(state):
            raise
        yield None
        return
    with folder:
        yield Ledger(folder)


def without_folder(state: str) -> Snapshot:
    """What can be told if there is no state folder: whether it was deleted under running jobs."""
    snapshot = Snapshot.blank()
    with closing(LeaseLocks(state)) as locks:
        if locks.has_others_than(()):
            snapshot.damage.append(deleted_lease(state))
    return snapshot


def read_snapshot(path: str, *, queue: bool = True) -> Snapshot:
    """Read the ledger at `path`, if there is one, and change no record."""
    with suppress(Vanished), Folder(path, create=False) as folder:
        return Reader(folder).read(queue=queue)
    return Snapshot.blank()
