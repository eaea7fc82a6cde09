"""Read the ledger. Every record is whole without the lock, but only under it do they all agree."""

import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

from gpuwrap.errors import Refusal
from gpuwrap.ledger import estimates, fifo, files, records, standings, ties
from gpuwrap.ledger.files import File, Kind
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.lease_locks import LeaseLocks
from gpuwrap.ledger.liveness import ENDED, State, Verdict
from gpuwrap.ledger.records import Caller, Lease, Waiter
from gpuwrap.ledger.snapshot import LeaseStatus, RestorableDamage, Snapshot
from gpuwrap.placement.standing import Standings
from gpuwrap.settings import intervals
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import Life, this_boot

_RESTORE = "Its keeper writes it again within seconds. If not, continue a stopped gpuwrap-keeper."

# Read even if the queue is not. A waiter that was far behind may have been granted other cards.
_ALWAYS_READ = Kind.LEASE, Kind.ENDED, Kind.DRAIN

# The next job's share depends on what this one has used, so its card is not handed on before that.
_BEING_RECORDED = Verdict(State.UNSURE, "its keeper is about to record what it has used")

# A queue of at most this length is always read, which also clears away what dead waiters have left.
_SHORT_QUEUE = 20

_Record = TypeVar("_Record", Lease, Waiter)


class _Seen(NamedTuple):
    """A waiter as it was last read, with the inode and the time that its file had."""

    waiter: Waiter
    version: tuple[int, int]
    size: int


def deleted_lease(path: str) -> RestorableDamage:
    return RestorableDamage(f"a job's lease has been deleted from {path}", _RESTORE)


