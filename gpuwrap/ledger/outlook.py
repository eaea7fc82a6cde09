"""What stands between one waiter and its cards."""

from typing import NamedTuple

from gpuwrap.ledger import strangers
from gpuwrap.ledger.book import Holding, Page
from gpuwrap.ledger.records import Waiter
from gpuwrap.ledger.strangers import Occupant
from gpuwrap.placement import queue
from gpuwrap.system.processes import user_name


class Outlook(NamedTuple):
    page: Page
    me: Waiter
    occupants: list[Occupant]

    @property
    def loads(self) -> dict[str, float]:
        return strangers.loads(strangers.among(self.occupants, self.page.leases))

    @property
    def holdings(self) -> list[Holding]:
        """The leases on our cards, other than those that we run inside."""
        need = self.me.need
        return [
            holding
            for holding in self.page.holdings
            if need.competes_for(holding.lease.cards) and holding.lease.caller.id not in need.within
        ]

    @property
    def strangers(self) -> list[Occupant]:
        """Those that make one of our cards busy."""
        need, loads = self.me.need, self.loads
        busy = {card for card in need.uuids if need.minds(loads.get(card, 0))}
        return [
            each for each in strangers.among(self.occupants, self.page.leases) if each.card in busy
        ]

    @property
    def rivals(self) -> list[Waiter]:
        need = self.me.need
        return [
            waiter
            for waiter in self.page.contenders
            if waiter.need.within == need.within and need.competes_for(waiter.need.uuids)
        ]

    @property
    def ahead(self) -> list[Waiter]:
        return [rival for rival in self.rivals if rival.place < self.me.place]

    @property
    def has_room(self) -> bool:
        """Whether the leases leave enough for us, whatever strangers and the queue may take."""
        held = [lease.held for lease in self.page.leases]
        return bool(queue.plan(held, [("", self.me.need._replace(most=self.me.need.least))], {}))

    def next_turn(self) -> int:
        rivals = self.rivals
        return queue.next_turn(
            served=[holding.lease.turn for holding in self.holdings],
            waiting=[rival.turn for rival in rivals],
            own=[rival.turn for rival in rivals if rival.caller.uid == self.me.caller.uid],
        )

    def describe(self) -> str:
        callers = [holding.lease.caller for holding in self.holdings]
        holders = [f"{user_name(c.uid)} ({c.program}, PID {c.process.pid})" for c in callers]
        unleased = list(dict.fromkeys(stranger.describe() for stranger in self.strangers))
        parts = [
            holders and f"held by {_few(holders)}",
            unleased and f"used without a lease by {_few(unleased)}",
            (ahead := self.ahead) and f"{len(ahead)} ahead in the queue",
        ]
        return "; ".join(part for part in parts if isinstance(part, str)) or "see `gpuwrap status`"


def _few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
