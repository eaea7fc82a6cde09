"""Find the history's lines of the jobs that a command has selected."""

import json
import os
import re
from collections.abc import Collection, Iterator
from typing import TypeGuard

from gpuwrap.ledger import history, history_lines
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.history import LINE_START, Row

_FOLLOWS = re.compile(rb',"follows":"')


def by_id(folder: Folder, starts: Collection[str]) -> dict[str, Row]:
    """By id, the last line of each job whose id begins with one of `starts`.

    With them come the lines of the leases to which a `restart` has since moved any container.
    If the ids are whole, no file is read that is older than the oldest of their lines.
    """
    found: dict[str, Row] = {}
    contents = filter(None, history_lines.newest_first(folder))
    while wanted := set(starts) - found.keys():
        data = next(contents, None)
        if data is None:
            break
        choices = b"|".join(re.escape(os.fsencode(each)) for each in wanted)
        own_lines = re.compile(re.escape(LINE_START) + b"(?:%s)" % choices)
        for pattern in own_lines, _FOLLOWS:
            for row in filter(_is_readable, history_lines.matching(data, pattern)):
                found.setdefault(str(row["id"]), row)
    return found


def containing(folder: Folder, text: str, uid: int | None) -> Iterator[Row]:
    """The lines that may have `text` in a value and may be this user's, newest first."""
    if text or uid is None:
        wanted = json.dumps(text)[1:-1].encode() or LINE_START
    else:
        wanted = b',"uid":%d,' % uid
    return filter(_is_readable, history_lines.containing(folder, wanted))


def _is_readable(row: object) -> TypeGuard[Row]:
    if not isinstance(row, dict) or row.get("format") != history.FORMAT:
        return False
    has_id = isinstance(row.get("id"), str) and re.fullmatch("[0-9a-f]{16}", row["id"])
    return bool(has_id) and isinstance(row.get("uid"), int)
