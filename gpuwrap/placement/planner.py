"""Decide which waiters are served now."""

from collections.abc import Collection, Iterable, Mapping

from gpuwrap.placement.backfill import Backfill, Claim
from gpuwrap.placement.choice import choose
from gpuwrap.placement.need import LeaseSummary, WaiterSummary
from gpuwrap.placement.packing import pack
from gpuwrap.placement.usage import RESERVED, Usage
from gpuwrap.settings.request import Share, total


class Plan:
    """Goes through the waiters in order, and serves each that fits and that `backfill` lets pass.

    `loads` is the memory that strangers use on each card, and `now` the clock, in nanoseconds.
    `ties` has the number of stopped containers that can have no other card than each.
    """

    def __init__(
        self,
        leases: Iterable[LeaseSummary],
        queue: Iterable[WaiterSummary],
        loads: Mapping[str, float],
        drained: Collection[str] = (),
        now: int = 0,
        ties: Mapping[str, int] | None = None,
    ) -> None:
        self.grants: dict[str, LeaseSummary] = {}
        """The lease that each waiter can have now, by the waiter's id."""
        self.kept_from: dict[str, Claim] = {}
        """For each waiter that would fit the free cards, the claim that keeps it off them."""
        self._now, self._ties = now, ties or {}
        self._usage = Usage(leases, loads, drained)
        self._backfill = Backfill(self._usage, now)
        for entry in queue:
            self._serve(entry)

    def cards(self, key: str) -> dict[str, Share]:
        """The cards that a waiter can have now, if any."""
        return self.grants[key].cards if key in self.grants else {}

    def claims(self) -> dict[tuple[str, str], Claim]:
        self._backfill.settle()
        return self._backfill.claims

    def _serve(self, entry: WaiterSummary) -> None:
        need, usage = entry.need, self._usage
        if lent := usage.lend(need):
            self._grant(entry, lent)
        elif (reason := usage.parks(entry)) == RESERVED:
            self._backfill.add_behind_reservation(entry, usage.rooms(entry))
        elif not reason:
            rooms = usage.rooms(entry)
            free = {at: room for at, room in rooms.items() if need.candidates[at].share <= room}
            if len(free) >= need.least and self._unclaimed(entry, free):
                self._backfill.settle()  # It may add claims, so look again.
                if (free := self._unclaimed(entry, free)) and (parts := self._choose(entry, free)):
                    usage.add(self._grant(entry, parts))
                    return
            self._backfill.add(entry, rooms)

    def _unclaimed(self, entry: WaiterSummary, free: dict[int, Share]) -> dict[int, Share]:
        """The free cards that no earlier waiter keeps from this one, if those are enough."""
        need, account = entry.need, self._usage.account(entry.need)
        inherited, left, claims = self._usage.inherited(entry), {}, []
        for at, room in free.items():
            card = need.candidates[at]
            claim = self._backfill.claim_against(entry, account, card.uuid)
            # The waiters ahead lose nothing by a replacement that takes no more than it frees.
            if claim and card.share > inherited.get(card.uuid, 0):
                claims.append(claim)
            else:
                left[at] = room
        if len(left) >= need.least:
            return left
        self.kept_from[entry.id] = min(claims, key=lambda claim: claim.until or 0)
        return {}

    def _choose(self, entry: WaiterSummary, free: dict[int, Share]) -> list[dict[str, Share]]:
        """The cards of each part of the need, or of the whole. Empty if the parts do not fit."""
        need, usage = entry.need, self._usage
        inside, uuids = usage.scope(need.within), need.uuids
        capacities = {at: usage.capacity(inside, uuids[at]) for at in free}
        if self._ties:
            tied = (c._replace(ties=self._ties.get(c.uuid, 0)) for c in need.candidates)
            need = need._replace(candidates=tuple(tied))
        if need.parts:
            return pack(need, free, capacities)
        if usage.account(need) != inside:  # Other jobs are no obstacle, but idle cards are better.
            idle = {at: free[at] for at in free if not usage.used[inside, uuids[at]]}
            free = idle if len(idle) >= need.most else free
        if (own := usage.inherited(entry)) and not any(card.preferred for card in need.candidates):
            need = need.marked(busy=(), offered=own)  # A replacement stays on the same cards.
        chosen = choose(need._replace(most=usage.allowance(entry)), free, capacities)
        return [{uuids[at]: need.candidates[at].share for at in chosen}]

    def _grant(self, entry: WaiterSummary, parts: list[dict[str, Share]]) -> LeaseSummary:
        need, now, cards = entry.need, self._now, total(parts)
        self.grants[entry.id] = LeaseSummary(
            entry.id,
            cards,
            need.within,
            entry.user,
            borrows=need.borrows,
            job=need.job,
            since=now,
            due=need.time and now + need.time,
            passed={}
            if need.borrows
            else self._backfill.passed_by(self._usage.account(need), cards),
            parts=tuple(parts),
        )
        return self.grants[entry.id]


def parked(
    leases: Iterable[LeaseSummary], queue: Iterable[WaiterSummary], drained: Collection[str]
) -> dict[str, str]:
    """The waiters that no free card would help, with the reason."""
    usage = Usage(leases, {}, drained)
    return {entry.id: reason for entry in queue if (reason := usage.parks(entry))}
