"""Change the ledger. A `Transaction` exists only inside `with ledger.change()`, under the lock."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from gpuwrap.errors import Refusal
from gpuwrap.ledger import estimates, fifo, files, history, measurements, records, standings, ties
from gpuwrap.ledger.files import File, Kind
from gpuwrap.ledger.folder import LARGEST_LEDGER, LONGEST_QUEUE, MOST_ENTRIES, new_id
from gpuwrap.ledger.reader import Reader, deleted_lease
from gpuwrap.ledger.records import Drain, Lease, Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.ledger.work import ContainerRun
from gpuwrap.placement.estimate import Estimate
from gpuwrap.runtimes.container import Container
from gpuwrap.system import processes
from gpuwrap.system.ending import CANCELLED, KILLED, Ending

# The share of the folder's limits that the queue may fill. The rest is left for leases.
_QUEUE_SHARE = 0.75
# A long queue must not take the last of the machine's memory from the jobs that run.
_LONG_QUEUE, _LEAST_MEMORY = 100, 0.1


class Transaction:
    """Each write takes effect at once, and is not undone if the block fails. Only `end` waits."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._folder = reader, reader.folder
        self._to_end: dict[str, Ending | None] = {}
        self._ended: list[Lease] = []
        """The leases that `end` has been called for."""
        self._queue_length: int | None = None
        """As the last sweep found it, if that read the whole queue."""
        self._has_woken = False
        self._has_made_room = False

    @property
    def owes_wakeups(self) -> bool:
        """Whether a change may have let a waiter start."""
        return self._has_made_room and not self._has_woken

    def sweep(self, *, queue: bool = True, up_to: str = "") -> Snapshot:
        """Read the ledger, remove its stale files, and add the ended jobs to the history."""
        self._reader.known_ended |= self._to_end
        self._to_end = {}
        snapshot = self._reader.read(queue=queue, up_to=up_to)
        self._queue_length = len(snapshot.queue) if queue and not up_to else None
        if self._reader.lacks_a_record(snapshot):
            snapshot.damage.append(deleted_lease(self._folder.path))
        if any(each.lease.cards for each in snapshot.ended):
            with suppress(OSError):  # That costs some fairness, and must cost no release.
                self._folder.write(files.STANDINGS, standings.encode(snapshot.standings))
        stale = files.parse(snapshot.stale_files)
        rows = dict(self._history_of(snapshot, stale))
        for file in stale:
            self._discard(file)
        # A record that could not be removed will be met again, and must not be counted twice.
        self.record(rows[name] for name in rows if not self._folder.status(name))
        # A live keeper wakes the others itself, which keeps a long queue out of a hand-off.
        kept = {each.lease.id for each in snapshot.ended if each.has_keeper}
        self._has_made_room |= any(file.id not in kept for file in stale)
        return snapshot

    def wake_only(self, snapshot: Snapshot, waiter_ids: Iterable[str]) -> None:
        """Wake these waiters now, and spare the reading of the whole queue when the block ends."""
        self._has_woken = True
        with suppress(OSError):  # The change has been made, and every waiter also has a timer.
            wake(self._reader, snapshot, waiter_ids)

    def finish(self) -> None:
        """Carry out any `end` that no sweep has. `Ledger.change` calls this."""
        if self._to_end:
            self.sweep(queue=False)

    # Leases and waiters.

    def add(self, record: Lease | Waiter, *, has_turn: bool = False) -> int:
        """Write a record and make its FIFO. Returns the owner's end of the FIFO.

        A new waiter is refused if the queue is full, unless it `has_turn` and is about to leave.
        """
        if isinstance(record, Waiter):
            if not has_turn and record.id not in self._reader.own_waiters:
                self._check_room()
            self._reader.own_waiters.add(record.id)
        else:
            record = record._replace(follows=self._predecessor(record))
            self._remember_place(record)
        data = records.encode(record)
        try:
            if isinstance(record, Lease):
                self._folder.lease_locks.take(record.id)
            self._folder.write(record.file, data)
            # Whoever makes a new lock file after this check will find the record or the lease lock.
            self._folder.check_lock()
            return fifo.create(self._folder, record.fifo)
        except OSError:
            self._folder.lease_locks.drop(record.id)
            self._folder.remove(record.file, record.fifo)
            raise

    def rewrite(self, record: Lease | Waiter) -> None:
        if isinstance(record, Lease):
            before = self._reader.find(record.id)
            self._has_made_room |= not before or before.summary != record.summary
            self._remember_place(record)
        self._folder.write(record.file, records.encode(record), record.caller.uid)

    def amend(self, lease_id: str, **changes: Any) -> Lease | None:
        """Change some fields of a lease's record. Returns the result, or None if it has none."""
        if lease := self._reader.find(lease_id):
            lease = lease._replace(**changes)
            self.rewrite(lease)
        return lease

    def end(self, lease: Lease | str, ending: Ending | None = None) -> None:
        """End a lease, which enters the history. This happens at the next sweep or the block's end.

        So a lease that takes over its cards is on disk first, whenever this process is killed.
        """
        lease_id = lease if isinstance(lease, str) else lease.id
        self._to_end[lease_id] = ending
        if stored := self._reader.find(lease_id):
            self._ended.append(stored)
        self._has_made_room = True
        if self._folder.lease_locks.is_ours(lease_id):
            self._folder.lease_locks.drop(lease_id)

    def end_own(self, lease: Lease, ending: Ending | None) -> None:
        """End a lease for its keeper, who wakes the waiters itself once the lock is free."""
        self.end(lease, ending)
        self._has_woken = True
        if self._reader.is_released(lease):
            self._folder.remove(lease.fifo)  # While it is open, the lease counts as kept.

    def withdraw(self, lease: Lease) -> None:
        """Remove a lease whose work never began, with no line in the history. Its keeper exits."""
        self._has_made_room = True
        if self._folder.lease_locks.is_ours(lease.id) or not self._reader.is_kept(lease.id):
            self._folder.lease_locks.drop(lease.id)
            self._folder.remove(lease.file, lease.fifo)
            return
        # A keeper never restores an ended lease, and one without cards has no line in the history.
        self.rewrite_ended(lease._replace(cards={}, is_cardless=False))
        self._folder.remove(lease.file)
        fifo.wake(self._folder, lease.fifo)

    def rewrite_ended(self, lease: Lease) -> None:
        """Write the record that an ended lease has until its keeper is gone."""
        name = files.name(lease.id, Kind.ENDED)
        self._folder.write(name, records.encode(lease), lease.caller.uid)

    def touch(self, waiter: Waiter) -> None:
        """Renew a record's time. If its waiter is killed, that tells how long it had waited."""
        with suppress(OSError):
            os.utime(waiter.file, dir_fd=self._folder.descriptor, follow_symlinks=False)

    def cancel(self, waiters: list[Waiter]) -> None:
        """Take waiters out of the queue, by renaming their records, which a full disk allows."""
        for waiter in waiters:
            with suppress(FileNotFoundError):  # A waiter may leave without the lock.
                self._folder.rename(waiter.file, files.name(waiter.id, Kind.CANCELLED))
        for waiter in waiters:
            fifo.wake(self._folder, waiter.fifo)
        self._has_made_room = True

    # FIFOs. Each method returns the owner's end.

    def add_keeper_fifo(self, lease: Lease) -> int:
        """Make a keeper's FIFO again, after it was deleted."""
        return fifo.create(self._folder, lease.fifo)

    def add_name_fifo(self, job_id: str, container_name: str) -> int:
        """Make the FIFO through which a `stop` of that name cancels a launch."""
        return fifo.create(self._folder, files.name_fifo(job_id, container_name))

    def add_parent_fifo(self, job_id: str) -> int:
        """Make the FIFO of a detached job's parent. `gpuwrap wait` sleeps until it is closed."""
        return fifo.create(self._folder, files.name(job_id, Kind.PARENT_FIFO))

    # The other files.

    def drain(self, drain: Drain) -> None:
        self._folder.write(drain.file, records.encode(drain))
        self._has_made_room = True  # A waiter for that card stops holding others back.

    def resume(self, card: str) -> None:
        """End a card's drains, the planned ones too."""
        drains = self._reader.read(queue=False).all_drains
        for name in {files.drain(card), *(each.file for each in drains if each.card == card)}:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._folder.descriptor)
        self._has_made_room = True

    def record(self, rows: Iterable[history.Row]) -> None:
        """Add lines to the history."""
        history.record(self._folder, rows)

    def note_ties(self, where: Container, cards: dict[str, int]) -> None:
        """Save how many containers without a lease each card has, in the daemon of `where`."""
        known = ties.read(self._folder)
        known.pop((where.runtime, where.place), None)  # The places used last are kept longest.
        known[where.runtime, where.place] = cards
        self._folder.write(files.TIES, ties.encode(known))

    def note_estimate(self, kind: str, change: Callable[[Estimate], Estimate]) -> None:
        """Change what is known of a kind of job. A failure loses that, and must cost no release."""
        known = estimates.read(self._folder)
        with suppress(OSError):
            self._folder.write(files.ESTIMATES, known.encoded_with(kind, change(known.of(kind))))

    def note_crash(self, text: str) -> None:
        self._folder.write(files.CRASH, os.fsencode(text))

    def try_writing(self) -> None:
        """Write a file and remove it. If it is left behind, the next sweep removes it."""
        trial = files.name(new_id(), Kind.DRAFT)
        self._folder.write(trial, b"\n")
        self._folder.remove(trial)

    def _remember_place(self, lease: Lease) -> None:
        """Note a container's daemon or store, so that `status` will look there for its copies."""
        work = lease.work
        if not isinstance(work, ContainerRun):
            return
        if (work.container.runtime, work.container.place) not in ties.read(self._folder):
            with suppress(OSError):
                self.note_ties(work.container, {})

    def _predecessor(self, lease: Lease) -> str:
        """The id of the lease that has had this one's container until now, if any."""
        if not (lease.container and lease.container.mark):
            return ""
        self._queue_length = None  # The reading below resets the folder's counts.
        snapshot = self._reader.read(queue=False)
        others = [each.lease for each in (*snapshot.statuses, *snapshot.ended)] + self._ended
        earlier = [each for each in others if each.id != lease.id and _is_same_job(each, lease)]
        return max(earlier, key=lambda each: each.since).id if earlier else ""

    def _check_room(self) -> None:
        """Refuse a new waiter well before the ledger is too large for anyone to read."""
        length = self._queue_length
        if length is None:
            length = len(self._reader.read().queue)
        if (
            length >= LONGEST_QUEUE
            or self._folder.bytes_read > LARGEST_LEDGER * _QUEUE_SHARE
            or self._folder.entries_listed > MOST_ENTRIES * _QUEUE_SHARE
        ):
            raise Refusal(
                f"the queue is full: {length:,} launches wait already",
                "Start fewer at once. `gpuwrap status` shows whose they are.",
            )
        if length >= _LONG_QUEUE and processes.available_memory() < _LEAST_MEMORY:
            raise Refusal(
                f"the queue is full: {length:,} launches wait already, and memory is short",
                "Each waiter is a process of about 18 MiB. Start fewer at once.",
            )

    def _discard(self, file: File) -> None:
        """Remove a stale file. A lease that is still locked is renamed, or it would seem deleted.

        Such a lease enters the history once its keeper has dropped the lock.
        """
        if file.kind is Kind.LEASE and self._folder.lease_locks.has(file.id):
            with suppress(OSError):
                self._folder.rename(file.name, files.name(file.id, Kind.ENDED))
        self._folder.remove(file.name)

    def _history_of(
        self, snapshot: Snapshot, stale: list[File]
    ) -> Iterator[tuple[str, history.Row]]:
        """The line for each stale record, by the name of its file."""
        for lease, _, has_keeper in snapshot.ended:
            is_left_to_keeper = lease.keeper_records and self._folder.lease_locks.has(lease.id)
            has_begun = not lease.is_reservation or lease.since <= time.time_ns()
            if has_begun and not (lease.is_withdrawn or is_left_to_keeper):
                yield lease.file, self._conclude(lease, has_keeper=has_keeper)
        for file in stale:
            if file.kind not in (Kind.ENDED, Kind.WAITER, Kind.CANCELLED):
                continue
            if not (status := self._folder.status(file.name)):
                continue
            if file.kind is Kind.ENDED:
                ended = self._reader.find(file.id, file.kind)
                if ended and ended.keeper_records and not ended.is_withdrawn:
                    yield file.name, self._conclude(ended, has_keeper=True, at=status.st_ctime_ns)
            elif file.id not in snapshot.recorded:
                waiter = self._reader.find_waiter(file.id, file.kind)
                if not waiter or waiter.caller.process.life().alive:
                    continue  # If it lives, only its FIFO is gone.
                if file.kind is Kind.CANCELLED and history.latest(self._folder, file.id):
                    continue  # It wrote its own line after all.
                ending = Ending(CANCELLED if file.kind is Kind.CANCELLED else KILLED)
                yield file.name, history.of_waiter(waiter, ending, last_seen=status.st_mtime_ns)

    def _conclude(self, lease: Lease, *, has_keeper: bool, at: int = 0) -> history.Row:
        """Return an ended lease's line, and let later jobs of its kind learn from it."""
        ending = self._reader.known_ended.get(lease.id)
        used = measurements.of_lease(self._folder, lease)
        row = history.of_lease(lease, ending, has_keeper=has_keeper, at=at, measured=used)
        if lease.caller.kind and len(lease.cards) == 1:
            outcome = history.ending_of(row).outcome
            self.note_estimate(
                lease.caller.kind, lambda known: estimates.learnt(known, lease, outcome, used)
            )
        return row


def _is_same_job(one: Lease, other: Lease) -> bool:
    """Whether both leases are for the same container, and not for commands that run in it."""
    return type(one.work) is type(other.work) is ContainerRun and one.mark == other.mark


def wake(reader: Reader, snapshot: Snapshot, waiter_ids: Iterable[str]) -> None:
    """Wake these waiters, and the stopped ones, so that those try again when they continue."""
    for waiter_id in {*waiter_ids, *snapshot.stopped} - reader.own_waiters:
        fifo.wake(reader.folder, files.name(waiter_id, Kind.WAITER_FIFO))
