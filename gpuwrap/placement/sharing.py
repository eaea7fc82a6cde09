"""Arrange the containers of one project, which is one job and so may share its cards.

Each container gets cards of its own if that can fit, and a stated share is always exact. Containers
overlap only where they name the same card, or where there are too few cards.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpuwrap.placement.need import Candidate, Need
from gpuwrap.placement.packing import LONG_SEARCH, SHORT_SEARCH, pack
from gpuwrap.settings.request import Part, Share, total

Cards = dict[str, Share]


class Arrangement(NamedTuple):
    pinned: dict[int, Cards]
    """By position, the parts whose cards are settled. The queue chooses for all the others."""
    parts: tuple[Part, ...]
    """What to ask the queue for: each other part in order, and then all the pinned cards as one."""
    overlaps: tuple[str, ...]
    """The ids of the project's leases whose cards the pinned parts use too."""
    overfull: frozenset[str]
    """The cards that several containers each take for their own."""


def arrange(
    parts: Sequence[Part], held: Mapping[str, Cards], capacities: Cards, drained: Collection[str]
) -> Arrangement | None:
    """`held` has the cards of the project's live leases, by id. None if the shares cannot fit."""
    project = _Project(parts, held, capacities)
    if (chosen := project.assign(drained)) is None:
        return None
    loads = total([*chosen, *held.values()])
    overfull = frozenset(card for own in chosen for card in own if loads[card] > capacities[card])
    overlapping = [at for at, own in enumerate(chosen) if overfull & own.keys()]
    flexible = project.pin(chosen, overlapping, overfull)
    # Every caller plans for every waiter with the short search, so that one must place these parts.
    if _fit(flexible.parts, project.room_beside(flexible.overlaps), SHORT_SEARCH):
        return flexible
    return project.pin(chosen, range(len(parts)), overfull)


class _Project:
    def __init__(self, parts: Sequence[Part], held: Mapping[str, Cards], capacities: Cards) -> None:
        self._parts, self._held, self._capacities = parts, held, capacities

    def assign(self, drained: Collection[str]) -> list[Cards] | None:
        """Each part's cards, if the pool had no other job."""
        chosen = {at: part.shares for at, part in enumerate(self._parts) if _has_no_choice(part)}
        others = [at for at in range(len(self._parts)) if at not in chosen]
        if min(self._room([*chosen.values()], only_shares=True).values()) < 0:
            return None
        # Wherever there is a way, the parts that have a choice overlap with nothing.
        found = self._place(others, self._room([*chosen.values()]))
        if found is None:
            wholes = [at for at in others if self._is_whole(self._parts[at].shares)]
            shares = [at for at in others if at not in wholes]
            chosen |= self._spread(wholes, [*chosen.values()], drained)
            found = self._place(shares, self._room([*chosen.values()]))
            if found is None:
                found = self._place(shares, self._room([*chosen.values()], only_shares=True))
        if found is None:
            return None
        return [cards for _, cards in sorted((chosen | found).items())]

    def pin(
        self, chosen: list[Cards], positions: Collection[int], overfull: frozenset[str]
    ) -> Arrangement:
        pinned = {at: chosen[at] for at in positions}
        overlaps = tuple(key for key, cards in self._held.items() if overfull & cards.keys())
        # The queue counts the overlapped leases' cards as free, so no other part may choose those.
        theirs = total(self._held[lease_id] for lease_id in overlaps)
        parts = [
            part._replace(shares={c: share for c, share in part.shares.items() if c not in theirs})
            for at, part in enumerate(self._parts)
            if at not in pinned
        ]
        if pinned:
            together = {
                card: min(share + theirs.get(card, 0), self._capacities[card])
                for card, share in total(pinned.values()).items()
            }
            parts.append(Part(least=len(together), most=len(together), shares=together))
        return Arrangement(pinned, tuple(parts), overlaps, overfull)

    def room_beside(self, overlaps: Collection[str]) -> Cards:
        """What the project's other leases leave of each card."""
        taken = total(cards for lease_id, cards in self._held.items() if lease_id not in overlaps)
        return {card: whole - taken.get(card, 0) for card, whole in self._capacities.items()}

    def _room(self, chosen: list[Cards], *, only_shares: bool = False) -> Cards:
        """What the project's leases and the `chosen` cards leave of each card."""
        users = [*chosen, *self._held.values()]
        taken = total(cards for cards in users if not (only_shares and self._is_whole(cards)))
        return {card: whole - taken.get(card, 0) for card, whole in self._capacities.items()}

    def _place(self, positions: list[int], room: Cards) -> dict[int, Cards] | None:
        found = _fit([self._parts[at] for at in positions], room, LONG_SEARCH)
        return dict(zip(positions, found, strict=True)) if found or not positions else None

    def _spread(
        self, positions: list[int], chosen: list[Cards], drained: Collection[str]
    ) -> dict[int, Cards]:
        """Give each part its least used cards, the parts with the least choice first."""
        loads = Counter(total([*chosen, *self._held.values()]))
        spread = {}
        for at in sorted(positions, key=lambda at: len(self._parts[at].shares)):
            part = self._parts[at]
            ranks = {c: (c in drained, loads[c], c not in part.preferred) for c in part.shares}
            best = sorted(ranks, key=ranks.__getitem__)[: part.least]
            spread[at] = {card: share for card, share in part.shares.items() if card in best}
            loads.update(spread[at])
        return spread

    def _is_whole(self, cards: Cards) -> bool:
        return all(share >= self._capacities.get(card, share) for card, share in cards.items())


def _has_no_choice(part: Part) -> bool:
    return len(part.shares) == part.least


def _fit(parts: Sequence[Part], room: Cards, dead_ends: int) -> list[Cards]:
    """The fewest cards of each part, in the given room. Empty unless all of them fit."""
    if not parts or any(len(part.shares) < part.least for part in parts):
        return []
    smallest = tuple(part._replace(most=part.least) for part in parts)
    need = Need(1, len(room), tuple(map(Candidate, room)), parts=smallest)
    rooms = {at: max(left, 0) for at, left in enumerate(room.values())}
    return pack(need, rooms, rooms, dead_ends)
