"""The jobs that have ended: a line of JSON each, in a few bounded files that anyone appends to.

Every launch loads this module, so whatever only a reader needs is in `history_lines`
and `reports/`.
"""

import errno
import json
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuwrap.ledger import files
from gpuwrap.ledger.files import HISTORY
from gpuwrap.ledger.folder import SPARED, Folder
from gpuwrap.ledger.records import Caller, Lease, Waiter
from gpuwrap.placement.need import MOST_CARDS
from gpuwrap.settings.request import WHOLE
from gpuwrap.system.ending import FINISHED, KILLED, OUTCOMES, UNKNOWN, Ending

if TYPE_CHECKING:
    from gpuwrap.ledger.measurements import Measured

FORMAT = 1
FILE_BYTES = 8 << 20
OLD_FILES = 7

# A file may grow to this size before a writer that has the lock begins the next.
_UNLOCKED_BYTES = FILE_BYTES * 3 // 2
_LONGEST_TEXT = 512

LINE_START = b'{"format":%d,"id":"' % FORMAT

Row = dict[str, object]


def record(folder: Folder, rows: Iterable[Row]) -> None:
    """Add lines, under the lock. A failure loses them, and must never cost anyone a job."""
    with suppress(OSError):
        if data := _encode(rows):
            descriptor = _open_current(folder, FILE_BYTES - len(data) - 1)
            if descriptor is None:
                _retire(folder)
                descriptor = _open_current(folder, FILE_BYTES)
            if descriptor is not None:
                _append(descriptor, data)


def record_unlocked(folder: Folder, row: Row) -> bool:
    """Add a line, unless a file must first be set aside. One appending write needs no lock."""
    with suppress(OSError):
        descriptor = _open_current(folder, _UNLOCKED_BYTES)
        if descriptor is not None:
            _append(descriptor, _encode([row]))
            return True
    return False


def of_lease(
    lease: Lease,
    ending: Ending | None,
    *,
    has_keeper: bool,
    at: int = 0,
    measured: "Measured | None" = None,
) -> Row:
    """The line for a lease that was found ended `at` that time, or just now.

    Without an `ending`, that of the caller's own process counts, if it is also the work's.
    """
    container, own = lease.container, lease.ending
    ended, exact = _end(lease, at or time.time_ns(), has_keeper=has_keeper)
    if lease.is_reservation:
        ending = Ending(FINISHED)
    elif own and not ending:
        is_also_the_works = not container or (container.is_attached and own.outcome != KILLED)
        ending = own if is_also_the_works else None
    if lease.is_killed:  # Even if it has exited with 0 on TERM, its work was cut short.
        ending = Ending(KILLED, ending.status if ending else None)
    occasional: Row = {
        "container": container and container.name[:_LONGEST_TEXT],
        "within": lease.within,
        "reservation": lease.is_reservation,
        "estimated": not exact,
        "waited_for": lease.wanted,
        "follows": lease.follows,
        "project": lease.project[:_LONGEST_TEXT],
        "requested_memory_bytes": lease.memory,
        "packed": lease.is_packed,
        "time_ms": max(lease.due - lease.since, 0) // 10**6 if lease.due else 0,
    }
    cards = {uuid: share / WHOLE for uuid, share in lease.cards.items()}
    times = lease.since, max(ended, lease.since), lease.waited
    row = _row(lease.caller, cards, times, ending or Ending(), occasional)
    return row | (_measured_fields(measured) if measured else {})


def of_waiter(waiter: Waiter, ending: Ending, why: str = "", *, last_seen: int = 0) -> Row:
    """The line for a launch that never got its cards. One that was killed was `last_seen`."""
    left = max(last_seen or time.time_ns(), waiter.since)
    waited_for = ": ".join(filter(None, [waiter.need.describe(), why[:_LONGEST_TEXT]]))
    occasional = {
        "estimated": bool(last_seen),
        "waited_for": waited_for,
        "time_ms": (waiter.need.time or 0) // 10**6,
    }
    return _row(waiter.caller, {}, (left, left, left - waiter.since), ending, occasional)


def ending_fields(ending: Ending) -> Row:
    """A status that no process can have, as a runtime's -1, would make the line unreadable."""
    is_valid = ending.status is not None and 0 <= ending.status < 2**32
    return {"outcome": ending.outcome, "exit_status": ending.status if is_valid else None}


def ending_of(row: Row) -> Ending:
    status = row.get("exit_status")
    outcome = next((each for each in OUTCOMES if each == row.get("outcome")), UNKNOWN)
    return Ending(outcome, status if isinstance(status, int) else None)


def latest(folder: Folder, job_id: str) -> Row | None:
    """The last line with this id, if it is recent enough to be in the current file."""
    with suppress(OSError):
        return _last_row(read_file(folder, HISTORY), job_id)
    return None


def read_file(folder: Folder, name: str, not_before: float = 0) -> bytes:
    """One of the history's files. Empty if it is absent, or was last written before that time."""
    try:
        descriptor = folder.open(name, os.O_RDONLY)
    except FileNotFoundError:
        return b""
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file", name)
        if status.st_mtime < not_before:
            return b""
        return os.read(descriptor, min(status.st_size, 2 * FILE_BYTES))
    finally:
        os.close(descriptor)


