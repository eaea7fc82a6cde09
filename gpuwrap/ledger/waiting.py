"""Take a place in the queue, sleep until woken, and leave with a lease."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from gpuwrap import placement
from gpuwrap.console import Console, gpus
from gpuwrap.containers.model import Container
from gpuwrap.errors import OutOfTime
from gpuwrap.ledger import bell, recovery
from gpuwrap.ledger.book import Holding, Ledger, Page, bell_name
from gpuwrap.ledger.records import Caller, Lease, Waiter
from gpuwrap.placement import Need
from gpuwrap.system.processes import user_name
from gpuwrap.system.watch import wait_for_events

# Bells do the waking. Looking again unprompted covers only what rings none, such as a keeper's
# death, so those further back do it less often.
_RECHECK_SECONDS = 2
_LONGEST_SLEEP = 60


class Hold(NamedTuple):
    lease: Lease
    bell: int
    """For the keeper to inherit."""


class Ticket:
    """One caller's way through the queue."""

    def __init__(
        self,
        ledger: Ledger,
        caller: Caller,
        need: Need,
        container: Callable[[], Container | None],
        environment: dict[str, str],
        console: Console,
    ) -> None:
        self._ledger = ledger
        self._container = container
        self._environment = environment
        self._console = console
        self._waiter = Waiter(caller, need, turn=0, since=0)
        self._bell: int | None = None

    def wait(self, deadline: float) -> Hold:
        """Return a lease, or raise if there is none by `deadline` on the monotonic clock."""
        said: list[str] = []
        rung = True
        while time.monotonic() < deadline:
            outcome = self._attempt(deadline, stay=True)
            if isinstance(outcome, Hold):
                return outcome
            # A living keeper is quicker than we are, unless its silence is what woke us.
            doubts = [each for each in self._in_the_way(outcome) if not (each.kept and rung)]
            if len(recovery.investigate(self._ledger, doubts, self._environment)) < len(doubts):
                continue
            news = "damage" if outcome.damage else "wait"
            if news not in said:
                said.append(news)
                self._announce(outcome)
            rung = self._sleep(outcome, deadline)
        return self._last_try(deadline)

    def _last_try(self, deadline: float) -> Hold:
        """Before giving up, make sure that nothing in the way has only just ended."""
        outcome = self._attempt(deadline, stay=self._bell is not None)
        if isinstance(outcome, Page):
            doubts = self._in_the_way(outcome)
            remaining = recovery.investigate(self._ledger, doubts, self._environment)
            if len(remaining) == len(doubts):
                recovery.await_keepers(self._ledger, remaining)
            outcome = self._attempt(deadline, stay=False)
        if isinstance(outcome, Hold):
            return outcome
        if outcome.damage:
            raise outcome.damage[0]
        wanted = gpus(self._waiter.need.size)
        raise OutOfTime(f"could not get {wanted} in time: {self._obstacles(outcome)}")

    def _attempt(self, deadline: float, *, stay: bool) -> Hold | Page:
        """Take a lease if it is our turn. Otherwise stay in the queue, or out of it."""
        ledger = self._ledger
        container = self._container()  # Afresh: a daemon can stop during a long wait.
        with ledger.locked(deadline, self._console.note):
            page = ledger.sweep()
            if page.damage and self._bell is None:
                raise page.damage[0]
            listed = self._waiter in page.queue
            if not listed:
                self._take_place(page)
            if cards := page.plan().get(self._waiter.caller.id):
                caller, need, turn, _ = self._waiter
                lease = Lease(caller, cards, need.within, turn, time.time_ns(), container)
                try:
                    hold = Hold(lease, ledger.add(lease))
                finally:
                    self._leave()
                ledger.wake(page)
                return hold
            if not stay:
                self._leave()
                page.queue.remove(self._waiter)
            elif not listed:
                self._leave()
                self._bell = ledger.add(self._waiter)
            ledger.wake(page)
            return page

    def _take_place(self, page: Page) -> None:
        me = self._waiter
        if not me.since:
            rivals = self._rivals(page)
            turn = placement.next_turn(
                served=[holding.lease.turn for holding in self._in_the_way(page)],
                waiting=[rival.turn for rival in rivals],
                own=[rival.turn for rival in rivals if rival.caller.uid == me.caller.uid],
            )
            me = self._waiter = me._replace(turn=turn, since=time.time_ns())
        others = [waiter for waiter in page.queue if waiter.caller.id != me.caller.id]
        page.queue[:] = sorted([*others, me], key=lambda waiter: waiter.place)

    def _leave(self) -> None:
        if self._bell is not None:
            self._ledger.remove(self._waiter)
            os.close(self._bell)
            self._bell = None

    def _sleep(self, page: Page, deadline: float) -> bool:
        """Sleep until rung, or until the one just ahead for any of our cards leaves the queue."""
        assert self._bell is not None
        ahead = self._ahead(page)
        nearest = {card: waiter for waiter in ahead for card in waiter.need.candidates}
        watched = {nearest[card] for card in self._waiter.need.candidates if card in nearest}
        with self._ledger.folder.explained():
            reached = [bell.reach(self._ledger.folder, bell_name(waiter)) for waiter in watched]
        ends = [end for end in reached if end is not None]
        seconds = min(_RECHECK_SECONDS * (1 + len(ahead)), _LONGEST_SLEEP)
        seconds_left = min(seconds, deadline - time.monotonic())
        rung = None in reached or wait_for_events([self._bell, *ends], seconds_left)
        bell.silence(self._bell)
        for end in ends:
            os.close(end)
        return rung

    def _in_the_way(self, page: Page) -> list[Holding]:
        need = self._waiter.need
        return [
            holding
            for holding in page.holdings
            if need.competes_for(holding.lease.cards) and holding.lease.caller.id not in need.within
        ]

    def _rivals(self, page: Page) -> list[Waiter]:
        need = self._waiter.need
        return [
            waiter
            for waiter in page.contenders
            if waiter.need.within == need.within and need.competes_for(waiter.need.candidates)
        ]

    def _ahead(self, page: Page) -> list[Waiter]:
        return [rival for rival in self._rivals(page) if rival.place < self._waiter.place]

    def _announce(self, page: Page) -> None:
        if page.damage:
            self._console.note(*page.damage[0].lines)
        else:
            wanted = gpus(self._waiter.need.size)
            self._console.note(f"waiting for {wanted}: {self._obstacles(page)}")

    def _obstacles(self, page: Page) -> str:
        callers = [holding.lease.caller for holding in self._in_the_way(page)]
        holders = [f"{user_name(c.uid)} ({c.program}, PID {c.process.pid})" for c in callers[:3]]
        more = f" and {len(callers) - 3} more" if len(callers) > 3 else ""
        parts = [f"held by {', '.join(holders)}{more}"] if holders else []
        if ahead := len(self._ahead(page)):
            parts.append(f"{ahead} ahead in the queue")
        return "; ".join(parts) or "see `gpuwrap status`"
