"""The finished leases: a line of JSON each, in a few files of bounded size that anyone appends to.

Every launch loads this module, so whatever only a reader needs is in `reports/`.
"""

import json
import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from gpuwrap.request import WHOLE
from gpuwrap.state.folder import SPARED, Folder
from gpuwrap.state.records import Lease

FORMAT = 1
CURRENT = "history.jsonl"
FILE_BYTES = 8 << 20
OLD_FILES = 7

_OLD = re.compile(r"history\.([0-9]{1,18})\.jsonl")
_LONGEST_TEXT = 512


def record(folder: Folder, ended: Iterable[tuple[Lease, bool]]) -> None:
    """Add leases, each with whether its keeper still lived. The caller holds the lock.

    A project's lease that has given all its cards to its containers is left out.
    A failure loses these lines and nothing else: history must never cost anyone a job.
    """
    rows = (fields(lease, has_keeper=has_keeper) for lease, has_keeper in ended if lease.cards)
    with suppress(OSError):
        if text := "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows):
            _append(folder, text.encode())


def fields(lease: Lease, *, has_keeper: bool) -> dict[str, object]:
    """The line for a lease that has just been found ended. Empty optional fields are left out."""
    caller = lease.caller
    ended, exact = _end(lease, has_keeper=has_keeper)
    occasional = {
        "task": caller.task[:_LONGEST_TEXT],
        "folder": caller.folder[:_LONGEST_TEXT],
        "container": lease.container and lease.container.name[:_LONGEST_TEXT],
        "within": lease.within,
        "reservation": lease.until is not None,
        "estimated": not exact,
    }
    return {
        "format": FORMAT,
        "id": caller.id,
        "uid": caller.uid,
        "program": caller.program[:_LONGEST_TEXT],
        "cards": {uuid: share / WHOLE for uuid, share in lease.cards.items()},
        "started_ms": lease.since // 10**6,
        "ended_ms": max(ended, lease.since) // 10**6,
        "waited_ms": lease.waited // 10**6,
        **{key: value for key, value in occasional.items() if value},
    }


def files(folder: Folder) -> list[str]:
    """The history's files, oldest first. The current one is named even if it does not exist yet."""
    return [*(name for _, name in _old(folder)[-OLD_FILES:]), CURRENT]


def _end(lease: Lease, *, has_keeper: bool) -> tuple[int, bool]:
    """The latest time at which the lease can have ended, and whether that time is exact."""
    now = time.time_ns()
    if lease.until is not None:
        return min(now, lease.until), True
    if lease.caller.boot.is_over and not (lease.container and lease.container.restarts):
        return now - time.clock_gettime_ns(time.CLOCK_BOOTTIME), False
    return now, has_keeper


def _append(folder: Folder, data: bytes) -> None:
    descriptor = _open_current(folder, room=len(data) + 1)
    try:
        # A full disk or a power cut may have left half a line, which must not spoil this one.
        size = os.fstat(descriptor).st_size
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        os.write(descriptor, b"\n" + data if torn else data)
    finally:
        os.close(descriptor)


def _open_current(folder: Folder, room: int) -> int:
    flags = os.O_RDWR | os.O_APPEND
    if found := folder.status(CURRENT):
        # With a second link it could be some file of ours that another user has put here.
        plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
        if plain and found.st_size + room <= FILE_BYTES:
            with suppress(PermissionError):
                if os.path.samestat(os.fstat(descriptor := folder.open(CURRENT, flags)), found):
                    return descriptor
                os.close(descriptor)
                raise FileExistsError  # It was swapped for another file since the check.
        _retire(folder)
    descriptor = folder.open(CURRENT, flags | os.O_CREAT | os.O_EXCL)
    with suppress(OSError):
        os.fchmod(descriptor, 0o666 | SPARED)  # Any user may add the next line.
    return descriptor


def _retire(folder: Folder) -> None:
    """Set the current file aside, whatever it is, and drop the oldest."""
    old = _old(folder)
    name = f"history.{old[-1][0] + 1 if old else 1}.jsonl"
    os.rename(CURRENT, name, src_dir_fd=folder.descriptor, dst_dir_fd=folder.descriptor)
    folder.remove(*(name for _, name in old[: 1 - OLD_FILES]))


def _old(folder: Folder) -> list[tuple[int, str]]:
    matches = filter(None, map(_OLD.fullmatch, folder.names()))
    return sorted((int(match[1]), match.string) for match in matches)
