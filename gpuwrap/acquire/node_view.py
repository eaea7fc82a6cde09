"""What a launch knows about the node, and which cards it asks the driver about."""

import math
import os
import time
from collections.abc import Iterable, Sequence

from gpuwrap.acquire.resolution import resolve, resolve_again
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import Want
from gpuwrap.errors import Refusal, Unavailable
from gpuwrap.gpus import probe
from gpuwrap.gpus.device import Device, Node, Use
from gpuwrap.gpus.pool import Pool
from gpuwrap.ledger import lock, strangers
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.ledger.strangers import GpuProcess
from gpuwrap.placement.matching import EmptyPool
from gpuwrap.placement.need import Need, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.settings import intervals
from gpuwrap.system import processes


class NodeView:
    """Raises `Impossible`, at first or on a check, if the wants can never be met."""

    def __init__(self, wants: Sequence[Want], waiting: Waiting) -> None:
        """Ask the driver about the cards that we are likely to get. A dry run asks about all."""
        self._wants, self._waiting = wants, waiting
        self._settings, self._state = waiting.settings, waiting.state
        self._cache = CardCache(waiting.state, self._settings.environment, waiting.deadline)
        self._seen = _SeenProcesses()
        self._failing_since: float | None = None
        self._has_waited = False
        self.is_fresh = True
        """Whether the driver has been asked anything since the last pause."""
        node = (
            self._cache.discover(topology=True) if self._settings.dry_run else self._first_check()
        )
        self.resolution = resolve(wants, node, self._note_processes(node))
        self._changed_at = -math.inf
        """When a card last failed or recovered."""
        if any(each.may_recover for each in node.devices):
            self._changed_at = self._asked_at

    @property
    def need(self) -> Need:
        return self.resolution.need

    @property
    def gpu_processes(self) -> list[GpuProcess]:
        return self._seen.gpu_processes

    def is_due(self, *, is_first: bool) -> bool:
        """Whether to check the cards' health. It is sooner after a change, which may be brief."""
        pause = min(intervals.CARD_CHECK, self._asked_at - self._changed_at)
        is_wanted = is_first or any(each.may_recover for each in self.resolution.pool.devices)
        return is_wanted and time.monotonic() - self._asked_at > pause

    def unchecked(self, cards: Iterable[str]) -> list[str]:
        """Those of `cards` that may not be granted before a `check`, the longest unseen first."""
        return self._seen.outdated(cards) if self.resolution.node.vendors else []

    def check(self, cards: Iterable[str]) -> None:
        """Ask the driver about these cards, or, if none is given, about those with a fault."""
        old, pool = self.resolution.node, self.resolution.pool
        asked = pool.pick(tuple(cards)) or _faulty(pool, old)
        node = self._cache.check(old, asked) if old.vendors else old
        if gone := set(old.vendors) - set(node.vendors):
            raise Unavailable(f"{min(gone)}'s GPU driver is no longer loaded", "Load it again.")
        try:
            updated = resolve_again(self.resolution, node, self._note_processes(node))
        except Refusal:
            self._outlast_faults(node)
            raise
        if updated.need.least < self.need.least:  # A request for all would now get fewer.
            self._outlast_faults(node)
        self.resolution, self._failing_since, self.is_fresh = updated, None, True
        if not node.has_same_cards(old):
            self._changed_at = self._asked_at

    def note_wait(self) -> None:
        """Distrust what the driver has said: during a pause, cards fail and strangers move."""
        self._has_waited, self.is_fresh = True, False
        self._seen.outdate()

    def _first_check(self) -> Node:
        """Have the driver confirm the cached node, on the cards that we are likely to get."""

        def meanwhile() -> None:
            lock.load()
            self._waiting.listen()  # The first answer can take seconds.

        if known := self._cache.load():
            self._seen.presume(known.uses)
        node = self._cache.check(known, self._likely(known) if known else (), meanwhile)
        is_whole = all(each.uuid in node.uses for each in node.devices)
        if is_whole or (known and node.has_same_cards(known)):
            return node
        # Another launch has just cached the node. The driver has told us of only a few cards.
        is_in_doubt = self._likely(node) == node.devices
        return self._cache.check(node, node.devices) if is_in_doubt else node

    def _likely(self, node: Node) -> tuple[Device, ...]:
        """The cards to ask about: all of them, if we would refuse or cut a list short."""
        snapshot = read_snapshot(self._state, queue=False)
        try:
            resolution = resolve(self._wants, node, snapshot)
        except Refusal as refusal:
            return () if isinstance(refusal, EmptyPool) and not refusal.details else node.devices
        pool, need = resolution.pool, resolution.need
        if pool.cut:
            return node.devices
        caller = self._waiting.caller
        me = [WaiterSummary("me", need._replace(quota=None), caller.user, groups=caller.groups)]
        held, drains, now = snapshot.held, snapshot.drains, time.time_ns()
        loads = strangers.loads(self.gpu_processes)
        plans = (Plan(held, me, each, drains, now, snapshot.ties) for each in (loads, {}))
        cards = next(filter(None, (plan.cards("me") for plan in plans)), None)
        if not cards:  # A waiter needs these imports itself, so its child need not repeat them.
            probe.load()
        likely = pool.pick(tuple(cards or need.uuids[:1]))
        return (*likely, *(_faulty(pool, node) or _outside(likely[0], pool, node)))

    def _note_processes(self, node: Node) -> Snapshot:
        """Note who computes on the cards that the driver has just been asked about."""
        snapshot = read_snapshot(self._state, queue=False)
        self._asked_at = time.monotonic()
        if (news := self._seen.update(node.uses, snapshot.leases)) and not self._settings.dry_run:
            self._cache.note_strangers(news)
        return snapshot

    def _outlast_faults(self, node: Node) -> None:
        """Raise `Unavailable`, which a waiter outlasts, while failed cards may still recover."""
        faults = [f"GPU {d.label} fails: {d.fault}" for d in node.devices if d.may_recover]
        faults += [] if node.devices else ["the driver shows no GPU"]
        if not (faults and self._has_waited):
            return
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since < intervals.CARD_FAULT_LIMIT:
            self._seen.outdate()
            raise Unavailable(faults[0], "Check that `nvidia-smi` works here.")


