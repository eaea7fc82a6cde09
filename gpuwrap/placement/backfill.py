"""Which later jobs may pass a waiter that cannot start yet.

A blocked waiter may *claim* cards. A later job gets a claimed card only if its stated time ends
before the waiter's expected start. The waiter claims:

- all its cards, once the leases in its way have turned over often enough;
- before that, if the leases in its way state their times, just the cards that it expects to start
  on. This is EASY backfill;
- otherwise none, so that a permanent service does not make the other cards idle.

Turnover is counted in *rounds*. The leases that did not pass the waiter are round 0, those that
pass it while round 0 is in its way are round 1, and so on. Each lease records its own round.
"""

import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import NamedTuple

from gpuwrap.placement.need import LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.usage import Usage
from gpuwrap.settings.request import Share

_LAST_ROUND = 2
# A job that has passed a waiter may prove to be a service. No cards idle for its end once it has
# run this many times as long as the waiter had waited by its start, and at least six hours.
_SERVICE_FACTOR = 4
_SERVICE_NANOSECONDS = 6 * 3600 * 10**9
# A job that stops itself at its time takes a moment more. Counting it as endless meanwhile would
# give long jobs the cards that a waiter has gathered. So it has a tenth of its time as grace.
_GRACE_DIVISOR = 10
_LONGEST_GRACE = 5 * 60 * 10**9
_Rooms = dict[str, Share]
"""The free share of each card, by UUID."""
_Key = Callable[[LeaseSummary, str], float]
"""A sort key for the order in which leases are assumed to leave a card."""


class Claim(NamedTuple):
    waiter: WaiterSummary
    until: int | None
    """When the waiter expects to start, if the leases in its way say when they end."""
    doubts_time: bool = False
    """Whether the later job's time would have let it pass, if its user had no overdue job."""


