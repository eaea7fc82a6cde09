"""The jobs that have ended: a line of JSON each, in a few bounded files that anyone appends to.

Every launch loads this module, so whatever only a reader needs is in `reports/`.
"""

import json
import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from gpuwrap.ledger.folder import SPARED, Folder
from gpuwrap.ledger.records import Caller, Lease, Waiter
from gpuwrap.settings.request import WHOLE
from gpuwrap.system.ending import FINISHED, KILLED, OUTCOMES, UNKNOWN, Ending

FORMAT = 1
CURRENT = "history.jsonl"
FILE_BYTES = 8 << 20
OLD_FILES = 7

_OLD = re.compile(r"history\.([0-9]{1,18})\.jsonl")
_LONGEST_TEXT = 512

Row = dict[str, object]


def record(folder: Folder, rows: Iterable[Row]) -> None:
    """The caller holds the lock. A failure loses these lines, and must never cost anyone a job."""
    with suppress(OSError):
        if text := "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows):
            _append(folder, text.encode())


def of_lease(lease: Lease, ending: Ending | None, *, has_keeper: bool, at: int = 0) -> Row:
    """The line for a lease that was found ended `at` that time, or just now.

    Without an `ending`, that of the caller's own process counts, if it is also the work's.
    """
    container, own = lease.container, lease.ending
    ended, exact = _end(lease, at or time.time_ns(), has_keeper=has_keeper)
    if lease.until is not None:
        ending = Ending(FINISHED)
    elif (
        own and not ending and (not container or (container.is_attached and own.outcome != KILLED))
    ):
        ending = own
    occasional: Row = {
        "container": container and container.name[:_LONGEST_TEXT],
        "within": lease.within,
        "reservation": lease.until is not None,
        "estimated": not exact,
        "waited_for": lease.wanted,
    }
    cards = {uuid: share / WHOLE for uuid, share in lease.cards.items()}
    times = lease.since, max(ended, lease.since), lease.waited
    return _row(lease.caller, cards, times, ending or Ending(), occasional)


def of_waiter(waiter: Waiter, ending: Ending, why: str = "", *, last_seen: int = 0) -> Row:
    """The line for a launch that never got its cards. One that was killed was `last_seen`."""
    left = max(last_seen or time.time_ns(), waiter.since)
    waited_for = ": ".join(filter(None, [waiter.need.describe(), why[:_LONGEST_TEXT]]))
    occasional = {"estimated": bool(last_seen), "waited_for": waited_for}
    return _row(waiter.caller, {}, (left, left, left - waiter.since), ending, occasional)


def ending_fields(ending: Ending) -> Row:
    return {"outcome": ending.outcome, "exit_status": ending.status}


def ending_of(row: Row) -> Ending:
    status = row.get("exit_status")
    outcome = next((each for each in OUTCOMES if each == row.get("outcome")), UNKNOWN)
    return Ending(outcome, status if isinstance(status, int) else None)


def latest(folder: Folder, key: str) -> Row | None:
    """The last line with this id, if it is recent enough to be in the current file."""
    with suppress(OSError, ValueError), open(folder.open(CURRENT, os.O_RDONLY), "rb") as file:
        text = file.read(2 * FILE_BYTES) or b""
        start = text.rindex(b'{"format":%d,"id":"%s"' % (FORMAT, key.encode()))
        return dict(json.loads(text[start:].partition(b"\n")[0]))
    return None


def _row(
    caller: Caller, cards: dict[str, float], times: tuple[int, int, int], ending: Ending, more: Row
) -> Row:
    """Empty optional fields are left out."""
    texts = {"name": caller.name, "task": caller.task, "folder": caller.folder}
    occasional = {key: text[:_LONGEST_TEXT] for key, text in texts.items()} | more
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


def files(folder: Folder) -> list[str]:
    """The history's files, oldest first. The current one is named even if it does not exist yet."""
    return [*(name for _, name in _old(folder)[-OLD_FILES:]), CURRENT]


def _end(lease: Lease, now: int, *, has_keeper: bool) -> tuple[int, bool]:
    """The latest time at which the lease can have ended, and whether that time is exact."""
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
    folder.rename(CURRENT, name)
    folder.remove(*(name for _, name in old[: 1 - OLD_FILES]))


def _old(folder: Folder) -> list[tuple[int, str]]:
    matches = filter(None, map(_OLD.fullmatch, folder.names()))
    return sorted((int(match[1]), match.string) for match in matches)
