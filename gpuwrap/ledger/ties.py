"""The cards of containers that hold no lease. New jobs take other cards, if those are as good.

It is only a guide, so a file that is lost or out of date does no harm. It has, by runtime and by
its daemon or store, how many containers each card has.
"""

import json
from collections import Counter
from contextlib import suppress

from gpuwrap.errors import Refusal
from gpuwrap.ledger import files
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import Made

_MOST_PLACES = 64


def read(folder: Folder) -> dict[tuple[str, str], dict[str, int]]:
    with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        entries = json.loads(folder.read(files.TIES, listed=False)[0])
        return {
            (str(runtime), str(place)): {card: int(number) for card, number in cards.items()}
            for runtime, place, cards in entries[-_MOST_PLACES:]
        }
    return {}


def by_card(folder: Folder) -> Counter[str]:
    return sum(map(Counter, read(folder).values()), Counter[str]())


def note(
    folder: Folder, runtime: str, place: str, containers: list[Made], leases: list[Lease]
) -> None:
    """Save what a runtime has just shown. Of two callers at once, one's news may be lost."""
    held = {lease.mark for lease in leases}
    tied = (each for each in containers if not (each.is_running and each.mark in held))
    cards = Counter(card for each in tied for card in each.cards)
    if (known := read(folder)).get((runtime, place)) != cards and (containers or known):
        known.pop((runtime, place), None)
        entries = [[*key, own] for key, own in known.items()]
        entries += [[runtime, place, cards]] * bool(containers)
        with suppress(OSError, Refusal):
            folder.write(files.TIES, json.dumps(entries).encode())
