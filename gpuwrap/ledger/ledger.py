"""Read and change the ledger."""

import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from gpuwrap.errors import Refusal
from gpuwrap.ledger import fifo, history, liveness, lock, records, ties
from gpuwrap.ledger.folder import Folder, Vanished
from gpuwrap.ledger.liveness import State, Verdict
from gpuwrap.ledger.records import Caller, Drain, Lease, Place, Waiter
from gpuwrap.ledger.snapshot import LeaseStatus, RestorableDamage, Snapshot
from gpuwrap.settings import intervals
from gpuwrap.system.ending import CANCELLED, KILLED, Ending
from gpuwrap.system.processes import Life

_KINDS = "lease|ended|keeper|wait|bell|job|cancel|drain|draft|name-[0-9a-f]{16}"
_ENTRY = re.compile(rf"([0-9a-f]{{16}})\.({_KINDS})")
_LEASES_AND_DRAINS = ".lease", ".ended", ".drain"
_LONG_LIVED = re.compile(r"lock|history(\.[0-9]+)?\.jsonl|[0-9a-f]{16}\.(lease|drain)")
_RESTORE = "Its keeper writes it again within seconds. If not, continue a stopped gpuwrap-keeper."


class Ledger:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._known_ended: dict[str, Ending | None] = {}
        self._has_protected = False
        self._places: dict[str, Place] = {}
        """The place of each waiter seen so far, which can only move back. See `read`."""

    def locked(
        self, deadline: float = math.inf, tell: Callable[[str], None] = lambda _: None
    ) -> AbstractContextManager[None]:
        return lock.held(self.folder, deadline, tell)

    def read(self, *, queue: bool = True, up_to: Place | None = None) -> Snapshot:
        """Every record is whole without the lock, but only under it do they all agree.

        Waiters known to be behind the place `up_to` are not read, since they cannot affect what
        that place gets. With 500 queued, that spares the first waiter over nine tenths of its work.
        """
        snapshot = Snapshot.blank()
        with self.folder.explained():
            listed = self.folder.names()
            if not self._has_protected:
                self.protect(listed)
            known = self._places.keys() & {name[:16] for name in listed}
            behind = {key: at for key in known if up_to and (at := self._places[key]) > up_to}
            # A lease is always read: a waiter that was behind may have been granted other cards.
            names = {name for name in listed if name.endswith(_LEASES_AND_DRAINS)}
            names |= {name for name in listed if queue and name[:16] not in behind}
            self._read_files(names, snapshot)
            snapshot.ties.update(ties.by_card(self.folder) if ties.NAME in listed else {})
        if queue:
            self._places = behind | {waiter.caller.id: waiter.place for waiter in snapshot.queue}
        snapshot.statuses.sort(key=lambda status: status.lease.since)
        snapshot.queue.sort(key=lambda waiter: waiter.place)
        return snapshot

    def protect(self, names: list[str] | None = None) -> list[str]:
        """Keep systemd-tmpfiles from an older gpuwrap's files. Returns those left exposed."""
        self._has_protected = True
        long_lived = filter(_LONG_LIVED.fullmatch, names or self.folder.names())
        return [name for name in long_lived if not self.folder.protect(name)]

    def _lacks_a_record(self, snapshot: Snapshot) -> bool:
        """Whether a lease lock has no record. If read without the lock, it may merely be new."""
        return self.folder.lease_locks.has_others_than(snapshot.recorded)

    def read_for_report(self) -> Snapshot:
        """Read as a report does: with the lock only if that is needed, and can be had."""
        snapshot = self.read()
        return (self._lacks_a_record(snapshot) and self.try_sweep()) or snapshot

    def try_sweep(self) -> Snapshot | None:
        """Sweep if that is possible now. A report needs neither the lock nor the right to write."""
        with suppress(Refusal), self.locked(deadline=0):
            if (snapshot := self.sweep()).stale_files:
                self.wake(snapshot)
            return snapshot
        return None

    def mark_ended(self, lease: Lease | str, ending: Ending | None = None) -> None:
        """Have the next sweep remove a lease (or its id) that was found ended without the lock."""
        self._known_ended[lease if isinstance(lease, str) else lease.caller.id] = ending

    def find_waiter(self, key: str, kind: str = "wait") -> Waiter | None:
        """The record of a waiter, dead or not, if it can be read. See `cancel` for `kind`."""
        with suppress(OSError, ValueError):
            data, status = self.folder.read(f"{key}.{kind}", listed=False)
            return records.decode_waiter(data, key, status.st_uid)
        return None

    def is_cancelled(self, caller: Caller) -> bool:
        """Whether a waiter's own record has been renamed. See `cancel`."""
        found = self.folder.status(f"{caller.id}.cancel")
        # With a second link it could be some file of theirs that another user has put here.
        return bool(found and found.st_uid == caller.uid and found.st_nlink == 1)

    def find(self, key: str, kind: str = "lease") -> Lease | None:
        """The record of a lease, ended or not, if it can be read. See `_discard` for `kind`."""
        with suppress(OSError, ValueError):
            data, status = self.folder.read(f"{key}.{kind}", listed=False)
            return records.decode_lease(data, key, status.st_uid)
        return None

    def has(self, record: Lease | Waiter) -> bool:
        return self.folder.status(record_name(record)) is not None

    def is_released(self, lease: Lease) -> bool:
        """Whether gpuwrap itself has removed a lease whose lease lock is still held."""
        return self.folder.status(f"{lease.caller.id}.ended") is not None

    def flush(self, lease: Lease) -> None:
        """Flush a lease's record to disk if the lease can outlast a reboot. This is slow."""
        if lease.until or (lease.container and lease.container.restarts):
            with self.folder.explained(), suppress(FileNotFoundError):  # Its keeper restores it.
                self.folder.flush(record_name(lease))

    def wake(self, snapshot: Snapshot, *, but: str = "") -> None:
        """Wake the waiters that the leases leave room for. Each then looks for strangers itself.

        The snapshot may be read without the lock, if that is after the change that made room. Any
        waiter that has come since has seen the change, and any that has left has woken the next.
        """
        self.wake_these(snapshot, (snapshot.plan({}).grants.keys() | snapshot.orphans) - {but})

    def wake_these(self, snapshot: Snapshot, keys: Iterable[str]) -> None:
        """Stopped waiters are always woken too, so that they try again when they continue."""
        for key in [*keys, *snapshot.stopped]:
            fifo.wake(self.folder, f"{key}.bell")

    def change_service(self, drains: list[Drain], resumed: list[str]) -> Snapshot:
        """Take some cards out of service, across reboots too, and put others back."""
        with self.locked():
            for drain in drains:
                self.folder.write(_drain_name(drain.card), records.encode(drain))
            for card in resumed:
                with suppress(FileNotFoundError):
                    os.unlink(_drain_name(card), dir_fd=self.folder.descriptor)
            snapshot = self.sweep()
            self.wake(snapshot)
        with self.folder.explained():
            for drain in drains:
                self.folder.flush(_drain_name(drain.card))
        return snapshot

    def amend(self, key: str, **changes: Any) -> Lease | None:
        """Change a lease's record, if it still has one."""
        with self.locked():
            if lease := self.find(key):
                self.rewrite(lease := lease._replace(**changes))
        return lease

    # The caller of these holds the lock, except to remove a waiter.

    def sweep(self, *, queue: bool = True, up_to: Place | None = None) -> Snapshot:
        """Read the ledger, remove its stale files, and add the ended jobs to the history."""
        snapshot = self.read(queue=queue, up_to=up_to)
        if self._lacks_a_record(snapshot):
            deleted = f"a job's lease has been deleted from {self.folder.path}"
            snapshot.damage.append(RestorableDamage(deleted, _RESTORE))
        rows = dict(self._history_of(snapshot))
        self._discard(*snapshot.stale_files)
        # A record that could not be removed will be met again, and must not be counted twice.
        history.record(self.folder, (rows[name] for name in rows if not self.folder.status(name)))
        return snapshot

    def _history_of(self, snapshot: Snapshot) -> Iterator[tuple[str, history.Row]]:
        """The line for each stale record, by the name of its file."""
        for lease, _, has_keeper in snapshot.ended:
            key = lease.caller.id
            is_kept = lease.keeper_records and self.folder.lease_locks.has(key)
            if lease.cards and not is_kept:  # A project's lease ends by giving all its cards away.
                ending = self._known_ended.get(key)
                yield record_name(lease), history.of_lease(lease, ending, has_keeper=has_keeper)
        for name in snapshot.stale_files:
            key, _, kind = name.partition(".")
            if not (kind in ("ended", "wait", "cancel") and (file := self.folder.status(name))):
                continue
            if kind == "ended":
                ended = self.find(key, kind)
                if ended and ended.keeper_records and ended.cards:
                    ending, at = self._known_ended.get(key), file.st_ctime_ns
                    yield name, history.of_lease(ended, ending, has_keeper=True, at=at)
            elif key not in snapshot.recorded and (waiter := self.find_waiter(key, kind)):
                if waiter.caller.process.life().alive:
                    continue  # Only its FIFO is gone.
                if kind == "cancel" and history.latest(self.folder, key):
                    continue  # It had its own ending after all.
                ending = Ending(CANCELLED if kind == "cancel" else KILLED)
                yield name, history.of_waiter(waiter, ending, last_seen=file.st_mtime_ns)

    def add(self, record: Lease | Waiter) -> int:
        """Write a record and make its FIFO. Returns the owner's end of the FIFO."""
        try:
            if isinstance(record, Lease):
                self.folder.lease_locks.take(record.caller.id)
            self.rewrite(record)
            # Whoever makes a new lock file after this check will find the record or the lease lock.
            self.folder.check_lock()
            return fifo.create(self.folder, fifo_name(record))
        except OSError:
            self.remove(record)
            raise

    def cancel(self, waiters: list[Waiter]) -> None:
        """Take waiters out of the queue. Each finds that out at its next try, and gives up.

        Each record is renamed to ID.cancel, which can be done on a full disk too.
        """
        for waiter in waiters:
            with suppress(FileNotFoundError):  # A waiter may leave without the lock.
                self.folder.rename(record_name(waiter), f"{waiter.caller.id}.cancel")
        for waiter in waiters:
            fifo.wake(self.folder, fifo_name(waiter))
        self.wake(self.sweep())

    def rewrite(self, record: Lease | Waiter) -> None:
        self.folder.write(record_name(record), records.encode(record))

    def remove(self, record: Lease | Waiter) -> None:
        if isinstance(record, Lease):
            self.folder.lease_locks.drop(record.caller.id)
        self._discard(record_name(record), fifo_name(record))

    def _discard(self, *names: str) -> None:
        """A lease that is still locked becomes ID.ended, or it would pass for deleted.

        It enters the history once its keeper has dropped the lock.
        """
        for name in names:
            if name.endswith(".lease") and self.folder.lease_locks.has(name):
                with suppress(OSError):
                    self.folder.rename(name, f"{name[:16]}.ended")
            self.folder.remove(name)

    # The steps of `read`.

    def _read_files(self, names: set[str], snapshot: Snapshot) -> None:
        waiters = {name[:16] for name in names if name.endswith((".wait", ".cancel"))}
        early_fifos = []  # These kinds can exist before the record that they belong to.
        for found in filter(None, map(_ENTRY.fullmatch, names)):
            name, (key, kind) = found.string, found.groups()
            if kind == "lease":
                self._read_lease(key, snapshot)
            elif kind == "drain":
                self._read_drain(name, snapshot)
            elif kind == "wait":
                self._read_waiter(key, snapshot)
            elif kind == "cancel":
                self._read_cancelled(key, snapshot)
            elif kind == "ended":
                snapshot.recorded.add(key)
                if not self.folder.lease_locks.has(key):
                    snapshot.stale_files.append(name)
            elif kind == "draft" or (kind == "bell" and key not in waiters):
                snapshot.stale_files.append(name)
            elif kind.startswith(("job", "name-")) or (
                kind == "keeper" and f"{key}.lease" not in names
            ):
                early_fifos.append(name)
        live = {e.caller.id for e in snapshot.leases} | {e.caller.id for e in snapshot.queue}
        for name in early_fifos:
            if name[:16] not in live and not fifo.has_reader(self.folder, name):
                snapshot.stale_files.append(name)

    def _read_lease(self, key: str, snapshot: Snapshot) -> None:
        name, keeper = f"{key}.lease", f"{key}.keeper"
        has_keeper = fifo.has_reader(self.folder, keeper)
        snapshot.recorded.add(key)
        try:
            data, status = self.folder.read(name)
            if _lost_in_a_crash(data, status):
                snapshot.stale_files.extend([name, keeper])
                return
            lease = records.decode_lease(data, key, status.st_uid)
        except FileNotFoundError:
            snapshot.recorded.discard(key)
            return
        except (OSError, ValueError) as error:
            if key in self._known_ended:
                snapshot.stale_files.extend([name, keeper])
            else:
                snapshot.damage.append(_damage(self.folder.path, key, error, has_keeper))
            return
        if key in self._known_ended:
            verdict = Verdict(State.ENDED)
        elif lease.until is not None:
            verdict = Verdict(State.BUSY if time.time_ns() < lease.until else State.ENDED)
        else:
            verdict = liveness.from_kernel(lease, has_keeper=has_keeper)
        if verdict.state is State.ENDED:
            snapshot.stale_files.extend([name, keeper])
            snapshot.ended.append(LeaseStatus(lease, verdict, has_keeper))
        else:
            snapshot.statuses.append(LeaseStatus(lease, verdict, has_keeper))

    def _read_drain(self, name: str, snapshot: Snapshot) -> None:
        try:
            data, status = self.folder.read(name)
            drain = records.decode_drain(data, status.st_uid)
        except FileNotFoundError:
            return
        except (OSError, ValueError):
            fault = f"{os.path.join(self.folder.path, name)} is damaged or of a newer gpuwrap"
            remedy = "It takes some GPU out of service. Delete it, and drain that GPU again."
            snapshot.damage.append(Refusal(fault, remedy))
        else:
            snapshot.drains[drain.card] = drain

    def _read_waiter(self, key: str, snapshot: Snapshot) -> None:
        name, its_fifo = f"{key}.wait", f"{key}.bell"
        try:
            data, status = self.folder.read(name)
            waiter = records.decode_waiter(data, key, status.st_uid)
        except (OSError, ValueError):
            waiter = None  # It holds no card, and if it lives it will write its record again.
        if waiter and not waiter.caller.boot.is_current and not waiter.caller.boot.is_over:
            return  # It waits on another machine, which shares the folder.
        if (unread := fifo.unread_for(self.folder, its_fifo)) is None:
            snapshot.stale_files.extend([name, its_fifo])
        elif waiter:
            snapshot.queue.append(waiter)
            if is_stopped(waiter, unread):
                snapshot.stopped.add(key)

    def _read_cancelled(self, key: str, snapshot: Snapshot) -> None:
        """Keep the record while its waiter lives, which would otherwise join the queue again."""
        waiter, its_fifo = self.find_waiter(key, "cancel"), f"{key}.bell"
        is_alive = waiter and waiter.caller.process.life().alive
        if not (is_alive or fifo.has_reader(self.folder, its_fifo)):
            snapshot.stale_files.extend([f"{key}.cancel", its_fifo])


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


