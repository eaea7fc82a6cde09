"""The daemons and stores in which gpuwrap has had containers, and the cards of the stopped ones.

`status` asks those places for containers that run without a lease. New jobs avoid the cards of
stopped containers, if others are as good. A file that is lost or out of date costs nobody a card.
"""

import json
from collections import Counter
from contextlib import suppress

from gpuwrap.ledger import files
from gpuwrap.ledger.codec import Decoder
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import Made

_MOST_PLACES = 64
_DECODER = Decoder()

Ties = dict[tuple[str, str], dict[str, int]]
"""By runtime and its daemon or store, how many containers without a lease each card has."""


def read(folder: Folder) -> Ties:
    with suppress(OSError, ValueError, RecursionError):
        fields = json.loads(folder.read(files.TIES, listed=False)[0])
        entries = _DECODER.decode(list[tuple[str, str, dict[str, int]]], fields)
        return {(runtime, place): cards for runtime, place, cards in entries[-_MOST_PLACES:]}
    return {}


def encode(ties: Ties) -> bytes:
    entries = [[runtime, place, cards] for (runtime, place), cards in ties.items()]
    return json.dumps(entries[-_MOST_PLACES:]).encode()


def by_card(folder: Folder) -> Counter[str]:
    return sum(map(Counter, read(folder).values()), Counter[str]())


def count(containers: list[Made], leases: list[Lease]) -> dict[str, int]:
    """By card, how many of these containers hold no lease."""
    held = {lease.mark for lease in leases}
    tied = (each for each in containers if not (each.is_running and each.mark in held))
    return Counter(card for each in tied for card in each.cards)