class Reader:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.known_ended: dict[str, Ending | None] = {}
        """The leases that this process knows to have ended, though /proc may not show it."""
        self.own_waiters: set[str] = set()
        """The ids of the waiters that this process has ever added."""
        self._has_protected = False
        self._seen: dict[str, _Seen] = {}
        self._elsewhere: dict[tuple[str, ...], dict[str, tuple[int, int]]] = {}
        """By a list of cards, the name and version of each record that wants none of them."""

    def read(self, *, queue: bool = True, up_to: str = "") -> Snapshot:
        """Read the leases and drains and, with `queue`, the waiters.

        Waiters behind the one with the id `up_to` cannot take what that one gets. Those that have
        been read before, and are unchanged, are therefore only listed in `Snapshot.unread`. With
        500 queued, that spares the first waiter most of its work.
        """
        snapshot = Snapshot.blank()
        with self.folder.explained():
            names = self.folder.names()
            if not self._has_protected:
                self.protect(names)
            listed = files.parse(names)
            waiter_ids = {file.id for file in listed if file.kind is Kind.WAITER}
            if queue:
                self._seen = {key: self._seen[key] for key in waiter_ids & self._seen.keys()}
            unread = self._unchanged(waiter_ids - {up_to}) if up_to else {}
            self._read_files(
                [e for e in listed if e.kind in _ALWAYS_READ or (queue and e.id not in unread)],
                snapshot,
            )
            snapshot.unread.extend(unread.values())
            if files.TIES in names:
                snapshot.ties.update(ties.by_card(self.folder))
            if files.ESTIMATES in names:
                snapshot = snapshot._replace(estimates=estimates.read(self.folder))
            if (queue and waiter_ids) or snapshot.ended:
                snapshot = snapshot._replace(standings=self._standings(snapshot))
            snapshot.statuses.sort(key=lambda status: status.lease.since)
            self._read_those_ahead(up_to, listed, snapshot)
        return snapshot

    def is_long_queue_elsewhere(self, cards: Sequence[str]) -> bool:
        """Whether the queue is long, and yet no waiter of another process wants one of these cards.

        This only searches the records for the cards' names, which takes far less than `read`.
        """
        quoted = [json.dumps(card).encode() for card in cards]
        elsewhere = self._elsewhere.setdefault(tuple(cards), {})
        with self.folder.explained():
            others = files.ids(self.folder.names(), Kind.WAITER) - self.own_waiters
            if len(others) <= _SHORT_QUEUE:
                return False
            for name in (files.name(each, Kind.WAITER) for each in others):
                if name in elsewhere and self._has_version(name, elsewhere[name]):
                    continue
                with suppress(OSError, ValueError):
                    data, status = self.folder.read(name)
                    if any(card in data for card in quoted):
                        return False
                    elsewhere[name] = _version(status)
        return True

    def protect(self, names: list[str] | None = None) -> list[str]:
        """Keep systemd-tmpfiles from an older gpuwrap's files. Returns those left exposed."""
        self._has_protected = True
        long_lived = files.long_lived(names or self.folder.names())
        return [name for name in long_lived if not self.folder.protect(name)]

    def mark_ended(self, lease: Lease | str, ending: Ending | None = None) -> None:
        """Have the next sweep remove a lease (or its id) that was found ended without the lock."""
        self.known_ended[lease if isinstance(lease, str) else lease.id] = ending

    def find(self, lease_id: str, kind: Kind = Kind.LEASE) -> Lease | None:
        """The record of a lease, whether or not its work has ended, if it can be read."""
        with suppress(OSError, ValueError):
            data, status = self.folder.read(files.name(lease_id, kind), listed=False)
            return self._under_todays_name(records.decode_lease(data, lease_id, status.st_uid))
        return None

    def find_waiter(self, waiter_id: str, kind: Kind = Kind.WAITER) -> Waiter | None:
        """The record of a waiter, dead or not, if it can be read."""
        with suppress(OSError, ValueError):
            data, status = self.folder.read(files.name(waiter_id, kind), listed=False)
            return self._under_todays_name(records.decode_waiter(data, waiter_id, status.st_uid))
        return None

    def has(self, job_id: str, *kinds: Kind) -> bool:
        """Whether this id has a file of one of these kinds. They are looked for in order."""
        return any(self.folder.status(files.name(job_id, kind)) for kind in kinds)

    def is_released(self, lease: Lease) -> bool:
        """Whether gpuwrap itself has removed a lease whose keeper still lives."""
        return self.has(lease.id, Kind.ENDED)

    def is_kept(self, lease_id: str) -> bool:
        """Whether a lease's keeper lives, or the process that is about to start one."""
        if self.folder.lease_locks.has(lease_id):
            return True
        return fifo.has_reader(self.folder, files.name(lease_id, Kind.KEEPER_FIFO))

    def waits_or_is_kept(self, job_id: str) -> bool:
        """Whether a job's waiter or keeper lives, even if the job's files have been deleted."""
        # A waiter takes its lease's lock before it drops its own, so this order misses neither.
        with closing(LeaseLocks(self.folder.path, of_waiters=True)) as waiters:
            return waiters.has(job_id) or self.is_kept(job_id)

    def lacks_a_record(self, snapshot: Snapshot) -> bool:
        """Whether a lease lock has no record. If read without the lock, it may merely be new."""
        return self.folder.lease_locks.has_others_than(snapshot.recorded)

    def _under_todays_name(self, record: _Record) -> _Record:
        """Put this host's name in a record that it wrote under another name, before a reboot.

        Cloned machines can have one machine id, so that id counts only in a folder of our own.
        """
        boot, ours = record.caller.boot, this_boot()
        if boot.is_current or boot.is_over or not boot.machine or boot.machine != ours.machine:
            return record
        if not self.folder.is_local:
            return record
        return record._replace(caller=record.caller._replace(boot=boot._replace(host=ours.host)))

    # The steps of `read`.

    def _unchanged(self, waiter_ids: set[str]) -> dict[str, Waiter]:
        """Those of these waiters whose records are as this process has last read them."""
        found = {}
        for waiter_id in waiter_ids & self._seen.keys():
            waiter, version, _ = self._seen[waiter_id]
            if self._has_version(waiter.file, version):
                found[waiter_id] = waiter
        return found

    def _has_version(self, name: str, version: tuple[int, int]) -> bool:
        status = self.folder.status(name)
        return status is not None and _version(status) == version

    def _standings(self, snapshot: Snapshot) -> Standings:
        """The stored standings, with the ends that no sweep has yet added to them."""
        stored = standings.read(self.folder)
        ended = [each.lease for each in snapshot.ended if each.lease.cards]
        if not ended:
            return stored
        return standings.after_ends(stored, ended, snapshot.leases, time.time_ns())

    def _read_those_ahead(self, up_to: str, listed: list[File], snapshot: Snapshot) -> None:
        """Sort the queue, and read the unread waiters that prove to be ahead of `up_to`."""
        while ahead := snapshot.sort_queue(up_to):
            snapshot.unread[:] = [each for each in snapshot.unread if each.id not in ahead]
            # If one of them is found dead, the order may change again.
            self._read_files(
                [e for e in listed if e.id in ahead and e.kind not in _ALWAYS_READ], snapshot
            )

    def _read_files(self, listed: list[File], snapshot: Snapshot) -> None:
        waiters = {file.id for file in listed if file.kind in (Kind.WAITER, Kind.CANCELLED)}
        leases = {file.id for file in listed if file.kind is Kind.LEASE}
        lone_fifos = []  # These can exist before or after the record that they belong to.
        for file in listed:
            match file.kind:
                case Kind.LEASE:
                    self._read_lease(file, snapshot)
                case Kind.DRAIN:
                    self._read_drain(file, snapshot)
                case Kind.WAITER:
                    self._read_waiter(file, snapshot)
                case Kind.CANCELLED:
                    self._read_cancelled(file, snapshot)
                case Kind.ENDED:
                    snapshot.recorded.add(file.id)
                    if not self.is_kept(file.id):
                        snapshot.stale_files.append(file.name)
                case Kind.DRAFT:
                    snapshot.stale_files.append(file.name)
                case Kind.WAITER_FIFO if file.id not in waiters:
                    snapshot.stale_files.append(file.name)
                case Kind.KEEPER_FIFO if file.id not in leases:
                    lone_fifos.append(file)
                case Kind.PARENT_FIFO | Kind.NAME_FIFO:
                    lone_fifos.append(file)
        live = {each.id for each in snapshot.leases} | {each.id for each in snapshot.queue}
        for file in lone_fifos:
            if file.id not in live and not fifo.has_reader(self.folder, file.name):
                snapshot.stale_files.append(file.name)

    def _read_lease(self, file: File, snapshot: Snapshot) -> None:
        its_fifo = files.name(file.id, Kind.KEEPER_FIFO)
        has_keeper = fifo.has_reader(self.folder, its_fifo)
        snapshot.recorded.add(file.id)
        try:
            data, status = self.folder.read(file.name)
            if _lost_in_a_crash(data, status):
                snapshot.stale_files.extend([file.name, its_fifo])
                return
            lease = self._under_todays_name(records.decode_lease(data, file.id, status.st_uid))
        except FileNotFoundError:
            snapshot.recorded.discard(file.id)
            return
        except (OSError, ValueError) as error:
            if file.id in self.known_ended:
                snapshot.stale_files.extend([file.name, its_fifo])
            else:
                snapshot.damage.append(_damage(self.folder.path, file, error, has_keeper))
            return
        if file.id in self.known_ended:
            verdict = ENDED
        else:
            verdict = lease.work.from_kernel(has_keeper=has_keeper)
            if verdict.state is State.ENDED and lease.caller.kind and has_keeper:
                verdict = _BEING_RECORDED
        if verdict.state is State.ENDED:
            snapshot.stale_files.extend([file.name, its_fifo])
            snapshot.ended.append(LeaseStatus(lease, verdict, has_keeper))
        elif lease.is_reservation and lease.since > time.time_ns():
            snapshot.planned.append(lease)
        else:
            snapshot.statuses.append(LeaseStatus(lease, verdict, has_keeper))

    def _read_drain(self, file: File, snapshot: Snapshot) -> None:
        try:
            data, status = self.folder.read(file.name)
            drain = records.decode_drain(data, status.st_uid)
        except FileNotFoundError:
            return
        except (OSError, ValueError):
            fault = f"{os.path.join(self.folder.path, file.name)} is damaged or of a newer gpuwrap"
            remedy = "It takes some GPU out of service. Delete it, and drain that GPU again."
            snapshot.damage.append(Refusal(fault, remedy))
            return
        now = time.time_ns()
        if drain.until is not None and drain.until <= now:
            snapshot.stale_files.append(file.name)
            return
        snapshot.all_drains.append(drain)
        if not drain.is_planned or drain.since <= now:
            snapshot.drains[drain.card] = drain

    def _read_waiter(self, file: File, snapshot: Snapshot) -> None:
        its_fifo = files.name(file.id, Kind.WAITER_FIFO)
        waiter = self._load_waiter(file)
        if waiter and not waiter.caller.boot.is_current and not waiter.caller.boot.is_over:
            del self._seen[file.id]
            return  # It waits on another machine, which shares the folder.
        unread = fifo.unread_for(self.folder, its_fifo)
        if unread is None:
            snapshot.stale_files.extend([file.name, its_fifo])
            self._seen.pop(file.id, None)
        elif waiter:
            snapshot.queue.append(waiter)
            if is_stopped(waiter, unread):
                snapshot.stopped.add(file.id)

    def _load_waiter(self, file: File) -> Waiter | None:
        """A waiter's record, which is decoded again only if it has changed."""
        if self._unchanged({file.id}):
            # It still counts towards the ledger's size, which decides whether the queue is full.
            self.folder.bytes_read += self._seen[file.id].size
            return self._seen[file.id].waiter
        self._seen.pop(file.id, None)
        try:
            data, status = self.folder.read(file.name)
            waiter = self._under_todays_name(records.decode_waiter(data, file.id, status.st_uid))
        except (OSError, ValueError):
            return None  # It holds no card, and if it lives it will write its record again.
        self._seen[file.id] = _Seen(waiter=waiter, version=_version(status), size=status.st_size)
        return waiter

    def _read_cancelled(self, file: File, snapshot: Snapshot) -> None:
        """Keep the record while its waiter lives, which would otherwise join the queue again."""
        its_fifo = files.name(file.id, Kind.WAITER_FIFO)
        if fifo.has_reader(self.folder, its_fifo):
            return
        waiter = self.find_waiter(file.id, Kind.CANCELLED)
        if not (waiter and waiter.caller.process.life().alive):
            snapshot.stale_files.extend([file.name, its_fifo])


