"""Decide which waiters are served now."""

from collections.abc import Collection, Iterable, Mapping

from gpuwrap.placement.backfill import Backfill, Claim
from gpuwrap.placement.choice import choose
from gpuwrap.placement.need import LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.packing import pack
from gpuwrap.placement.usage import NODE, RESERVED, Usage
from gpuwrap.settings.request import WHOLE, Share, total

# A job that was itself left running by two ended jobs is most likely a link in a chain, and about
# to end. Its calls wait this long for that, so that they cannot keep its card from the queue.
_LINKS, _LINK_NANOSECONDS = 2, 60 * 10**9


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
        self._usage = Usage(leases, loads, drained, now)
        self._backfill = Backfill(self._usage, now)
        self._blocked: list[Need] = []
        self._left_to_old_waiters: set[str] = set()
        """An earlier release's waiter inside a reservation sees only the jobs that are wholly
        inside it too. It would take a card from any other, so these cards are left to it."""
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
        self._left_to_old_waiters |= usage.reservations.confining(waiter)
        if lent := usage.lend(need):
            self._grant(waiter, lent)
        elif (reason := usage.parks(waiter)) == RESERVED:
            self._backfill.add_behind_reservation(waiter, usage.rooms(waiter))
        elif not (reason or need.candidates):
            self._grant(waiter, [])
        elif not (reason or self._is_in_chain(waiter)):
            rooms = usage.rooms(waiter)
            withheld = () if need.within else self._left_to_old_waiters
            free = {
                position: room
                for position, room in rooms.items()
                if need.candidates[position].share <= room
                and need.candidates[position].uuid not in withheld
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
            self._blocked.append(need)

    def _is_in_chain(self, waiter: WaiterSummary) -> bool:
        """Whether this call would inherit from a chain of jobs a card that another waits for."""
        need, usage = waiter.need, self._usage
        if usage.ended_around(need) < _LINKS or usage.scope(need.within) == NODE:
            return False
        rivals = (other for other in self._blocked if usage.scope(other.within) == NODE)
        is_wanted = any(other.competes_for(need.uuids) for other in rivals)
        return is_wanted and self._now - waiter.since < _LINK_NANOSECONDS

    def _unclaimed(self, waiter: WaiterSummary, free: dict[int, Share]) -> dict[int, Share]:
        """The free cards that no earlier waiter has claimed against this waiter.

        If they are too few, it returns none, and notes the earliest claim in `kept_from`.
        """
        need, account = waiter.need, self._usage.account(waiter.need)
        inherited, unclaimed, claims = self._usage.inherited(waiter), {}, []
        for position, room in free.items():
            card = need.candidates[position]
            claim = self._backfill.claim_against(waiter, account, card.uuid)
            if claim and self._usage.reservations.foreign(claim.waiter, card.uuid):
                claim = None if self._usage.reservations.own(waiter, card.uuid) else claim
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
        if self._ties or usage.reservations.planned:
            tied = (card._replace(ties=self._ties_of(card.uuid)) for card in need.candidates)
            need = need._replace(candidates=tuple(tied))
        if reserved := usage.reserved_for(waiter).keys() & {uuids[position] for position in free}:
            need = need.marked(busy=(), offered=reserved)  # A user's own reservation goes first.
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

    def _ties_of(self, card: str) -> int:
        """New jobs avoid a booked card as they do a stopped container's, since they may overrun."""
        return self._ties.get(card, 0) + len(self._usage.reservations.planned.get(card, ()))

    def _enclosing_reservation(
        self, waiter: WaiterSummary, cards: Collection[str]
    ) -> tuple[str, ...]:
        """The id of the user's own reservation, if that has all of these cards whole."""
        for each in self._usage.reserved_for(waiter).values():
            if each.for_group is None and all(each.cards.get(card) == WHOLE for card in cards):
                return (each.id,)
        return ()

    def _grant(self, waiter: WaiterSummary, parts: list[dict[str, Share]]) -> LeaseSummary:
        """Record the waiter's lease in `grants`, and return it."""
        need, now, cards = waiter.need, self._now, total(parts)
        self.grants[waiter.id] = LeaseSummary(
            waiter.id,
            cards,
            need.within or self._enclosing_reservation(waiter, cards),
            waiter.user,
            borrows=need.borrows,
            job=need.job,
            since=now,
            due=need.time and now + need.time,
            passed={}
            if need.borrows
            else self._backfill.passed_by(self._usage.account(need), cards),
            parts=tuple(parts),
            is_packed=waiter.is_packed and min(cards.values()) < WHOLE,
            is_out_of_turn=self._backfill.passes_own_waiter(waiter, cards),
            name=waiter.name,
            groups=waiter.groups,
        )
        return self.grants[waiter.id]


def parked(
    leases: Iterable[LeaseSummary],
    queue: Iterable[WaiterSummary],
    drained: Collection[str],
    now: int,
) -> dict[str, str]:
    """The waiters that no free card would help, with the reason."""
    usage = Usage(leases, {}, drained, now)
    return {waiter.id: reason for waiter in queue if (reason := usage.parks(waiter))}