class _SeenProcesses:
    """Who this launch has seen computing on each card, and when."""

    def __init__(self) -> None:
        self.gpu_processes: list[GpuProcess] = []
        self._current: set[str] = set()
        """The cards that the driver has been asked about since the last pause."""
        self._times: dict[str, float] = {}
        self._saved: dict[str, list[Use]] = {}

    def presume(self, saved: dict[str, list[Use]]) -> None:
        """Assume that the strangers that earlier launches saw are still there, if they run."""
        self._saved = dict(saved)
        self.gpu_processes = [each for each in strangers.identify(saved, []) if each.name]

    def update(self, uses: dict[str, list[Use]], leases: list[Lease]) -> dict[str, list[Use]]:
        """Note the driver's answer. Returns the strangers of each card whose cached ones differ."""
        found = strangers.identify(uses, leases)
        self.gpu_processes = [each for each in self.gpu_processes if each.card not in uses] + found
        self._current |= uses.keys()
        self._times |= dict.fromkeys(uses, time.monotonic())

        known = {(each.card, each.pid) for each in found if each.name and not each.owners}
        seen = {card: [use for use in uses[card] if (card, use[0]) in known] for card in uses}
        news = {
            card: listed for card, listed in seen.items() if listed != self._saved.get(card, [])
        }
        self._saved |= news
        return news

    def outdate(self) -> None:
        """Keep only the strangers that may still be there, until the driver is asked again."""
        self._current.clear()
        self.gpu_processes = [
            each for each in self.gpu_processes if not each.owners and _may_run(each)
        ]

    def outdated(self, cards: Iterable[str]) -> list[str]:
        """Those of `cards` not asked about since the last pause, the longest unseen first."""
        stale = [card for card in cards if card not in self._current]
        return sorted(stale, key=lambda card: self._times.get(card, 0))


def _may_run(stranger: GpuProcess) -> bool:
    found = processes.stat(stranger.pid)
    return not stranger.name or bool(found and found.life.alive)


def _faulty(pool: Pool, node: Node) -> list[Device]:
    """The pool's faulty cards. If one of them cannot be identified, all of the node's."""
    if any(each.number is None for each in pool.devices if each.fault):
        return [each for each in node.devices if each.fault]
    return [each for each in pool.devices if each.fault]


def _outside(card: Device, pool: Pool, node: Node) -> list[Device]:
    """Pick one card outside the pool that is numbered before `card`, to check that it still works.

    If such a card has failed, CUDA numbers ours differently. Each launch picks by its PID, so that
    together they check them all.
    """
    inside = {each.uuid for each in pool.devices}
    before = [
        d for d in node.devices if (d.number or 0) < (card.ordinal or 0) and d.uuid not in inside
    ]
    return [before[os.getpid() % len(before)]] if before else []