def is_cancelled(folder: Folder, caller: Caller) -> bool:
    """Whether `Transaction.cancel` has renamed a waiter's record."""
    found = folder.status(files.name(caller.id, Kind.CANCELLED))
    # With a second link it could be some file of theirs that another user has put here.
    return bool(found and found.st_uid == caller.uid and found.st_nlink == 1)


def is_stopped(waiter: Waiter, unread_for: float) -> bool:
    """Whether /proc shows a waiter as stopped, or it has left its FIFO unread for too long."""
    life = waiter.caller.process.life()
    limits = {Life.UNSEEN: intervals.UNREAD_BY_UNSEEN, Life.RUNNING: intervals.UNREAD_BY_RUNNING}
    return life is Life.STOPPED or unread_for > limits.get(life, math.inf)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_mtime_ns


def _lost_in_a_crash(data: bytes, status: os.stat_result) -> bool:
    """A power cut can leave a new file blank. A lease that can outlast one is flushed to disk."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return not data.strip(b"\0") and status.st_mtime < booted


def _damage(state: str, file: File, error: OSError | ValueError, has_keeper: bool) -> Refusal:
    path = os.path.join(state, file.name)
    if isinstance(error, records.NewerFormat):
        return Refusal(f"cannot read the lease {path}: {error}", "Upgrade this gpuwrap.")
    fault = f"the lease {path} is damaged: {getattr(error, 'strerror', error)}"
    if has_keeper:
        return RestorableDamage(fault, _RESTORE)
    remedy = "It may hold any GPU. If its job is over, its owner or root can run: gpuwrap release"
    return Refusal(fault, f"{remedy} {file.id}")
