"""Read the id of a job or lease, as a user types it."""

from collections.abc import Iterable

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
            f"Give at least {_SHORTEST} characters of an id from `gpuwrap status`.",
        )
    return found.pop()
