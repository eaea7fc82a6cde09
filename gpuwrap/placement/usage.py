"""What the leases take of each card, and what that leaves for a waiter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from gpuwrap.placement.need import Candidate, LeaseSummary, Need, WaiterSummary
from gpuwrap.settings.request import WHOLE, Share, total

DRAINED, RESERVED, QUOTA = "drained", "reserved", "quota"
NODE = ""


class Usage:
    """An *account* is what a set of leases divide: the node, a lease, or a scheduler's job."""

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
        inside = self.scope(lease.within)
        if lease.borrows and lease.within[-1:] == (inside,):
            self._borrowers.update((inside, card) for card in lease.cards)
            return
        for card, share in lease.cards.items():
            for account in (inside, lease.job) if lease.job and inside == NODE else (inside,):
                self.used[account, card] += share
                self.holders[account, card].append(lease)
            if inside == NODE:
                self._by_user[lease.user] += share
                if lease.reserved:
                    self._reserved[card] += share

    def lend(self, need: Need) -> list[dict[str, Share]]:
        """For a need that borrows from a live lease: each part's cards, the least borrowed."""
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
        """The innermost enclosing lease that still lives, or else the node: what is divided."""
        for key in reversed(within):
            if key in self._live:
                return key
        return NODE

    def account(self, need: Need) -> str:
        return self.scope(need.within) or need.job

    def rooms(self, entry: WaiterSummary) -> dict[int, Share]:
        """The share left for the waiter on each card that it could ever be given, by position."""
        need, inherited = entry.need, self.inherited(entry)
        inside, account = self.scope(need.within), self.account(need)
        return {
            at: self.capacity(inside, card.uuid)
            - self.used[account, card.uuid]
            + inherited.get(card.uuid, 0)
            for at, card in enumerate(need.candidates)
            if not self._is_out_of_reach(need, inside, card)
        }

    def _is_out_of_reach(self, need: Need, inside: str, card: Candidate) -> bool:
        is_busy = card.is_busy or (self._loads and need.is_too_busy(self._loads.get(card.uuid, 0)))
        return bool(is_busy or (self._drained and self.is_drained(inside, card.uuid)))

    def capacity(self, inside: str, card: str) -> Share:
        return WHOLE if inside == NODE else self._live[inside].cards.get(card, 0)

    def is_drained(self, inside: str, card: str) -> bool:
        """A running job keeps a drained card, for its children too."""
        return card in self._drained and (inside == NODE or self._live[inside].reserved)

    def inherited(self, entry: WaiterSummary) -> dict[str, Share]:
        """The shares of the leases that the waiter replaces. For all others they stay held."""
        if not entry.need.replaces:
            return {}
        leases = filter(None, map(self._live.get, dict.fromkeys(entry.need.replaces)))
        inside = self.scope(entry.need.within)
        return total(
            e.cards for e in leases if (e.user, self.scope(e.within)) == (entry.user, inside)
        )

    def allowance(self, entry: WaiterSummary) -> int:
        """The most cards that the waiter may get within its user's quota."""
        need = entry.need
        if need.quota is None or self.scope(need.within) != NODE:
            return need.most
        left = need.quota * WHOLE - self._by_user[entry.user] + sum(self.inherited(entry).values())
        if need.parts:
            return need.most if left >= need.smallest else 0
        return min(need.most, left // max(card.share for card in need.candidates))

    def parks(self, entry: WaiterSummary) -> str:
        """Why no free card would help this waiter, or "" if one would.

        Call it in the queue's order: a user's small requests must not pass one at the quota.
        """
        need, inside = entry.need, self.scope(entry.need.within)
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
        if self.allowance(entry) < need.least:
            self._at_quota.add(entry.user)
        elif self.inherited(entry):
            return ""
        return QUOTA if entry.user in self._at_quota else ""
