"""Complete the id of a job or a lease, of which people type only the start."""

from collections.abc import Iterable

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal

SHORTEST = 4


def prefix(text: str) -> str:
    return text.strip().lower()


def is_possible(start: str) -> bool:
    """Whether this is enough of an id to name a job."""
    return SHORTEST <= len(start) <= 16 and not start.strip("0123456789abcdef")


def complete(text: str, known: Iterable[str], what: str) -> str:
    """The one id among `known` that starts with `text`. `what` says what those are the ids of."""
    start = prefix(text)
    found = {each for each in known if each.startswith(start)}
    if len(start) < SHORTEST:
        remedy = f"Give at least {SHORTEST} characters of an id from `gpuwrap status` or `history`."
    elif not found:
        remedy = "No id starts like that. `gpuwrap status` and `history` show the ids."
    elif len(found) > 1:
        remedy = f"{len(found)} ids start like that. Give more of it."
    else:
        return found.pop()
    raise Refusal(f"{quoted(text)} is not the id of one {what}", remedy)
