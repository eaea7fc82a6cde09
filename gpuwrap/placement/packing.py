"""Fit the parts of one request, such as a Compose project's containers, onto the free cards."""

from collections.abc import Iterator
from itertools import combinations

from gpuwrap.placement.choice import choose
from gpuwrap.placement.need import Need
from gpuwrap.settings.request import Share

# Packing shares is a hard problem, so a search gives up after this many dead ends. Every caller
# plans for every waiter with the short one. A project uses the long one once, to find any way.
SHORT_SEARCH, LONG_SEARCH = 300, 50_000

_Rooms = dict[int, Share]
"""The share that is left on each card, by its position among the need's candidates."""


def pack(
    need: Need, rooms: _Rooms, capacities: _Rooms, dead_ends: int = SHORT_SEARCH
) -> list[dict[str, Share]]:
    """The cards of each of `need.parts`, in order. Empty unless all of them fit."""
    search = _Search(need, rooms, capacities, dead_ends)
    if not search.place(sorted(range(len(need.parts)), key=search.ease)):
        return []
    if need.quota is None:
        search.widen_ranges()
    return [search.cards(index) for index in range(len(need.parts))]


class _Search:
    def __init__(self, need: Need, rooms: _Rooms, capacities: _Rooms, dead_ends: int) -> None:
        self._need, self._uuids = need, need.uuids
        self._rooms, self._capacities = dict(rooms), capacities
        self._chosen: list[list[int]] = [[] for _ in need.parts]
        self._dead_ends_left = dead_ends
        self._failed: set[object] = set()
        """The states from which there was no way on."""
        kinds: dict[object, int] = {}
        takers = {at: tuple(p.shares.get(self._uuids[at]) for p in need.parts) for at in rooms}
        self._kinds = {at: kinds.setdefault(takers[at], len(kinds)) for at in rooms}
        """The same number for cards that each part could use alike."""

    def ease(self, index: int) -> tuple[int, Share, bool]:
        """The parts with the least choice go first, and then the largest."""
        part = self._need.parts[index]
        return len(part.shares) - part.least, -max(part.shares.values()), not part.preferred

    def place(self, order: list[int]) -> bool:
        if not order:
            return True
        state = len(order), *sorted((self._kinds[at], room) for at, room in self._rooms.items())
        if state in self._failed or not self._has_room_for(order):
            return False
        index = order[0]
        for cards in self._options(index):
            self._assign(index, cards)
            if self.place(order[1:]):
                return True
            self._assign(index, [])
            self._dead_ends_left -= 1
            if self._dead_ends_left < 0:
                break
        self._failed.add(state)
        return False

    def widen_ranges(self) -> None:
        """Give a part that asks for a range whatever the others have left."""
        for index, part in enumerate(self._need.parts):
            own = self._chosen[index]
            spare = [at for at in self._free_for(index) if at not in own]
            self._assign(index, [*own, *spare][: part.most])

    def cards(self, index: int) -> dict[str, Share]:
        shares = self._need.parts[index].shares
        return {self._uuids[at]: shares[self._uuids[at]] for at in self._chosen[index]}

    def _has_room_for(self, order: list[int]) -> bool:
        """A quick bound: count only the room on cards that the smallest of these parts fits."""
        parts = [self._need.parts[index] for index in order]
        shares = [min(part.shares.values()) for part in parts]
        smallest = min(shares)
        wanted = sum(share * part.least for share, part in zip(shares, parts, strict=True))
        return wanted <= sum(room for room in self._rooms.values() if room >= smallest)

    def _options(self, index: int) -> Iterator[list[int]]:
        """The set that the part would get by itself, and then every other."""
        part, free = self._need.parts[index], self._free_for(index)
        if len(free) < part.least:
            return
        wished = {self._uuids[at] for at in free}.intersection(part.preferred)
        candidates = tuple(
            card._replace(
                share=part.shares.get(card.uuid, card.share),
                preferred=card.uuid in wished if wished else card.preferred,
            )
            for card in self._need.candidates
        )
        yield (best := choose(Need(part.least, part.least, candidates), free, self._capacities))
        yield from (list(each) for each in combinations(free, part.least) if {*each} != {*best})

    def _free_for(self, index: int) -> _Rooms:
        """In the part's own order of cards, which its container gets too."""
        places = {self._uuids[at]: at for at in self._rooms}
        wanted = self._need.parts[index].shares.items()
        own = ((places[card], share) for card, share in wanted if card in places)
        return {at: self._rooms[at] for at, share in own if share <= self._rooms[at]}

    def _assign(self, index: int, cards: list[int]) -> None:
        shares = self._need.parts[index].shares
        for at in self._chosen[index]:
            self._rooms[at] += shares[self._uuids[at]]
        self._chosen[index] = cards
        for at in cards:
            self._rooms[at] -= shares[self._uuids[at]]
