"""Choose a request's cards: the best of those that are free for it."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from math import comb
from operator import add

from gpuwrap.gpus.device import FAR, LINKED
from gpuwrap.placement.need import Need
from gpuwrap.settings.request import WHOLE, Share

# Every set is tried while that takes about a millisecond, which covers any request on eight cards.
_MOST_SETS = 100
# One pair without a link costs more than any difference in PCIe distance can make up for.
_UNLINKED = 10**6


def choose(need: Need, rooms: dict[int, Share], capacities: dict[int, Share]) -> list[int]:
    """Returns positions in `need.candidates`. `rooms` has the share left on each free one."""
    free = list(rooms)
    cards = need.candidates
    major = [at for at in free if cards[at].preferred or not cards[at].is_minor]
    free = major if len(major) >= need.least else free
    size = min(need.most, len(free))
    if len(preferred := [at for at in free if cards[at].preferred]) >= size:
        free = preferred
    if size == len(free):
        return free
    rows = {at: [_cost(cards[at].distances, other) for other in free] for at in free}
    costs = {at: dict(zip(free, row, strict=True)) for at, row in rows.items()}
    peers = {at: {other for other in free if not costs[at][other]} - {at} for at in free}

    def rank(chosen: Sequence[int]) -> tuple[int, ...]:
        """Lower is better, and earlier entries count for more."""
        shares = [at for at in chosen if cards[at].share < WHOLE]
        return (
            -sum(cards[at].preferred for at in chosen),
            sum(cards[at].is_minor for at in chosen),
            # A job on a shared card slows its neighbours, so another user's card comes last.
            sum(cards[at].has_others for at in chosen),
            sum(costs[one][other] for one, other in combinations(chosen, 2)),
            # A share joins its owner's, on the tightest card, so that whole cards stay whole.
            sum(rooms[at] == capacities[at] for at in chosen),
            -len(shares),
            sum(cards[at].has_display for at in chosen),
            sum(rooms[at] - cards[at].share for at in shares),
            sum(cards[at].ties for at in chosen),
            sum(len(peers[at].difference(chosen)) for at in chosen),
            *chosen,
        )

    models: dict[str, list[int]] = {}
    for at in free:
        models.setdefault(cards[at].model, []).append(at)
    groups = [group for group in models.values() if len(group) >= size] or [free]
    return list(min((each for group in groups for each in _sets(group, size, costs)), key=rank))


def _cost(distances: str, other: int) -> int:
    distance = int(distances[other]) if distances else FAR
    return 0 if distance == LINKED else _UNLINKED + distance


def _sets(group: list[int], size: int, costs: dict[int, dict[int, int]]) -> Iterable[Sequence[int]]:
    if size == 1 or comb(len(group), size) <= _MOST_SETS:
        return combinations(group, size)
    rows = [[costs[one][other] for other in group] for one in group]
    return {tuple(sorted(group[i] for i in _grow(seed, size, rows))) for seed in range(len(group))}


def _grow(seed: int, size: int, rows: list[list[int]]) -> list[int]:
    """Start from one card, and keep adding the one nearest to those chosen."""
    chosen = [seed]
    totals: list[float] = [0] * len(rows)
    while len(chosen) < size:
        totals = list(map(add, totals, rows[chosen[-1]]))
        totals[chosen[-1]] = float("inf")
        chosen.append(totals.index(min(totals)))
    return chosen
