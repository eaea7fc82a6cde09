"""Which later jobs may pass a waiter that cannot start yet.

A blocked waiter may *claim* cards. A later job gets a claimed card only if its time says that it
will end before the waiter needs the card. The waiter claims:

- all its cards, once the leases in its way have turned over often enough;
- before that, if the leases in its way state their times, just the cards that it expects to start
  on. This is EASY backfill;
- otherwise none, so that a permanent service does not make the other cards idle.

Turnover is counted in *rounds*. The leases that did not pass the waiter are round 0, those that
pass it while round 0 is in its way are round 1, and so on. Each lease records its own round.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from gpuwrap.placement.need import Candidate, LeaseSummary, WaiterSummary
from gpuwrap.placement.usage import Usage
from gpuwrap.request import Share

_LAST_ROUND = 2
# A job that has passed a waiter may prove to be a service. No cards idle for its end once it has
# run this many times as long as the waiter had waited by its start, and at least six hours.
_SERVICE_FACTOR = 4
_SERVICE_NANOSECONDS = 6 * 3600 * 10**9
_Rooms = dict[Candidate, Share]


class Claim(NamedTuple):
    waiter: WaiterSummary
    until: int | None
    """When the waiter expects to start, if the leases in its way say when they end."""


class Backfill:
    """The claims of the blocked waiters, which are added in the queue's order."""

    def __init__(self, usage: Usage, now: int) -> None:
        self._usage, self._now = usage, now
        self._pending: list[tuple[WaiterSummary, dict[int, Share]]] = []
        self._rounds: list[tuple[WaiterSummary, int]] = []
        self.claims: dict[tuple[str, str], Claim] = {}
        """By account and card."""
        self._priority_claims: dict[tuple[str, str, int], Claim] = {}
        """By account, card and user. These hold only against that user's jobs of lower priority."""

    def add(self, blocked: WaiterSummary, rooms: dict[int, Share]) -> None:
        """Its claim is made by `settle`, since most plans have no job that could pass it."""
        self._pending.append((blocked, rooms))

    def settle(self) -> None:
        for blocked, rooms in self._pending:
            self._claim(blocked, rooms)
        self._pending.clear()

    def claim_against(self, entry: WaiterSummary, account: str, card: str) -> Claim | None:
        """The claim that keeps this later job off the card, if one does."""
        end = self._now + (entry.need.time or math.inf)
        if (claim := self.claims.get((account, card))) and end > (claim.until or 0):
            return claim
        own = self._priority_claims.get((account, card, entry.user))
        is_outranked = own and own.waiter.need.priority > entry.need.priority
        return own if own and is_outranked and end > (own.until or 0) else None

    def passed_by(self, account: str, cards: Collection[str]) -> dict[str, int]:
        """What a lease on these cards records as `passed`."""
        return {
            waiter.id: min(in_the_way + 1, _LAST_ROUND)
            for waiter, in_the_way in self._rounds
            if self._usage.account(waiter.need) == account and waiter.need.competes_for(cards)
        }

    def _claim(self, waiter: WaiterSummary, rooms: dict[int, Share]) -> None:
        need, account = waiter.need, self._usage.account(waiter.need)
        cards = {need.candidates[at]: room for at, room in rooms.items()}
        # It does not compete for what an earlier waiter has claimed. Its own turn will come.
        unclaimed = {c: room for c, room in cards.items() if (account, c.uuid) not in self.claims}
        self._rounds.append((waiter, self._round(waiter, cards, lambda _: False)))

        ends = self._last_to_end(waiter, unclaimed, self._end, if_free=self._now)
        start = _enough(need.least, ends.values())
        claim = Claim(waiter, int(start) if start < math.inf else None)
        # To gather at most half of the cards idles few, so such a waiter is passed only once over.
        patience = _LAST_ROUND if 2 * need.least > len(need.candidates) else 1
        if self._round(waiter, unclaimed, partial(self._seems_permanent, waiter)) >= patience:
            claimed = list(unclaimed)
        elif claim.until is not None:  # Of the cards that are free by then, it takes the last.
            in_time = (card for card in unclaimed if ends[card] <= start)
            claimed = sorted(in_time, key=ends.__getitem__)[-need.least :]
        else:
            claimed = []
        self.claims |= {(account, card.uuid): claim for card in claimed}
        for card in cards:
            self._priority_claims.setdefault((account, card.uuid, waiter.user), claim)

    def _round(
        self, waiter: WaiterSummary, cards: _Rooms, stays: Callable[[LeaseSummary], bool]
    ) -> int:
        """The earliest round that has to end before the waiter fits. A lease that `stays` is 0."""

        def latest_first(lease: LeaseSummary, _card: str) -> float:
            return 0 if stays(lease) else -lease.passed.get(waiter.id, 0)

        keys = self._last_to_end(waiter, cards, latest_first, if_free=-_LAST_ROUND)
        return int(max(-_enough(waiter.need.least, keys.values()), 0))

    def _seems_permanent(self, waiter: WaiterSummary, lease: LeaseSummary) -> bool:
        limit = _SERVICE_FACTOR * (lease.since - waiter.since)
        return self._now - lease.since > max(limit, _SERVICE_NANOSECONDS)

    def _end(self, lease: LeaseSummary, card: str) -> float:
        """When a lease leaves the card. Infinite if it states no time, or is overdue."""
        own = lease.due if lease.due and lease.due > self._now else math.inf
        outlasting = self._usage.holders[lease.id, card] if lease.reserved else []
        return max([own, *(self._end(inner, card) for inner in outlasting)])

    def _last_to_end(
        self,
        waiter: WaiterSummary,
        cards: _Rooms,
        key: Callable[[LeaseSummary, str], float],
        if_free: float,
    ) -> dict[Candidate, float]:
        """If leases end in the order of `key`: for each card, the key at which the waiter fits."""
        account, found = self._usage.account(waiter.need), {}
        for card, room in cards.items():
            found[card] = if_free
            if room >= card.share:
                continue
            holders = self._usage.holders[account, card.uuid]
            others = (lease for lease in holders if lease.id not in waiter.need.replaces)
            for at, share in sorted((key(e, card.uuid), e.cards[card.uuid]) for e in others):
                if (room := room + share) >= card.share:
                    found[card] = at
                    break
            else:
                found[card] = math.inf
        return found


def _enough(least: int, keys: Collection[float]) -> float:
    """The lowest key at which `least` cards are free."""
    return sorted(keys)[least - 1] if len(keys) >= least else math.inf