class Backfill:
    """The claims of the blocked waiters, which are added in the queue's order."""

    def __init__(self, usage: Usage, now: int) -> None:
        self._usage, self._now = usage, now
        self._pending: list[tuple[WaiterSummary, dict[int, Share]]] = []
        self._rounds: list[tuple[WaiterSummary, int]] = []
        """Each blocked waiter, with the round that is in its way."""
        self.claims: dict[tuple[str, str], Claim] = {}
        """By account and card."""
        self._priority_claims: dict[tuple[str, str, int], Claim] = {}
        """By account, card and user. These hold only against that user's jobs of lower priority."""
        self._timed_claims: dict[tuple[str, str], Claim] = {}
        """By account and card. These hold only against jobs that state a time."""

    @cached_property
    def _overdue_users(self) -> set[int]:
        """The users with a job that has outrun its time. Their times let them pass nobody."""
        leases = (lease for holders in self._usage.holders.values() for lease in holders)
        timed = (lease for lease in leases if lease.due and not lease.reserved)
        return {lease.user for lease in timed if _expected_end(lease, self._now) == math.inf}

    def add(self, blocked: WaiterSummary, rooms: dict[int, Share]) -> None:
        """Note a blocked waiter. `settle` makes its claim later, since most plans never need it."""
        self._pending.append((blocked, rooms))

    def add_behind_reservation(self, blocked: WaiterSummary, rooms: dict[int, Share]) -> None:
        """Claim cards for a waiter that another user's reservation blocks.

        A reservation can last for months, so the claim holds only against jobs whose stated time
        would delay the waiter.
        """
        cards = {blocked.need.candidates[position].uuid: room for position, room in rooms.items()}
        start, ends = self._fits_at(blocked, cards, self._end, if_free=self._now)
        for card in _needed(blocked.need, start, ends):
            key = self._usage.account(blocked.need), card
            self._timed_claims.setdefault(key, Claim(blocked, int(start)))

    def settle(self) -> None:
        """Make the claims of the waiters that have been added since the last call."""
        for blocked, rooms in self._pending:
            self._claim(blocked, rooms)
        self._pending.clear()

    def claim_against(self, waiter: WaiterSummary, account: str, card: str) -> Claim | None:
        """The claim that keeps this later job off the card, if one does."""
        claim = self._claim_until(self._now + (waiter.need.time or math.inf), waiter, account, card)
        if claim or not waiter.need.time or waiter.user not in self._overdue_users:
            return claim
        claim = self._claim_until(math.inf, waiter, account, card)
        return claim and claim._replace(doubts_time=True)

    def _claim_until(
        self, end: float, waiter: WaiterSummary, account: str, card: str
    ) -> Claim | None:
        """The claim that keeps a later job off the card, if that job would run until `end`."""
        for claims in (self.claims, self._timed_claims) if waiter.need.time else (self.claims,):
            if (claim := claims.get((account, card))) and end > (claim.until or 0):
                return claim
        # A job passes its own user's waiter of a higher priority only if that delays nothing.
        own = self._priority_claims.get((account, card, waiter.user))
        is_outranked = own and own.waiter.need.priority > waiter.need.priority
        return own if own and is_outranked and end > (own.until or 0) else None

    def passed_by(self, account: str, cards: Collection[str]) -> dict[str, int]:
        """The waiters that a new lease on these cards passes, each with the lease's round."""
        return {
            waiter.id: min(blocking_round + 1, _LAST_ROUND)
            for waiter, blocking_round in self._rounds
            if self._usage.account(waiter.need) == account and waiter.need.competes_for(cards)
        }

    def passes_own_waiter(self, later: WaiterSummary, cards: Collection[str]) -> bool:
        """Whether a grant of these cards to `later` passes a waiter of the same user."""
        own = {waiter.id for waiter, _ in self._rounds if waiter.user == later.user}
        return not own.isdisjoint(self.passed_by(self._usage.account(later.need), cards))

    def _claim(self, waiter: WaiterSummary, rooms: dict[int, Share]) -> None:
        """Record which cards a blocked waiter keeps from later jobs, and until when."""
        need, account = waiter.need, self._usage.account(waiter.need)
        cards = {need.candidates[position].uuid: room for position, room in rooms.items()}
        # Cards that an earlier waiter has claimed go to that waiter first, so plan without them.
        unclaimed = {c: room for c, room in cards.items() if (account, c) not in self.claims}
        self._rounds.append((waiter, self._round(waiter, cards, lambda _: False)))

        start, ends = self._fits_at(waiter, unclaimed, self._end, if_free=self._now)
        claim = Claim(waiter, int(start) if start < math.inf else None)
        # A request for at most half of its candidates idles few cards while it gathers them, so it
        # starts keeping them after one round.
        most_rounds = _LAST_ROUND if 2 * need.least > len(need.candidates) else 1
        if self._round(waiter, unclaimed, partial(self._seems_permanent, waiter)) >= most_rounds:
            claimed = list(unclaimed)
        else:
            claimed = _needed(need, start, ends)
        # A reservation's own waiters must be able to claim its cards, or small jobs starve them.
        reserved = self._usage.reserved_against(waiter)
        self.claims |= {(account, card): claim for card in claimed if card not in reserved}
        for card in cards:
            self._priority_claims.setdefault((account, card, waiter.user), claim)

    def _round(
        self, waiter: WaiterSummary, cards: _Rooms, stays: Callable[[LeaseSummary], bool]
    ) -> int:
        """The earliest round that has to end before the waiter fits, if later rounds end first.

        A lease for which `stays` is true counts as round 0.
        """

        def latest_first(lease: LeaseSummary, _card: str) -> float:
            return 0 if stays(lease) else -lease.passed.get(waiter.id, 0)

        key, _ = self._fits_at(waiter, cards, latest_first, if_free=-_LAST_ROUND)
        return int(max(-key, 0))

    def _seems_permanent(self, waiter: WaiterSummary, lease: LeaseSummary) -> bool:
        """Whether a lease has run so long that the waiter should keep no cards idle for its end."""
        limit = _SERVICE_FACTOR * (lease.since - waiter.since)
        return self._now - lease.since > max(limit, _SERVICE_NANOSECONDS)

    def _end(self, lease: LeaseSummary, _card: str) -> float:
        """When a lease leaves the card. Infinite if it states no time, or is well past it."""
        return _expected_end(lease, self._now)

    def _fits_at(
        self, waiter: WaiterSummary, cards: _Rooms, key: _Key, if_free: float
    ) -> tuple[float, dict[str, float]]:
        """Find when the waiter fits, if leases end in the order of `key`.

        Returns the key at which enough cards have room, and the key at which each card has room.
        A card that has room already gets the key `if_free`.
        """
        found, by_card = -math.inf, dict[str, float]()
        for least, shares in waiter.need.minimums():
            lacking = {card: shares[card] - room for card, room in cards.items() if card in shares}
            keys = {
                card: self._last_to_end(waiter, card, lack, key) if lack > 0 else if_free
                for card, lack in lacking.items()
            }
            # The first minimum is that of the whole need, so its keys are the ones to return.
            found, by_card = max(found, _enough(least, keys.values())), by_card or keys
        return found, by_card

    def _last_to_end(self, waiter: WaiterSummary, card: str, lack: Share, key: _Key) -> float:
        """The key of the last lease that has to end, for the card to have `lack` more room."""
        if everything := self._usage.must_all_end(waiter, card):
            return max(key(lease, card) for lease in everything)
        holders = self._usage.holders[self._usage.account(waiter.need), card]
        others = (lease for lease in holders if lease.id not in waiter.need.replaces)
        for lease_key, share in sorted((key(lease, card), lease.cards[card]) for lease in others):
            if (lack := lack - share) <= 0:
                return lease_key
        return math.inf


def _expected_end(lease: LeaseSummary, now: int) -> float:
    """When a lease is due or, if that has just passed, when its grace ends. Otherwise infinite."""
    if not lease.due:
        return math.inf
    grace = min((lease.due - lease.since) // _GRACE_DIVISOR, _LONGEST_GRACE)
    return next((end for end in (lease.due, lease.due + grace) if end > now), math.inf)


def _needed(need: Need, start: float, ends: dict[str, float]) -> list[str]:
    """The cards that a waiter expects to start on. There are none if `start` is not known.

    Of the cards that are free by then, these are the last to come free, which leaves the others to
    later jobs. A need with parts takes them all, since it is not known which its parts will fit.
    """
    in_time = sorted(
        (card for card in ends if ends[card] <= start < math.inf), key=ends.__getitem__
    )
    return in_time if need.parts else in_time[-need.least :]


def _enough(least: int, keys: Collection[float]) -> float:
    """The lowest key at which `least` cards are free."""
    return sorted(keys)[least - 1] if len(keys) >= least else math.inf
