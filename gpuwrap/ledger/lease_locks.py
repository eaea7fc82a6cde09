"""Lease locks: the kernel's own list of the leases that have a keeper, which no `rm` can erase.

Each is a read lock on one byte of the state folder's *parent*, at an offset made from the folder's
name and the lease's id. It says nothing else, and lasts while a process has its own descriptor.
If a lease has a lock and no record, the record was deleted, and its keeper will restore it.
Waiters hold such locks too, at other offsets, so that a deleted record is not taken for their end.
"""

import fcntl
import os
import struct
from collections.abc import Iterable
from contextlib import suppress

from gpuwrap.errors import is_shortage

_FLOCK = struct.Struct("hhqqi4x")
_ID_DIGITS = 10
_SPAN = 1 << 4 * _ID_DIGITS
_SECTIONS = 8_388_593  # The largest prime for which every offset fits.


class LeaseLocks:
    """Where the parent folder cannot be read or locked, there are none."""

    def __init__(self, state: str, *, of_waiters: bool = False) -> None:
        parent, name = os.path.split(os.path.realpath(state))
        if of_waiters:
            name += "/waiters"
        self._first = int.from_bytes(os.fsencode(name)) % _SECTIONS * _SPAN
        self._held: dict[str, int] = {}
        """By lease, the descriptor that carries its lock. It is -1 where there are no locks."""
        try:
            self._parent = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            if is_shortage(error):
                raise
            self._parent = -1

    def close(self) -> None:
        for descriptor in self._parent, *self._held.values():
            _close(descriptor)
        self._held.clear()

    def take(self, lease_id: str) -> None:
        """Lock through a descriptor of its own, so that each keeper inherits only its own lock."""
        self.drop(lease_id)
        self._held[lease_id] = -1
        if self._parent >= 0:
            own = self._held[lease_id] = os.open(".", os.O_RDONLY, dir_fd=self._parent)
            _call(own, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._offset(lease_id), 1)

    def drop(self, lease_id: str) -> None:
        """Unlock, if this process has the lock. That also unlocks it for any fork."""
        if lease_id in self._held:
            own = self._held[lease_id]
            _call(own, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self._offset(lease_id), 1)
            self.hand_over(lease_id)

    def hand_over(self, lease_id: str) -> None:
        """Leave a lock to the keeper that has inherited it."""
        _close(self._held.pop(lease_id, -1))

    def descriptors(self, lease_id: str) -> list[int]:
        """Those that the keeper of this lease must keep open."""
        return [self._parent, self._held.get(lease_id, -1)]

    def forget_all_but(self, lease_id: str) -> None:
        """For a new keeper, in which the descriptors of other leases have been closed."""
        self._held = {each: self._held[each] for each in self._held if each == lease_id}

    def is_ours(self, lease_id: str) -> bool:
        return lease_id in self._held

    def has(self, lease_id: str) -> bool:
        return self._any(self._offset(lease_id), self._offset(lease_id) + 1)

    def has_others_than(self, lease_ids: Iterable[str]) -> bool:
        known = sorted(map(self._offset, lease_ids))
        starts = [self._first, *(offset + 1 for offset in known)]
        return any(map(self._any, starts, [*known, self._first + _SPAN]))

    def _offset(self, lease_id: str) -> int:
        return self._first + int(lease_id[:_ID_DIGITS], 16)

    def _any(self, start: int, end: int) -> bool:
        if start >= end:
            return False
        found = _call(self._parent, fcntl.F_GETLK, fcntl.F_WRLCK, start, end - start)
        return found == (fcntl.F_RDLCK, 1)  # A longer lock is some other program's.


def _call(
    descriptor: int, command: int, kind: int, start: int, length: int
) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, 0, start, length, 0))
        kind, _, _, length, _ = _FLOCK.unpack(answer)
        return kind, length
    return None


def _close(descriptor: int) -> None:
    if descriptor >= 0:
        os.close(descriptor)
