"""Find a few lines in a large history. The bytes are searched, and only what is found is parsed."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from gpuwrap.ledger import history
from gpuwrap.ledger.files import HISTORY
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.history import Row

_LINE_START = b'{"format":%d,"id":"' % history.FORMAT
_FOLLOWS = re.compile(rb',"follows":"')


def by_id(folder: Folder, starts: Collection[str]) -> dict[str, Row]:
    """By id, the last line of each job whose id begins with one of `starts`.

    With them come the lines of the leases to which a `restart` has since moved any container.
    If the ids are whole, no file is read that is older than the oldest of their lines.
    """
    found: dict[str, Row] = {}
    contents = _newest_first(folder)
    while wanted := set(starts) - found.keys():
        data = next(contents, None)
        if data is None:
            break
        choices = b"|".join(re.escape(os.fsencode(each)) for each in wanted)
        own_lines = re.compile(re.escape(_LINE_START) + b"(?:%s)" % choices)
        for pattern in own_lines, _FOLLOWS:
            for row in _rows_with(pattern, data):
                found.setdefault(str(row["id"]), row)
    return found


def containing(folder: Folder, text: str, uid: int | None) -> Iterator[Row]:
    """The lines that may have `text` in a value and may be this user's, newest first."""
    if text or uid is None:
        wanted = json.dumps(text)[1:-1].encode() or _LINE_START
    else:
        wanted = b',"uid":%d,' % uid
    for data in _newest_first(folder):
        yield from _rows_with(re.compile(re.escape(wanted)), data)


def _newest_first(folder: Folder) -> Iterator[bytes]:
    """The content of each file. The older ones are listed late, in case one is being set aside."""
    with suppress(OSError):
        yield history.read_file(folder, HISTORY)
    for name in reversed(history.names(folder)[:-1]):
        with suppress(OSError):
            yield history.read_file(folder, name)


def _rows_with(pattern: re.Pattern[bytes], data: bytes) -> Iterator[Row]:
    """The readable lines in which a pattern occurs, last first."""
    lines, end = [], 0
    while match := pattern.search(data, end):
        start = data.rfind(b"\n", 0, match.start()) + 1
        end = data.find(b"\n", match.start()) + 1 or len(data)
        lines.append(slice(start, end))
    for line in reversed(lines):
        with suppress(ValueError, RecursionError):
            row = json.loads(data[line])
            if _is_readable(row):
                yield row


def _is_readable(row: object) -> bool:
    if not isinstance(row, dict) or row.get("format") != history.FORMAT:
        return False
    has_id = isinstance(row.get("id"), str) and re.fullmatch("[0-9a-f]{16}", row["id"])
    return bool(has_id) and isinstance(row.get("uid"), int)
