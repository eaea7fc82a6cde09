"""What the leases take of each card, and what that leaves for a waiter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from gpuwrap.placement.need import Candidate, LeaseSummary, Need, WaiterSummary
from gpuwrap.settings.request import WHOLE, Share, total

DRAINED, RESERVED, PLANNED, QUOTA, LIMIT = "drained", "reserved", "planned", "quota", "limit"
NODE = ""


class Usage:
    """The share of each card that is in use, in each account.

    An *account* is what a set of leases divide: the node, an enclosing lease, or a scheduler's job.
    A lease's *scope* is its enclosing lease, or else the node. A card's *room* is its free share.
    """

    def __init__(
        self, leases: Iterable[LeaseSummary], loads: Mapping[str, float], drained: Collection[str]
    ) -> None:
        self._live = {lease.id: lease for lease in leases}
        self._loads, self._drained = loads, drained
        self.used: dict[tuple[str, str], Share] = defaultdict(int)
        self.holders: dict[tuple[str, str], list[LeaseSummary]] = defaultdict(list)
        """Both are by account and card."""
        self._borrowers: Counter[tuple[str, str]] = Counter()
        self._reserved: dict[str, Share] = defaultdict(int)
        self._by_user: dict[int, Share] = defaultdict(int)
        self._at_quota: set[int] = set()
        for lease in self._live.values():
            self.add(lease)

    def add(self, lease: LeaseSummary) -> None:
        """Count a lease. One that borrows its enclosing lease's cards takes no room."""
        inside = self.scope(lease.within)
        if lease.borrows and lease.within[-1:] == (inside,):
            self._borrowers.update((inside, card) for card in lease.cards)
            return
        for card, share in lease.cards.items():
            # A project's containers may each have all of one card, which its user holds only once.
            unheld = max(WHOLE - self.used[inside, card], 0) if lease.is_of_project else share
            for account in (inside, lease.job) if lease.job and inside == NODE else (inside,):
                self.used[account, card] += share
                self.holders[account, card].append(lease)
            if inside == NODE:
                self._by_user[lease.user] += min(share, unheld)
                if lease.reserved:
                    self._reserved[card] += share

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

    def account(self, need: Need) -> str:
        """The enclosing lease, or else the scheduler's job, or else NODE."""
        return self.scope(need.within) or need.job

    def rooms(self, waiter: WaiterSummary) -> dict[int, Share]:
        """The waiter's room on each candidate, by position. Busy and drained cards are left out."""
        need, inherited = waiter.need, self.inherited(waiter)
        inside, account = self.scope(need.within), self.account(need)
        return {
            position: self.capacity(inside, card.uuid)
            - self.used[account, card.uuid]
            + inherited.get(card.uuid, 0)
            for position, card in enumerate(need.candidates)
            if not self._is_out_of_reach(need, inside, card)
        }

    def _is_out_of_reach(self, need: Need, inside: str, card: Candidate) -> bool:
        load = self._loads.get(card.uuid, 0)
        is_busy = card.is_busy or (load and need.is_too_busy(card.uuid, load))
        return bool(is_busy or (self._drained and self.is_drained(inside, card.uuid)))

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

    def is_drained(self, inside: str, card: str) -> bool:
        """Whether a drain keeps the card from new leases in this scope.

        A running job keeps its drained card, so the calls inside that job may still use the card.
        """
        return card in self._drained and (inside == NODE or self._live[inside].reserved)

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
        left = need.quota * WHOLE - self._by_user[waiter.user] + inherited
        if need.parts:
            return need.most if left >= need.smallest else 0
        return min(need.most, left // max(card.share for card in need.candidates))

    def parks(self, waiter: WaiterSummary) -> str:
        """Why no free card would help this waiter (DRAINED, RESERVED or QUOTA), or else "".

        Call this in the queue's order. Once a user's request is over the quota, that user's later
        requests wait too, or small ones would starve the large one.
        """
        need, inside = waiter.need, self.scope(waiter.need.within)
        if not (self._drained or self._reserved or self._at_quota or need.quota):
            return ""
        for least, shares in need.minimums():
            cards = [card for card in shares if not self.is_drained(inside, card)]
            if len(cards) < least:
                return DRAINED
            unreserved = sum(self._reserved.get(card, 0) + shares[card] <= WHOLE for card in cards)
            if unreserved < least and self.account(need) == NODE:
                return RESERVED
        if inside != NODE:
            return ""
        if self.allowance(waiter) < need.least:
            self._at_quota.add(waiter.user)
        elif self.inherited(waiter):
            return ""
        return QUOTA if waiter.user in self._at_quota else ""
