"""Who gets which cards. Everything here is a pure function of its arguments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuwrap.console import gpus
from gpuwrap.devices import visibility
from gpuwrap.devices.model import Node
from gpuwrap.devices.pool import Pool
from gpuwrap.errors import Refusal
from gpuwrap.request import Request


class Need(NamedTuple):
    """A request worked out against a pool, so that any other process can place it."""

    size: int
    candidates: tuple[str, ...]
    """UUIDs, best first."""
    within: tuple[str, ...] = ()
    """The leases that enclose the caller. Their hold on a card does not keep it out."""

    def competes_for(self, cards: Iterable[str]) -> bool:
        return not set(self.candidates).isdisjoint(cards)


def assess(request: Request, pool: Pool, node: Node, within: tuple[str, ...] = ()) -> Need:
    """What `request` needs of `pool`. One that no amount of waiting could meet is refused."""
    usable = tuple(device.uuid for device in pool.usable)
    if not request.named:
        count = len(usable) if request.size is None else request.size
        if not usable:
            raise _never("the pool has no usable GPU", pool)
        if count > len(usable):
            raise _never(
                f"{request.origin} asks for {gpus(count)} of a pool of {len(usable)}", pool
            )
        return Need(count, usable, within)

    named, cut = visibility.select(list(request.named), node)
    if cut:
        raise _never(f"{request.origin}: {cut}", pool)
    for device in named:
        if device.uuid not in usable:
            why = f"is unusable: {device.fault}" if device.fault else "is outside the pool"
            raise _never(f"{request.origin} names GPU {device.label}, which {why}", pool)
    return Need(len(named), tuple(device.uuid for device in named), within)


def plan(
    held: Iterable[tuple[str, tuple[str, ...]]], queue: Iterable[tuple[str, Need]]
) -> dict[str, tuple[str, ...]]:
    """The grants that can be made now, given each lease's cards and the waiters in order.

    A waiter that cannot be served yet keeps the free cards that could serve it from those behind
    it. Otherwise a stream of small requests would starve a large one.
    """
    holders: dict[str, set[str]] = {}
    for lease, cards in held:
        for card in cards:
            holders.setdefault(card, set()).add(lease)

    grants = {}
    for waiter, need in queue:
        free = [card for card in need.candidates if holders.get(card, set()).issubset(need.within)]
        taken = free[: need.size]
        if len(taken) == need.size:
            grants[waiter] = tuple(taken)
        for card in taken:
            holders.setdefault(card, set()).add(waiter)
    return grants


def next_turn(served: Sequence[int], waiting: Sequence[int], own: Sequence[int]) -> int:
    """The turn of a newcomer, from the turns of those who hold or want its cards.

    A user's requests take successive turns, starting after the one now being served. So one
    person's single job goes after the next of another's 500, not after the last.
    """
    return max([min(waiting, default=1) - 1, *served, *own]) + 1


def _never(fault: str, pool: Pool) -> Refusal:
    cards = [f"  {each.label}  {each.model}  {each.fault}".rstrip() for each in pool.devices]
    cut = [f"{pool.cut}."] if pool.cut else []
    return Refusal(fault, *cards, *cut, f"The pool is {pool.source}. {pool.remedy}")