def read_snapshot(path: str, *, queue: bool = True) -> Snapshot:
    """Read the ledger at `path`, if there is one, and change no record."""
    with suppress(Vanished), Folder(path, create=False) as folder:
        return Ledger(folder).read(queue=queue)
    return Snapshot.blank()


def is_stopped(waiter: Waiter, unread_for: float) -> bool:
    """Whether /proc shows a waiter as stopped, or it has left its FIFO unread for too long."""
    life = waiter.caller.process.life()
    limits = {Life.UNSEEN: intervals.UNREAD_BY_UNSEEN, Life.RUNNING: intervals.UNREAD_BY_RUNNING}
    return life is Life.STOPPED or unread_for > limits.get(life, math.inf)


def record_name(record: Lease | Waiter) -> str:
    return record.caller.id + (".lease" if isinstance(record, Lease) else ".wait")


def fifo_name(record: Lease | Waiter) -> str:
    return record.caller.id + (".keeper" if isinstance(record, Lease) else ".bell")


def _drain_name(card: str) -> str:
    from hashlib import sha256  # A slice's UUID may have slashes in it.

    return sha256(ascii(card).encode()).hexdigest()[:16] + ".drain"


def _lost_in_a_crash(data: bytes, status: os.stat_result) -> bool:
    """A power cut can leave a new file blank. A lease that can outlast one is flushed to disk."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return not data.strip(b"\0") and status.st_mtime < booted


def _damage(state: str, key: str, error: OSError | ValueError, has_keeper: bool) -> Refusal:
    path = os.path.join(state, f"{key}.lease")
    if isinstance(error, records.NewerFormat):
        return Refusal(f"cannot read the lease {path}: {error}", "Upgrade this gpuwrap.")
    fault = f"the lease {path} is damaged: {getattr(error, 'strerror', error)}"
    if has_keeper:
        return RestorableDamage(fault, _RESTORE)
    remedy = "It may hold any GPU. If its job is over, its owner or root can run: gpuwrap release"
    return Refusal(fault, f"{remedy} {key}")
