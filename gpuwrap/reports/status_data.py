"""Gather what `gpuwrap status` shows: the cards, who is on them, and who waits."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.gpus import pool
from gpuwrap.gpus.device import NO_DRIVER, Device, Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.ledger import crash, measurements, recovery, strangers, unleased
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import Ledger, open_ledger, without_folder
from gpuwrap.ledger.records import Caller, Drain, Lease
from gpuwrap.ledger.snapshot import LeaseStatus, Snapshot
from gpuwrap.ledger.strangers import GpuProcess
from gpuwrap.ledger.unleased import Unleased
from gpuwrap.reports import history_rows
from gpuwrap.reports.history_rows import PastLease
from gpuwrap.settings.request import WHOLE, Share
from gpuwrap.settings.values import Settings

STATES = "failed", "drained", "held", "reserved", "stranger", "unknown", "free"


class CardStatus(NamedTuple):
    device: Device
    in_pool: bool
    state: str
    """The first of STATES that is true of the card."""
    held: Share
    statuses: list[LeaseStatus]
    strangers: list[GpuProcess]
    """Empty unless they use more memory than --busy-above allows."""
    drain: Drain | None
    memory_used: int | None
    utilisation: int | None
    idle: bool
    idle_seconds: float | None
    """How long it has been held without computing: 0 if it computes, and None if unknown."""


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
    state: str
    """The state folder."""
    so_far: dict[str, PastLease]
    """By id, the line of the history that each lease would have now, with what it has used."""
    trespassers: dict[int, Lease]
    """By PID, the jobs of those strangers that hold other cards, or none."""
    uid: int | None = None
    """The one user whose jobs are to be listed, if any."""
    selected: frozenset[str] | None = None
    """The ids of the only jobs that are to be listed, if some were selected."""
    ended: tuple[PastLease, ...] = ()
    """Selected jobs that have ended."""

    def shows(self, caller: Caller) -> bool:
        is_selected = self.selected is None or caller.id in self.selected
        return is_selected and self.uid in (None, caller.user)

    def shows_stranger(self, stranger: GpuProcess) -> bool:
        if lease := self.trespassers.get(stranger.pid):
            return self.shows(lease.caller)
        return self.selected is None and self.uid in (None, stranger.uid)

    @property
    def devices(self) -> list[Device]:
        return [card.device for card in self.cards]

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
    containers, crashed = [], ""
    so_far: dict[str, PastLease] = {}
    idle_times: dict[str, int] = {}
    with open_ledger(state) as ledger:
        if ledger:
            snapshot = _snapshot(ledger, environment)
            if not snapshot.damage:  # A container's lease may be the damaged one.
                containers = unleased.find(ledger, environment)
            crashed = crash.describe(ledger.folder)
            with ledger.folder.explained():
                so_far = {e.id: e for e in history_rows.of_live(ledger.folder, snapshot.leases)}
                idle_times = _idle_times(ledger.folder, snapshot.leases)
        else:
            snapshot = without_folder(state)

    others = strangers.among(strangers.identify(node.uses, snapshot.leases), snapshot.leases)
    loads = strangers.loads(others)
    busy = [each for each in others if tolerance is not None and loads[each.card] > tolerance]
    trespassers = _trespassers(others, snapshot.leases, so_far)
    devices = _devices(node.devices if node.vendors else allowed.devices, snapshot)
    confusable = snapshot.confusable(device.uuid for device, _ in devices)

    def describe(device: Device, as_discovered: Device) -> CardStatus:
        uuid = device.uuid
        statuses = [status for status in snapshot.statuses if uuid in status.lease.cards]
        leases = [status.lease for status in statuses]
        here = [each for each in busy if each.card == uuid]
        working = any(not lease.is_reservation for lease in leases)
        unknown = snapshot.damage or uuid in confusable
        facts = device.fault, uuid in snapshot.drains, working, leases, here, unknown, True
        memory_used, utilisation = node.activity.get(uuid, (None, None))
        is_idle_now = bool(leases) and _is_idle(node, uuid)
        if is_idle_now:
            idle_seconds = idle_times[uuid] / 10**9 if uuid in idle_times else None
        else:
            idle_seconds = 0 if leases and utilisation else None
        return CardStatus(
            device=device,
            in_pool=as_discovered in allowed.devices,
            state=next(name for name, fact in zip(STATES, facts, strict=True) if fact),
            held=held_part(leases, uuid),
            statuses=statuses,
            strangers=here,
            drain=snapshot.drains.get(uuid),
            memory_used=memory_used,
            utilisation=utilisation,
            idle=is_idle_now and (idle_seconds or 0) >= idle_after,
            idle_seconds=idle_seconds,
        )

    return NodeStatus(
        time=time.time_ns(),
        host=os.uname().nodename,
        node=node,
        pool=allowed,
        snapshot=snapshot,
        cards=[describe(*pair) for pair in devices],
        loads=loads,
        driver_fault=fault,
        crash=crashed,
        unleased=containers,
        state=state,
        so_far=so_far,
        trespassers=trespassers,
    )


def held_part(leases: Iterable[Lease], card: str) -> Share:
    """How much of a card these leases hold between them.

    A job takes nothing more inside another job, or on what is reserved.
    """
    here = [lease for lease in leases if card in lease.cards]
    jobs = [lease for lease in here if not lease.is_reservation]
    ids = {lease.id for lease in jobs}
    reserved: Counter[int] = Counter()
    working: Counter[int] = Counter()
    for lease in here:
        if lease.is_reservation:
            reserved[lease.caller.user] += lease.cards[card]
        elif ids.isdisjoint(lease.within):
            working[lease.caller.user] += lease.cards[card]
    held = (reserved | working).total()  # For each user, the larger of the two.
    # A project's services may each hold the whole card, and so may the containers that outlive
    # the job that started them, or a group's reservation and its members' jobs.
    may_overlap = reserved or any(lease.borrows or lease.project for lease in jobs)
    return min(held, WHOLE) if may_overlap else held


def _devices(discovered: Iterable[Device], snapshot: Snapshot) -> list[tuple[Device, Device]]:
    """Each card to be listed, beside what the driver or the pool gave for it.

    A card that has failed may no longer tell its UUID, which a lease or a drain then supplies.
    Leased and drained cards that this caller cannot see come last.
    """
    discovered = list(discovered)
    labels = {card: lease.labels.get(card, "") for lease in snapshot.leases for card in lease.cards}
    labels |= {drain.card: drain.label for drain in snapshot.drains.values() if drain.label}
    missing = sorted({*snapshot.drains, *labels} - {device.uuid for device in discovered})
    found = []
    for device in discovered:
        known_as = []
        for card in missing if device.fault else []:
            parent, _, slot = labels.get(card, "").rpartition(":")
            if labels.get(card) == device.label and not device.uuid:
                known_as.append(device._replace(uuid=card))
            elif parent == device.label and re.fullmatch("[0-9]{1,4}", slot):
                known_as.append(device._replace(uuid=card, slot=int(slot)))
        missing = [card for card in missing if card not in {each.uuid for each in known_as}]
        found += [(each, device) for each in known_as or [device]]
    return found + [(Device(card), Device(card)) for card in missing]


def _trespassers(
    others: list[GpuProcess], leases: list[Lease], so_far: dict[str, PastLease]
) -> dict[int, Lease]:
    """Find the jobs that strangers belong to, and add those strangers' cards to `so_far`."""
    found = {}
    for stranger in others:
        if lease := strangers.lease_of(stranger, leases):
            found[stranger.pid] = lease
            if job := so_far.get(lease.id):
                cards = tuple(sorted({*job.use.other_cards, stranger.card}))
                job.use = job.use._replace(other_cards=cards)
    return found


def _idle_times(folder: Folder, leases: list[Lease]) -> dict[str, int]:
    """The nanoseconds for which each held card has not computed, where that is known."""
    now, found = time.time_ns(), {}
    for card in {card for lease in leases for card in lease.cards}:
        here = [lease for lease in leases if card in lease.cards]
        held_since = min(lease.since for lease in here)
        if all(lease.is_reservation for lease in here):
            # Nobody samples a card that has no job, so it counts as idle since its last one.
            past = history_rows.search(folder, card, since=held_since // 10**6)
            last = next((job for job in past if card in job.cards and job.kind == "job"), None)
            found[card] = max(now - (last.ended * 10**6 if last else held_since), 0)
        else:
            use = measurements.of_card(folder, card)
            if (idle := use.idle_for(now)) is not None:
                found[card] = max(min(idle, now - held_since), 0)
            elif use.sampled and now - use.sampled <= measurements.LONGEST_GAP:
                found[card] = 0  # The latest sample found it busy.
    return found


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
