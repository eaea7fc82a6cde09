"""Who is served now, and in what order the rest will be."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpuwrap.placement.choice import choose
from gpuwrap.placement.need import Held, Need
from gpuwrap.request import WHOLE, Share


def plan(
    leases: Iterable[Held], queue: Iterable[tuple[str, Need]], loads: Mapping[str, float]
) -> dict[str, dict[str, Share]]:
    """The grants that can be made now, given the waiters in order and strangers' memory by card.

    A waiter that cannot be served yet keeps every card that could serve it from those behind it.
    Otherwise small requests would starve a large one, and shares a whole card.
    """
    live = {lease.id: lease for lease in leases}

    def scope(within: tuple[str, ...]) -> str:
        """The lease that is being divided. When it ends, its children count against the next."""
        return next((key for key in reversed(within) if key in live), "")

    used: Counter[tuple[str, str]] = Counter()
    for lease in live.values():
        used.update({(scope(lease.within), card): share for card, share in lease.cards.items()})

    grants = {}
    kept_back: set[tuple[str, str]] = set()
    for waiter, need in queue:
        inside = scope(need.within)
        rooms, capacities = {}, {}
        for at, card in enumerate(need.candidates):
            if (inside, card.uuid) in kept_back or need.minds(loads.get(card.uuid, 0)):
                continue
            capacities[at] = live[inside].cards.get(card.uuid, 0) if inside else WHOLE
            if (room := capacities[at] - used[inside, card.uuid]) >= card.share:
                rooms[at] = room
        if len(rooms) < need.least:
            kept_back.update((inside, uuid) for uuid in need.uuids)
            continue
        chosen = [need.candidates[at] for at in choose(need, rooms, capacities)]
        grants[waiter] = {card.uuid: card.share for card in chosen}
        used.update({(inside, card.uuid): card.share for card in chosen})
    return grants


def next_turn(served: Sequence[int], waiting: Sequence[int], own: Sequence[int]) -> int:
    """The turn of a newcomer, from the turns of those who hold or want its cards.

    A user's requests take successive turns, starting after the one now being served. So one
    person's single job goes after the next of another's 500, not after the last.
    """
    return max([min(waiting, default=1) - 1, *served, *own]) + 1
