"""`docker stop`, `kill` and `rm`, which also cancel a launch that waits under the given name."""

from contextlib import suppress

from gpuwrap import console
from gpuwrap.errors import Refusal
from gpuwrap.ledger import folder, recall
from gpuwrap.runtimes import Command

_VALUED = "-s", "--signal", "-t", "--time", "--timeout", "--cidfile", "--filter"


def run(command: Command, environment: dict[str, str]) -> None:
    words = command.rest
    places = [
        at
        for at, word in enumerate(words)
        if not word.startswith("-") and not (at and words[at - 1] in _VALUED)
    ]
    cancelled: set[str] = set()
    with suppress(Refusal):  # No trouble with the ledger may keep a container from being stopped.
        cancelled = recall.cancel(folder.locate(environment), [words[at] for at in places])

    # The runtime prints each name that it has dealt with, and would call these unknown.
    done = [at for at in places if words[at] in cancelled]
    for at in done:
        console.report(words[at])
    if not done or done != places:
        command.become([*command.head, *(w for at, w in enumerate(words) if at not in done)], {})
