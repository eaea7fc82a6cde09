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

from gpuwrap.placement.need import LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.usage import Usage
from gpuwrap.settings.request import Share

_LAST_ROUND = 2
# A job that has passed a waiter may prove to be a service. No cards idle for its end once it has
# run this many times as long as the waiter had waited by its start, and at least six hours.
_SERVICE_FACTOR = 4
_SERVICE_NANOSECONDS = 6 * 3600 * 10**9
_Rooms = dict[str, Share]
_Key = Callable[[LeaseSummary, str], float]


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
        self._timed_claims: dict[tuple[str, str], Claim] = {}
        """By account and card. These hold only against jobs that state a time."""

    def add(self, blocked: WaiterSummary, rooms: dict[int, Share]) -> None:
        """Its claim is made by `settle`, since most plans have no job that could pass it."""
        self._pending.append((blocked, rooms))

    def add_behind_reservation(self, blocked: WaiterSummary, rooms: dict[int, Share]) -> None:
        """A reservation can last for months, so only a job known to delay it is kept back."""
        cards = {blocked.need.candidates[at].uuid: room for at, room in rooms.items()}
        start, ends = self._fits_at(blocked, cards, self._end, if_free=self._now)
        for card in _needed(blocked.need, start, ends):
            key = self._usage.account(blocked.need), card
            self._timed_claims.setdefault(key, Claim(blocked, int(start)))

    def settle(self) -> None:
        for blocked, rooms in self._pending:
            self._claim(blocked, rooms)
        self._pending.clear()

    def claim_against(self, entry: WaiterSummary, account: str, card: str) -> Claim | None:
        """The claim that keeps this later job off the card, if one does."""
        end = self._now + (entry.need.time or math.inf)
        for claims in (self.claims, self._timed_claims) if entry.need.time else (self.claims,):
            if (claim := claims.get((account, card))) and end > (claim.until or 0):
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
        cards = {need.candidates[at].uuid: room for at, room in rooms.items()}
        # It does not compete for what an earlier waiter has claimed. Its own turn will come.
        unclaimed = {c: room for c, room in cards.items() if (account, c) not in self.claims}
        self._rounds.append((waiter, self._round(waiter, cards, lambda _: False)))

        start, ends = self._fits_at(waiter, unclaimed, self._end, if_free=self._now)
        claim = Claim(waiter, int(start) if start < math.inf else None)
        # To gather at most half of the cards idles few, so such a waiter is passed only once over.
        patience = _LAST_ROUND if 2 * need.least > len(need.candidates) else 1
        if self._round(waiter, unclaimed, partial(self._seems_permanent, waiter)) >= patience:
            claimed = list(unclaimed)
        else:
            claimed = _needed(need, start, ends)
        self.claims |= {(account, card): claim for card in claimed}
        for card in cards:
            self._priority_claims.setdefault((account, card, waiter.user), claim)

    def _round(
        self, waiter: WaiterSummary, cards: _Rooms, stays: Callable[[LeaseSummary], bool]
    ) -> int:
        """The earliest round that has to end before the waiter fits. A lease that `stays` is 0."""

        def latest_first(lease: LeaseSummary, _card: str) -> float:
            return 0 if stays(lease) else -lease.passed.get(waiter.id, 0)

        key, _ = self._fits_at(waiter, cards, latest_first, if_free=-_LAST_ROUND)
        return int(max(-key, 0))

    def _seems_permanent(self, waiter: WaiterSummary, lease: LeaseSummary) -> bool:
        limit = _SERVICE_FACTOR * (lease.since - waiter.since)
        return self._now - lease.since > max(limit, _SERVICE_NANOSECONDS)

    def _end(self, lease: LeaseSummary, card: str) -> float:
        """When a lease leaves the card. Infinite if it states no time, or is overdue."""
        own = lease.due if lease.due and lease.due > self._now else math.inf
        outlasting = self._usage.holders[lease.id, card] if lease.reserved else []
        return max([own, *(self._end(inner, card) for inner in outlasting)])

    def _fits_at(
        self, waiter: WaiterSummary, cards: _Rooms, key: _Key, if_free: float
    ) -> tuple[float, dict[str, float]]:
        """If leases end in the order of `key`: the key at which it fits, and each card's key."""
        found, by_card = -math.inf, dict[str, float]()
        for least, shares in waiter.need.minimums():
            lacking = {card: shares[card] - room for card, room in cards.items() if card in shares}
            keys = {
                card: self._last_to_end(waiter, card, lack, key) if lack > 0 else if_free
                for card, lack in lacking.items()
            }
            found, by_card = max(found, _enough(least, keys.values())), by_card or keys
        return found, by_card

    def _last_to_end(self, waiter: WaiterSummary, card: str, lack: Share, key: _Key) -> float:
        """The key of the last lease that has to end, for the card to have `lack` more room."""
        holders = self._usage.holders[self._usage.account(waiter.need), card]
        others = (lease for lease in holders if lease.id not in waiter.need.replaces)
        for at, share in sorted((key(lease, card), lease.cards[card]) for lease in others):
            if (lack := lack - share) <= 0:
                return at
        return math.inf


def _needed(need: Need, start: float, ends: dict[str, float]) -> list[str]:
    """Of the cards that are free by a known start, those that the waiter takes: the last."""
    in_time = sorted(
        (card for card in ends if ends[card] <= start < math.inf), key=ends.__getitem__
    )
    return in_time if need.parts else in_time[-need.least :]


def _enough(least: int, keys: Collection[float]) -> float:
    """The lowest key at which `least` cards are free."""
    return sorted(keys)[least - 1] if len(keys) >= least else math.inf
