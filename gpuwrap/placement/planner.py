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
    `ties` has, for each card, the number of stopped containers that were made for it.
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
        for waiter in queue:
            self._serve(waiter)

    def cards(self, waiter_id: str) -> dict[str, Share]:
        """The cards that a waiter can have now, if any."""
        return self.grants[waiter_id].cards if waiter_id in self.grants else {}

    def claims(self) -> dict[tuple[str, str], Claim]:
        self._backfill.settle()
        return self._backfill.claims

    def _serve(self, waiter: WaiterSummary) -> None:
        """Grant the waiter its cards, or else let it claim cards against later waiters."""
        need, usage = waiter.need, self._usage
        if lent := usage.lend(need):
            self._grant(waiter, lent)
        elif (reason := usage.parks(waiter)) == RESERVED:
            self._backfill.add_behind_reservation(waiter, usage.rooms(waiter))
        elif not reason:
            rooms = usage.rooms(waiter)
            free = {
                position: room
                for position, room in rooms.items()
                if need.candidates[position].share <= room
            }
            if len(free) >= need.least and self._unclaimed(waiter, free):
                # Only now are the earlier waiters' claims needed. Make them, and check again.
                self._backfill.settle()
                if (free := self._unclaimed(waiter, free)) and (
                    parts := self._choose(waiter, free)
                ):
                    usage.add(self._grant(waiter, parts))
                    return
            self._backfill.add(waiter, rooms)

    def _unclaimed(self, waiter: WaiterSummary, free: dict[int, Share]) -> dict[int, Share]:
        """The free cards that no earlier waiter has claimed against this waiter.

        If they are too few, it returns none, and notes the earliest claim in `kept_from`.
        """
        need, account = waiter.need, self._usage.account(waiter.need)
        inherited, unclaimed, claims = self._usage.inherited(waiter), {}, []
        for position, room in free.items():
            card = need.candidates[position]
            claim = self._backfill.claim_against(waiter, account, card.uuid)
            # The waiters ahead lose nothing by a replacement that takes no more than it frees.
            if claim and card.share > inherited.get(card.uuid, 0):
                claims.append(claim)
            else:
                unclaimed[position] = room
        if len(unclaimed) >= need.least:
            return unclaimed
        self.kept_from[waiter.id] = min(claims, key=lambda claim: claim.until or 0)
        return {}

    def _choose(self, waiter: WaiterSummary, free: dict[int, Share]) -> list[dict[str, Share]]:
        """The cards of each part of the need, or of the whole. Empty if the parts do not fit."""
        need, usage = waiter.need, self._usage
        inside, uuids = usage.scope(need.within), need.uuids
        capacities = {position: usage.capacity(inside, uuids[position]) for position in free}
        if self._ties:
            tied = (card._replace(ties=self._ties.get(card.uuid, 0)) for card in need.candidates)
            need = need._replace(candidates=tuple(tied))
        if of_others := usage.shared_with_others(waiter, [uuids[position] for position in free]):
            marked = (card._replace(has_others=card.uuid in of_others) for card in need.candidates)
            need = need._replace(candidates=tuple(marked))
        if need.parts:
            return pack(need, free, capacities)
        if usage.account(need) != inside:
            # The scheduler lets its jobs share these cards. Still prefer cards that no job uses.
            idle = {
                position: free[position]
                for position in free
                if not usage.used[inside, uuids[position]]
            }
            free = idle if len(idle) >= need.most else free
        if (own := usage.inherited(waiter)) and not any(card.preferred for card in need.candidates):
            need = need.marked(busy=(), offered=own)  # A replacement stays on the same cards.
        chosen = choose(need._replace(most=usage.allowance(waiter)), free, capacities)
        return [{uuids[position]: need.candidates[position].share for position in chosen}]

    def _grant(self, waiter: WaiterSummary, parts: list[dict[str, Share]]) -> LeaseSummary:
        """Record the waiter's lease in `grants`, and return it."""
        need, now, cards = waiter.need, self._now, total(parts)
        self.grants[waiter.id] = LeaseSummary(
            waiter.id,
            cards,
            need.within,
            waiter.user,
            borrows=need.borrows,
            job=need.job,
            since=now,
            due=need.time and now + need.time,
            passed={}
            if need.borrows
            else self._backfill.passed_by(self._usage.account(need), cards),
            parts=tuple(parts),
        )
        return self.grants[waiter.id]


def parked(
    leases: Iterable[LeaseSummary], queue: Iterable[WaiterSummary], drained: Collection[str]
) -> dict[str, str]:
    """The waiters that no free card would help, with the reason."""
    usage = Usage(leases, {}, drained)
    return {waiter.id: reason for waiter in queue if (reason := usage.parks(waiter))}
