"""What the files of --env-file set."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from gpuwrap.settings.sources import OTHER_VARIABLES

_LARGEST = 16 << 20


def read(path: str, names: Iterable[str]) -> list[tuple[str, str | None]] | None:
    """The lines for these variables, in order. A name alone has the value None.

    None if the file cannot be read, is too large, or is a pipe, which can be read only once.
    """
    return _matching(path, "|".join(map(re.escape, names)))


def options(paths: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The files' GPUWRAP_* variables, which count as they would after --env.

    Those that gpuwrap sets itself are left out. A file has them if `env` has written it.
    """
    found = {}
    for path in reversed(dict.fromkeys(reversed(paths))):
        for name, value in _matching(path, r"GPUWRAP_\w+") or ():
            if name not in OTHER_VARIABLES and (value is not None or name in environment):
                found[name] = environment[name] if value is None else bare(value)
    return found


def bare(text: str) -> str:
    """A value without the quotes and the comment that people write in an env file."""
    return text.partition(" #")[0].strip().strip("\"'")


def _matching(path: str, wanted: str) -> list[tuple[str, str | None]] | None:
    """Like `read`, for the names that match a regular expression."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST:
            return None
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
    except (OSError, ValueError):
        return None
    lines = re.finditer(rf"(?m)^[ \t]*(?:export +)?({wanted})[ \t]*(?:=(.*))?$", text)
    return [(line[1], line[2]) for line in lines]


def set_by(path: str, names: Iterable[str]) -> set[str] | None:
    """Which of these variables the file gives a value. None if it is not read."""
    lines = read(path, names)
    return None if lines is None else {name for name, value in lines if value is not None}


def set_by_any(paths: Iterable[str], names: Iterable[str]) -> set[str]:
    return {name for path in set(paths) for name in set_by(path, names) or ()}


def may_set(paths: Sequence[str], names: Iterable[str]) -> set[str]:
    """Which of these variables the files set. A file that is not read may set any."""
    found = [set_by(path, names) for path in set(paths)]
    return {name for each in found for name in (names if each is None else each)}


def apply(
    weaker: dict[str, str],
    paths: Sequence[str],
    names: Iterable[str],
    environment: Mapping[str, str],
) -> dict[str, str]:
    """Those of `names` that are known once the files have overridden the `weaker` values.

    A name alone takes the value in the caller's `environment`.
    """
    found = dict(weaker)
    for path in reversed(dict.fromkeys(reversed(paths))):
        if (lines := read(path, names)) is None:
            found.clear()  # It may set any of them.
        for name, value in lines or ():
            if value is not None or name in environment:
                found[name] = environment[name] if value is None else value
    return found
