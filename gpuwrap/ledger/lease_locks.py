"""Lease locks: the kernel's own list of the leases that have a keeper, which no `rm` can erase.

Each is a read lock on one byte of the state folder's *parent*, at an offset made from the folder's
name and the lease's id. It says nothing else, and lasts as long as a process has its descriptor.
If a lease has a lock and no record, the record was deleted, and its keeper will restore it.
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

    def __init__(self, state: str) -> None:
        parent, name = os.path.split(os.path.realpath(state))
        self._first = int.from_bytes(os.fsencode(name)) % _SECTIONS * _SPAN
        try:
            self.descriptor = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            if is_shortage(error):
                raise
            self.descriptor = -1

    def close(self) -> None:
        with suppress(OSError):
            os.close(self.descriptor)

    def take(self, key: str) -> None:
        self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._offset(key), 1)

    def drop(self, key: str) -> None:
        self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self._offset(key), 1)

    def has(self, key: str) -> bool:
        return self._any(self._offset(key), self._offset(key) + 1)

    def has_others_than(self, keys: Iterable[str]) -> bool:
        known = sorted(map(self._offset, keys))
        starts = [self._first, *(offset + 1 for offset in known)]
        return any(map(self._any, starts, [*known, self._first + _SPAN]))

    def _offset(self, key: str) -> int:
        return self._first + int(key[:_ID_DIGITS], 16)

    def _any(self, start: int, end: int) -> bool:
        # Unlike F_OFD_GETLK, F_GETLK also finds the locks of our own descriptor.
        found = start < end and self._call(fcntl.F_GETLK, fcntl.F_WRLCK, start, end - start)
        return found == (fcntl.F_RDLCK, 1)  # A longer lock is some other program's.

    def _call(self, command: int, kind: int, start: int, length: int) -> tuple[int, int] | None:
        with suppress(OSError, ValueError):
            answer = fcntl.fcntl(self.descriptor, command, _FLOCK.pack(kind, 0, start, length, 0))
            kind, _, _, length, _ = _FLOCK.unpack(answer)
            return kind, length
        return None
