"""Find a few lines in a large history. The bytes are searched, and only what is found is parsed."""

import json
import re
from collections.abc import Iterator

from gpuwrap.ledger import history
from gpuwrap.ledger.files import HISTORY
from gpuwrap.ledger.folder import Folder


def newest_first(folder: Folder, not_before: float = 0) -> Iterator[bytes | None]:
    """The content of each file, as `history.read_file` gives it, or None if it cannot be read."""

    def content(name: str) -> bytes | None:
        try:
            return history.read_file(folder, name, not_before)
        except OSError:
            return None

    yield content(HISTORY)
    # The older ones are listed only now, in case the current one has just been set aside.
    yield from map(content, reversed(history.names(folder)[:-1]))


def containing(folder: Folder, text: bytes, not_before: float = 0) -> Iterator[object]:
    """The value of each line that has this text, the newest first."""
    for data in filter(None, newest_first(folder, not_before)):
        before = len(data)
        while before > 0 and (at := data.rfind(text, 0, before)) >= 0:
            line = _line_around(data, at)
            yield parse(data[line])
            before = line.start - 1


def matching(data: bytes, pattern: re.Pattern[bytes]) -> Iterator[object]:
    """The value of each of a file's lines in which a pattern occurs, the newest first."""
    lines = [_line_around(data, match.start()) for match in pattern.finditer(data)]
    return (parse(data[line]) for line in reversed(lines))


def parse(data: bytes) -> object:
    """The JSON value, or None if it is damaged."""
    try:
        return json.loads(data.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None


def _line_around(data: bytes, at: int) -> slice:
    end = data.find(b"\n", at)
    return slice(data.rfind(b"\n", 0, at) + 1, end if end >= 0 else len(data))
