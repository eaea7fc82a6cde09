"""Read the id of a job, a lease or a user, as people type it."""

import pwd
import re
from collections.abc import Iterable
from contextlib import suppress

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal

_SHORTEST = 4


def complete(text: str, known: Iterable[str], what: str) -> str:
    """The one id among `known` that starts with `text`. `what` says what those are the ids of."""
    prefix = text.strip().lower()
    found = {key for key in known if key.startswith(prefix)}
    if len(found) != 1 or len(prefix) < _SHORTEST:
        raise Refusal(
            f"{quoted(text)} is not the id of one {what}",
            f"Give at least {_SHORTEST} characters of an id from `gpuwrap status` or `history`.",
        )
    return found.pop()


def uid(text: str) -> int:
    name = text.strip()
    for spelling in name, name.lower():
        with suppress(KeyError):
            return pwd.getpwnam(spelling).pw_uid
    if found := re.fullmatch("(?:uid *)?([0-9]{1,10})", name.lower()):
        return int(found[1])
    raise Refusal(
        f"--user: this machine has no user {quoted(text)}",
        "Give a login name, or the number of an account that is gone.",
    )
