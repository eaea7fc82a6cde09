"""Gather what `gpuwrap status` shows: the cards, who is on them, and who waits."""

import os
import time
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.gpus import pool
from gpuwrap.gpus.device import NO_DRIVER, Device, Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.ledger import crash, recovery, strangers, unleased
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.ledger.records import Drain
from gpuwrap.ledger.snapshot import LeaseStatus, Snapshot
from gpuwrap.ledger.strangers import GpuProcess
from gpuwrap.ledger.unleased import Unleased
from gpuwrap.settings.request import WHOLE, Share
from gpuwrap.settings.values import Settings

STATES = "failed", "drained", "held", "reserved", "stranger", "unknown", "free"


class CardStatus(NamedTuple):
    device: Device
    in_pool: bool
    state: str
    """The first of STATES that is true of the card."""
    held: Share
    """Only the outermost leases count, since a lease inside another takes nothing more."""
    statuses: list[LeaseStatus]
    strangers: list[GpuProcess]
    """Empty unless they use more memory than --busy-above allows."""
    drain: Drain | None
    memory_used: int | None
    utilisation: int | None
    idle: bool


class NodeStatus(NamedTuple):
    time: int
    """When this was gathered, in nanoseconds since the epoch."""
    host: str
    node: Node
    pool: Pool
    snapshot: Snapshot
    cards: list[CardStatus]
    loads: dict[str, float]
    """The memory that strangers use on each card, however little."""
    driver_fault: Refusal | None
    crash: str
    """A sentence about a keeper's recent crash, if there was one."""
    unleased: list[Unleased]
    uid: int | None = None
    """The one user whose jobs are to be listed, if any."""

    def shows(self, uid: int | None) -> bool:
        return self.uid in (None, uid)

    @property
    def faults(self) -> list[Refusal]:
        """What would make a launch fail now."""
        return [*filter(None, [self.driver_fault]), *self.snapshot.damage]

    def seconds_since(self, moment: int) -> float:
        return max(self.time - moment, 0) / 10**9


def read(state: str, settings: Settings, idle_after: float) -> NodeStatus:
    environment, tolerance = settings.environment, settings.tolerance
    try:
        node, fault = CardCache(state, environment).discover(activity=True), None
    except Refusal as refusal:  # Go on: with a broken driver, people most want to see the leases.
        node, fault = NO_DRIVER, refusal
    allowed = Pool((), "unknown") if fault else pool.resolve(node, environment, settings.pool)
    with open_ledger(state) as ledger:
        snapshot = _snapshot(ledger, environment) if ledger else Snapshot.blank()
        containers = unleased.find(ledger, environment) if ledger else []
        crashed = crash.describe(ledger.folder) if ledger else ""
    now = time.time_ns()

    # Also list the leased or drained cards that this caller's driver and pool do not show.
    devices = list(node.devices if node.vendors else allowed.devices)
    mentioned = {*snapshot.drains, *(card for lease in snapshot.leases for card in lease.cards)}
    devices += map(Device, sorted(mentioned - {device.uuid for device in devices}))

    others = strangers.among(strangers.identify(node.uses, snapshot.leases), snapshot.leases)
    loads = strangers.loads(others)
    busy = [each for each in others if tolerance is not None and loads[each.card] > tolerance]
    confusable = snapshot.confusable(device.uuid for device in devices)
    live = {lease.id for lease in snapshot.leases}

    def describe(device: Device) -> CardStatus:
        uuid = device.uuid
        statuses = [status for status in snapshot.statuses if uuid in status.lease.cards]
        leases = [status.lease for status in statuses]
        here = [each for each in busy if each.card == uuid]
        working = any(not lease.is_reservation for lease in leases)
        unknown = snapshot.damage or uuid in confusable
        facts = device.fault, uuid in snapshot.drains, working, leases, here, unknown, True
        settled = bool(leases) and now - max(each.since for each in leases) >= idle_after * 10**9
        held = sum(lease.cards[uuid] for lease in leases if live.isdisjoint(lease.within))
        return CardStatus(
            device,
            device in allowed.devices,
            next(name for name, fact in zip(STATES, facts, strict=True) if fact),
            # A project's services may each hold the whole card, and so may the containers that
            # outlive the job that started them.
            min(held, WHOLE) if any(lease.borrows or lease.project for lease in leases) else held,
            statuses,
            here,
            snapshot.drains.get(uuid),
            *node.activity.get(uuid, (None, None)),
            idle=settled and _is_idle(node, uuid),
        )

    host, cards = os.uname().nodename, list(map(describe, devices))
    return NodeStatus(now, host, node, allowed, snapshot, cards, loads, fault, crashed, containers)


def _snapshot(ledger: Ledger, environment: dict[str, str]) -> Snapshot:
    snapshot = ledger.read_for_report()
    remaining = recovery.investigate(ledger, snapshot.statuses, environment)
    if len(remaining) < len(snapshot.statuses):
        ledger.try_sweep()  # Remove the ended leases: perhaps only this user can ask their runtime.
    return snapshot._replace(statuses=remaining)


def _is_idle(node: Node, uuid: str) -> bool:
    """The driver gives no utilisation for a MIG slice, so one is idle if it has no process."""
    used, utilisation = node.activity.get(uuid, (None, None))
    if utilisation is None:
        return used is not None and not node.uses.get(uuid)
    return utilisation == 0
