"""What each user has lately had of the cards. `fair` orders the queue by it."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpuwrap.placement.need import LeaseSummary
from gpuwrap.placement.usage import NODE
from gpuwrap.settings.request import WHOLE, Share

HOUR = 3600 * 10**9
HALF_LIFE = 7 * 24 * HOUR
OVERRUN_FACTOR = 4
"""How many times over a job is charged for the time that it runs past its stated time."""


class Member(NamedTuple):
    """A user in one queue: the node's, or that of the calls inside a lease."""

    scope: str
    user: int


class Standing(NamedTuple):
    use: int = 0
    """Nanoseconds on a whole card, each of which counts half as much after `HALF_LIFE`."""
    served: int = 0
    """When the user was last granted cards without passing a waiter of their own."""
    active: int = 0
    """When any lease of the user's last began or ended."""


class Standings(NamedTuple):
    clock: int = 0
    """The moment up to which all leases are counted, running ones included."""
    members: dict[Member, Standing] = {}  # noqa: RUF012 (it is never changed)

    def of(self, member: Member) -> Standing:
        return self.members.get(member, Standing())

    def at(
        self, now: int, leases: Collection[LeaseSummary], ending: Collection[str] = ()
    ) -> "Standings":
        """Count the `leases` up to `now`, which is when those with an id in `ending` end."""
        kept = _weight(max(now - self.clock, 0))
        scopes = {NODE, *enclosing(leases)}
        members = {
            member: Standing(int(use * kept), min(served, now), min(active, now))
            for member, (use, served, active) in self.members.items()
            if member.scope in scopes
        }
        for member, lease, share in charges(leases):
            before, began = members.get(member, Standing()), min(lease.since, now)
            members[member] = Standing(
                use=before.use + self._cost(lease, now) * share // WHOLE,
                served=before.served if lease.is_out_of_turn else max(before.served, began),
                active=now if lease.id in ending else max(before.active, began),
            )
        return Standings(clock=now, members=members)

    def with_running(self, leases: Collection[LeaseSummary]) -> "Standings":
        """Count the running leases up to the latest grant or end.

        That moment, unlike the wall's clock, is the same for every process that reads the ledger.
        """
        return self.at(max([self.clock, *(each.since for each in leases if each.cards)]), leases)

    def _cost(self, lease: LeaseSummary, now: int) -> int:
        """What each card of a lease adds to its user's use, from `clock` to `now`."""
        start = max(lease.since, self.clock)
        cost = _use_since(now - start)
        overdue = _use_since(now - max(start, lease.due)) if lease.due else 0
        # A reservation is over when it is due, however late that is noticed.
        return cost - overdue if lease.reserved else cost + (OVERRUN_FACTOR - 1) * overdue


def enclosing(leases: Collection[LeaseSummary]) -> set[str]:
    """The ids of the leases that have a queue of their own. A reservation has none."""
    return {lease.id for lease in leases if not lease.reserved}


def scope_of(within: tuple[str, ...], live: Collection[str]) -> str:
    """The id of the innermost enclosing lease that still lives, or else NODE."""
    return next((lease_id for lease_id in reversed(within) if lease_id in live), NODE)


def charges(leases: Collection[LeaseSummary]) -> Iterator[tuple[Member, LeaseSummary, Share]]:
    """Each lease that takes room, with who is charged for it and for what share of cards."""
    live = enclosing(leases)
    members = {lease.id: Member(scope_of(lease.within, live), lease.user) for lease in leases}
    taking = [
        lease
        for lease in leases
        if lease.cards and not (lease.borrows and lease.within and lease.within[-1] in live)
    ]
    # A user pays once for a card that is booked twice, as by a reservation and a job in it.
    totals = Counter[tuple[Member, str]]()
    for lease in taking:
        for card, share in lease.cards.items():
            totals[members[lease.id], card] += share
    for lease in taking:
        member = members[lease.id]
        shares = (
            share * WHOLE // max(totals[member, card], WHOLE) for card, share in lease.cards.items()
        )
        yield member, lease, sum(shares)


def holdings(leases: Collection[LeaseSummary]) -> Counter[Member]:
    """The share of cards that each user holds, in each queue."""
    held = Counter[Member]()
    for member, _, share in charges(leases):
        held[member] += share
    return held


def _weight(age: int) -> float:
    return math.exp2(-age / HALF_LIFE)


def _use_since(age: int) -> int:
    """The use that one card adds up to, if it has been held for the last `age` nanoseconds."""
    mean_life = HALF_LIFE / math.log(2)
    return int(-math.expm1(-max(age, 0) / mean_life) * mean_life)
