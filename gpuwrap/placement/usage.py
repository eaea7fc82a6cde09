"""What the leases take of each card, and what that leaves for a waiter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from gpuwrap.placement.need import Candidate, LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.reservations import Reservations
from gpuwrap.settings.request import WHOLE, Share, total

DRAINED, RESERVED, PLANNED, QUOTA, LIMIT = "drained", "reserved", "planned", "quota", "limit"
NODE = ""


class Usage:
    """The share of each card that is in use, in each account.

    An *account* is what a set of leases divide: the node, an enclosing lease, or a scheduler's job.
    A lease's *scope* is its enclosing lease, or else the node. A card's *room* is its free share.
    """

    def __init__(
        self,
        leases: Iterable[LeaseSummary],
        loads: Mapping[str, float],
        drained: Collection[str],
        now: int = 0,
    ) -> None:
        leases = list(leases)
        self._live = {lease.id: lease for lease in leases if not lease.reserved}
        self._ids = {lease.id for lease in leases}
        self.reservations = Reservations(leases, now)
        self._loads, self._drained = loads, drained
        self.used: dict[tuple[str, str], Share] = defaultdict(int)
        self.holders: dict[tuple[str, str], list[LeaseSummary]] = defaultdict(list)
        """Both are by account and card."""
        self._borrowers: Counter[tuple[str, str]] = Counter()
        self._by_user: dict[int, Counter[str]] = defaultdict(Counter)
        """What each user's jobs hold of each card."""
        self._has_packed = False
        self._wanted_at_quota: dict[tuple[int, int | None], set[str]] = {}
        """The cards that the waiters over their quota want, by user and quota.

        The quota is in the key since a waiter may not yet know that it was raised.
        """
        self._next_in_line: Counter[tuple[int, str]] = Counter()
        """By user and name, the waiters so far that their --limit lets compete."""
        self._by_name: dict[tuple[int, str], list[LeaseSummary]] = defaultdict(list)
        for lease in self._live.values():
            self.add(lease)
            self._by_name[lease.user, lease.name].append(lease)

    def add(self, lease: LeaseSummary) -> None:
        """Count a lease. One that borrows its enclosing lease's cards takes no room."""
        inside = self.scope(lease.within)
        if lease.borrows and lease.within[-1:] == (inside,):
            self._borrowers.update((inside, card) for card in lease.cards)
            return
        self._has_packed |= lease.is_packed
        for card, share in lease.cards.items():
            # A project's containers may each have all of one card, which its user holds only once.
            unheld = max(WHOLE - self.used[inside, card], 0) if lease.is_of_project else share
            for account in (inside, lease.job) if lease.job and inside == NODE else (inside,):
                self.used[account, card] += share
                self.holders[account, card].append(lease)
            if inside == NODE:
                self._by_user[lease.user][card] += min(share, unheld)

    def lend(self, need: Need) -> list[dict[str, Share]]:
        """Choose and count the cards of each part of a need: those with the fewest borrowers.

        Returns no parts unless the need borrows, and its enclosing lease still lives.
        """
        lender = need.within[-1] if need.within else NODE
        if not (need.borrows and lender in self._live):
            return []
        lent = []
        for part in need.parts or (need.as_part(),):
            ranked = sorted(part.shares, key=lambda uuid: self._borrowers[lender, uuid])[
                : part.most
            ]
            self._borrowers.update((lender, uuid) for uuid in ranked)
            lent.append({uuid: share for uuid, share in part.shares.items() if uuid in ranked})
        return lent

    def scope(self, within: tuple[str, ...]) -> str:
        """The id of the innermost enclosing lease that still lives, or else NODE."""
        for lease_id in reversed(within):
            if lease_id in self._live:
                return lease_id
        return NODE

    def ended_around(self, need: Need) -> int:
        """How many of the leases that have enclosed a need are over."""
        return sum(lease_id not in self._ids for lease_id in need.within)

    def account(self, need: Need) -> str:
        """The enclosing lease, or else the scheduler's job, or else NODE."""
        return self.scope(need.within) or need.job

    def rooms(self, waiter: WaiterSummary) -> dict[int, Share]:
        """The waiter's room on each candidate, by position.

        Cards that are busy, drained or booked for too soon are left out.
        """
        need, inherited = waiter.need, self.inherited(waiter)
        inside, account = self.scope(need.within), self.account(need)
        rooms = {
            position: self.capacity(inside, card.uuid)
            - self.used[account, card.uuid]
            + inherited.get(card.uuid, 0)
            for position, card in enumerate(need.candidates)
            if not self._is_out_of_reach(waiter, inside, card)
        }
        if not (self.reservations.current or self._has_packed or waiter.is_packed):
            return rooms
        for position in rooms:
            card = need.candidates[position].uuid
            if self._may_not_share(waiter, card):
                rooms[position] = 0
            elif inside == NODE:
                jobs = [job for job in self.holders[account, card] if job.id not in need.replaces]
                rooms[position] -= self.reservations.kept_from(waiter, card, jobs)
        return rooms

    def must_all_end(self, waiter: WaiterSummary, card: str) -> list[LeaseSummary]:
        """Everything on a card, if something there keeps the waiter off whatever room is left."""
        need = waiter.need
        is_on_node = self.scope(need.within) == NODE
        foreign = self.reservations.foreign(waiter, card) if is_on_node else []
        if foreign or self._may_not_share(waiter, card):
            return [*foreign, *self.holders[self.account(need), card]]
        return []

    def reserved_for(self, waiter: WaiterSummary) -> dict[str, LeaseSummary]:
        """By card, a reservation that the waiter may use."""
        if not self.reservations.current or self.scope(waiter.need.within) != NODE:
            return {}
        cards = waiter.need.uuids
        return {card: each for card in cards for each in self.reservations.own(waiter, card)}

    def reserved_against(self, waiter: WaiterSummary) -> set[str]:
        """The waiter's cards on which it cannot fit while others' reservations last."""
        if not self.reservations.current or self.scope(waiter.need.within) != NODE:
            return set()
        cards = waiter.need.candidates
        return {card.uuid for card in cards if self.reservations.leave_no_room(waiter, card)}

    def _may_not_share(self, waiter: WaiterSummary, card: str) -> bool:
        """Whether a packed job would be beside another user's."""
        return (waiter.is_packed or self._has_packed) and any(
            lease.user != waiter.user and (waiter.is_packed or lease.is_packed)
            for lease in self.holders[self.account(waiter.need), card]
        )

    def _is_out_of_reach(self, waiter: WaiterSummary, inside: str, card: Candidate) -> bool:
        load = self._loads.get(card.uuid, 0)
        if card.is_busy or (load and waiter.need.is_too_busy(card.uuid, load)):
            return True
        # A running job keeps its drained or booked card, so the calls inside it may still use that.
        is_booked = self.reservations.planned and self.reservations.in_the_way(waiter, card)
        return inside == NODE and bool(card.uuid in self._drained or is_booked)

    def shared_with_others(self, waiter: WaiterSummary, cards: Iterable[str]) -> set[str]:
        """Those of `cards` of which another user holds a part."""
        account = self.account(waiter.need)
        return {
            card
            for card in cards
            if any(lease.user != waiter.user for lease in self.holders[account, card])
        }

    def capacity(self, inside: str, card: str) -> Share:
        """How much of a card the leases in this scope can divide."""
        return WHOLE if inside == NODE else self._live[inside].cards.get(card, 0)

    def inherited(self, waiter: WaiterSummary) -> dict[str, Share]:
        """The shares of the leases that the waiter replaces. Other waiters see them as held."""
        if not waiter.need.replaces:
            return {}
        leases = filter(None, map(self._live.get, dict.fromkeys(waiter.need.replaces)))
        inside = self.scope(waiter.need.within)
        return total(
            lease.cards
            for lease in leases
            if (lease.user, self.scope(lease.within)) == (waiter.user, inside)
        )

    def allowance(self, waiter: WaiterSummary) -> int:
        """The most cards that the waiter may get within its user's quota."""
        need = waiter.need
        if need.quota is None or self.scope(need.within) != NODE:
            return need.most
        inherited = sum(min(share, WHOLE) for share in self.inherited(waiter).values())
        jobs = self._by_user[waiter.user]
        reserved = Counter(
            total(
                {card: each.cards[card]}
                for card, listed in self.reservations.current.items()
                for each in listed
                if each.for_group is None and each.user == waiter.user
            )
        )
        held = (jobs | reserved).total()
        # The user's reservations count as held, and so a job on their unused cards adds nothing.
        unused = sum(self._unused_reserved(waiter).values())
        left = max(need.quota * WHOLE - held + inherited, 0) + unused
        if need.parts:
            return need.most if left >= need.smallest else 0
        return min(need.most, left // max(card.share for card in need.candidates))

    def _unused_reserved(self, waiter: WaiterSummary) -> dict[str, Share]:
        """By card, the reserved share that the waiter could use now."""
        reserved = self.reserved_for(waiter)
        return {
            card.uuid: max(reserved[card.uuid].cards[card.uuid] - self.used[NODE, card.uuid], 0)
            for card in (waiter.need.candidates if reserved else ())
            if card.uuid in reserved and not self._is_out_of_reach(waiter, NODE, card)
        }

    def parks(self, waiter: WaiterSummary) -> str:
        """Why no free card would help this waiter, or else "". Call this in the queue's order."""
        need = waiter.need
        if need.limit:
            if (
                self._running_like(waiter) + self._next_in_line[waiter.user, waiter.name]
                >= need.limit
            ):
                return LIMIT
            self._next_in_line[waiter.user, waiter.name] += 1
        if not need.candidates or self.scope(need.within) != NODE:
            return ""
        if self._drained or self.reservations.current or self.reservations.planned:
            for least, shares in need.minimums():
                if reason := self._lacks_cards(waiter, least, shares):
                    return reason
        return QUOTA if self._is_over_quota(waiter) else ""

    def _running_like(self, waiter: WaiterSummary) -> int:
        """The jobs of the waiter's user and name, without their own tasks or the job around it."""
        around = waiter.part_of, *waiter.need.within
        alike = {e.id: e for e in self._by_name[waiter.user, waiter.name] if e.id not in around}
        return len({each.call or each.id for each in alike.values() if each.part_of not in alike})

    def _lacks_cards(self, waiter: WaiterSummary, least: int, shares: dict[str, Share]) -> str:
        """What leaves too few cards even on an idle node: DRAINED, RESERVED, PLANNED or ""."""
        cards = [Candidate(uuid, shares[uuid]) for uuid in shares if uuid not in self._drained]
        if len(cards) < least:
            return DRAINED
        reservations = self.reservations
        cards = [card for card in cards if not reservations.leave_no_room(waiter, card)]
        if len(cards) < least:
            return RESERVED
        unbooked = [card for card in cards if not reservations.in_the_way(waiter, card)]
        return PLANNED if len(unbooked) < least else ""

    def _is_over_quota(self, waiter: WaiterSummary) -> bool:
        """Once a request is over, its user's later ones wait too, or small ones would starve it."""
        need, key = waiter.need, (waiter.user, waiter.need.quota)
        if self.allowance(waiter) < need.least:
            self._wanted_at_quota.setdefault(key, set()).update(need.uuids)
            return True
        if key not in self._wanted_at_quota or self.inherited(waiter):
            return False
        # The earlier requests lose nothing by a job on reserved cards that they do not want.
        unused, wanted = self._unused_reserved(waiter), self._wanted_at_quota[key]
        return sum(unused[card] for card in unused.keys() - wanted) < need.smallest