def _last_row(data: bytes, job_id: str) -> Row | None:
    start = data.rfind(LINE_START + os.fsencode(job_id) + b'"')
    return _row_at(data, start) if start >= 0 else None


def _row_at(data: bytes, start: int) -> Row | None:
    end = data.find(b"\n", start)
    with suppress(ValueError, RecursionError):
        row = json.loads(data[start:end] if end >= 0 else data[start:])
        return row if isinstance(row, dict) else None
    return None


def _row(
    caller: Caller, cards: dict[str, float], times: tuple[int, int, int], ending: Ending, more: Row
) -> Row:
    """Empty optional fields are left out."""
    texts = {
        "name": caller.name,
        "task": caller.task,
        "folder": caller.folder,
        "pipeline": caller.pipeline,
        "part_of": caller.part_of,
        "host": caller.boot.host,
    }
    occasional: Row = {
        **{key: text[:_LONGEST_TEXT] for key, text in texts.items()},
        "detached": caller.is_detached,
        "sudo_uid": caller.user if caller.user != caller.uid else None,
        **more,
    }
    started, ended, waited = (nanoseconds // 10**6 for nanoseconds in times)
    return {
        "format": FORMAT,
        "id": caller.id,
        "uid": caller.uid,
        "program": caller.program[:_LONGEST_TEXT],
        "cards": cards,
        "started_ms": started,
        "ended_ms": ended,
        "waited_ms": waited,
        **ending_fields(ending),
        **{key: value for key, value in occasional.items() if value},
    }


def _measured_fields(measured: "Measured") -> Row:
    """A figure of zero is written, and one that is unknown is left out."""
    utilization, energy, computed = measured.utilization, measured.energy, measured.last_computed
    figures = {
        "peak_memory_bytes": measured.peak_memory,
        "mean_utilization_percent": None if utilization is None else round(utilization, 1),
        "energy_joules": None if energy is None else round(energy, 1),
        "last_computed_ms": None if computed is None else computed // 10**6,
    }
    notes = {
        "memory_trace": measured.memory_trace,
        "utilization_trace": measured.utilization_trace,
        "above_share": measured.is_above_share,
        "other_cards": [card[:_LONGEST_TEXT] for card in measured.other_cards[:MOST_CARDS]],
        "card_fault": measured.card_fault[:_LONGEST_TEXT],
    }
    known: Row = {key: value for key, value in figures.items() if value is not None}
    return known | {key: value for key, value in notes.items() if value}


def names(folder: Folder) -> list[str]:
    """The history's files, oldest first. The current one is named even if it does not exist yet."""
    return [*(name for _, name in _old(folder)[-OLD_FILES:]), HISTORY]


def _end(lease: Lease, now: int, *, has_keeper: bool) -> tuple[int, bool]:
    """The latest time at which the lease can have ended, and whether that time is exact."""
    if lease.until is not None:
        return min(now, lease.until), True
    if lease.caller.boot.is_over and not lease.work.outlasts_reboot:
        return now - time.clock_gettime_ns(time.CLOCK_BOOTTIME), False
    return now, has_keeper


def _encode(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode()


def _append(descriptor: int, data: bytes) -> None:
    """Write to the current file, and close it."""
    try:
        # A full disk or a power cut may have left half a line, which must not spoil this one.
        size = os.fstat(descriptor).st_size
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        os.write(descriptor, b"\n" + data if torn else data)
    finally:
        os.close(descriptor)


def _open_current(folder: Folder, largest: int) -> int | None:
    """Open the current file, or create it. None if it is too large, or unfit to be added to."""
    if not folder.status(HISTORY):
        with suppress(FileExistsError):  # A waiter that leaves has just made it.
            return _create_current(folder)
    found = folder.status(HISTORY)
    # With a second link it could be some file of ours that another user has put here.
    if not (found and stat.S_ISREG(found.st_mode) and found.st_nlink == 1):
        return None
    if found.st_size > largest:
        return None
    try:
        descriptor = folder.open(HISTORY, os.O_RDWR | os.O_APPEND)
    except PermissionError:
        return None
    if not os.path.samestat(os.fstat(descriptor), found):
        os.close(descriptor)
        raise FileExistsError  # It was swapped for another file since the check.
    return descriptor


def _create_current(folder: Folder) -> int:
    descriptor = folder.open(HISTORY, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL)
    with suppress(OSError):
        os.fchmod(descriptor, 0o666 | SPARED)  # Any user may add the next line.
    return descriptor


def _retire(folder: Folder) -> None:
    """Set the current file aside, whatever it is, and drop the oldest."""
    old = _old(folder)
    folder.rename(HISTORY, files.old_history(old[-1][0] + 1 if old else 1))
    folder.remove(*(name for _, name in old[: 1 - OLD_FILES]))


def _old(folder: Folder) -> list[tuple[int, str]]:
    return files.old_histories(folder.names())
