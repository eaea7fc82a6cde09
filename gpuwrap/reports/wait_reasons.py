"""Why each waiter waits: the WHY column of `gpuwrap status`."""

from collections import defaultdict
from typing import NamedTuple

from gpuwrap import phrases
from gpuwrap.acquire import outlook
from gpuwrap.acquire.fairness import Fairness
from gpuwrap.gpus import names
from gpuwrap.ledger.records import Waiter
from gpuwrap.phrases import gpus
from gpuwrap.placement.usage import LIMIT, PLANNED, QUOTA
from gpuwrap.reports import user_name
from gpuwrap.reports.status_data import CardStatus, NodeStatus
from gpuwrap.settings.request import WHOLE, Share

# What can keep a waiter off a card. The first of these that applies to any card is its cause.
_OBSTACLES = {
    "held": "held by {}",
    "stranger": "used without a lease by {}",
    "reserved": "reserved by {}",
    "drained": "drained",
    "failed": "failed",
}
CAUSES = (
    "stopped",
    "damage",
    "after",
    "starting",
    "limit",
    "quota",
    "planned",
    "queue",
    "ambiguous",
    *_OBSTACLES,
)


class Reason(NamedTuple):
    cause: str  # One of CAUSES.
    text: str
    start: int | None = None
    """When the waiter is expected to start, if that can be known."""
    recent_use: float = 0
    """The GPU-seconds that count against its user."""


def of_queue(now: NodeStatus) -> list[Reason]:
    """A reason for each waiter, in one pass over the queue, since hundreds may be waiting."""
    snapshot = now.snapshot
    plan, parked = snapshot.plan(now.loads), snapshot.parked
    starts = snapshot.expected_starts(now.loads)
    # The place of the latest waiter for each card. Each enclosing lease or job has its own queue.
    wanted_by: dict[tuple[object, str], int] = {}
    confusable = snapshot.confusable(card for each in snapshot.queue for card in each.need.uuids)
    fairness, reasons = Fairness(snapshot), []
    for place, waiter in enumerate(snapshot.queue, start=1):
        waiter_id, need = waiter.id, waiter.need
        if waiter_id in snapshot.stopped:
            reason = Reason("stopped", "stopped, so others go first")
        elif waiter.after:
            reason = Reason("after", outlook.awaited(waiter))
        elif snapshot.damage:
            reason = Reason("damage", "a lease is damaged")
        elif waiter_id in plan.grants:
            reason = Reason("starting", "about to start")
        elif parked.get(waiter_id) == LIMIT:
            reason = Reason("limit", outlook.limited(waiter))
        elif not need.candidates:
            reason = Reason("starting", "about to start")
        elif parked.get(waiter_id) == PLANNED:
            reason = Reason(PLANNED, outlook.booked(snapshot, waiter))
        elif parked.get(waiter_id) == QUOTA:
            reason = Reason("quota", f"a user may hold {gpus(need.quota or 0)}")
        elif pairs := {card: confusable[card] for card in need.uuids if card in confusable}:
            reason = Reason("ambiguous", names.explain(pairs))
        else:
            wanted = [(need.within or need.job, uuid) for uuid in need.uuids]
            reason = _blocked(now, waiter, max(wanted_by.get(each, 0) for each in wanted))
            if waiter_id not in parked:
                wanted_by |= dict.fromkeys(wanted, place)
            if claim := plan.kept_from.get(waiter_id):
                reason = Reason("queue", outlook.kept_for(snapshot, claim, waiter))
        start = starts.get(waiter_id)
        parts = (
            reason.text,
            reason.cause != PLANNED and snapshot.has_plans and outlook.booked(snapshot, waiter),
            reason.cause != "starting" and fairness.explain(waiter),
            start and outlook.expected(start),
        )
        text = "; ".join(map(str, filter(None, parts)))
        reasons.append(Reason(reason.cause, text, start, fairness.recent_use(waiter)))
    return reasons


def _blocked(now: NodeStatus, waiter: Waiter, behind: int) -> Reason:
    """`behind` is the place of the nearest earlier waiter that wants the same cards, or 0."""
    labels: dict[str, list[str]] = defaultdict(list)
    users: dict[str, list[str]] = defaultdict(list)
    candidates = {candidate.uuid: candidate for candidate in waiter.need.candidates}
    for card in now.cards:
        if candidate := candidates.get(card.device.uuid):
            kind, whose = _obstacle(now, card, waiter, candidate.share)
            labels[kind].append(card.device.label)
            users[kind] += map(_shortened, whose)

    kinds = [kind for kind in _OBSTACLES if kind in labels]
    parts = [f"behind #{behind}"] if behind else []
    if len(candidates) - sum(len(labels[kind]) for kind in kinds) >= waiter.need.least:
        return Reason("queue", parts[0] if parts else "behind those about to start")
    for kind in kinds:
        what = _OBSTACLES[kind].format(phrases.few(users[kind]))
        parts.append(f"GPU {phrases.runs(labels[kind])} {what}")
    return Reason(kinds[0], "; ".join(parts))


def _obstacle(
    now: NodeStatus, card: CardStatus, waiter: Waiter, share: Share
) -> tuple[str, list[str]]:
    """What keeps the waiter off one card, if anything does, and the users responsible."""
    need, uuid = waiter.need, card.device.uuid
    if card.state in ("failed", "drained"):
        return card.state, []
    leases = [each.lease for each in card.statuses if not need.ignores(each.lease.job)]
    reservations = [lease for lease in leases if lease.is_reservation]
    me = waiter.caller
    if others := [
        e for e in reservations if need.reserves or not e.summary.admits(me.user, me.groups)
    ]:
        return "reserved", list(map(outlook.holder_of, others))

    # The leases that enclose the waiter are its to divide.
    outer = [each for each in leases if each.id in need.within and each not in reservations]
    rivals = [lease for lease in leases if lease not in (*outer, *reservations)]
    ids = {lease.id for lease in rivals}
    taken = sum(lease.cards[uuid] for lease in rivals if ids.isdisjoint(lease.within))
    capacity = min((lease.cards[uuid] for lease in outer), default=WHOLE)
    is_kept_apart = any(e.caller.user != me.user and (e.is_packed or me.kind) for e in rivals)
    if rivals and (taken + share > capacity or is_kept_apart):
        return "held", [user_name(lease.caller.user) for lease in rivals]
    if need.is_too_busy(uuid, now.loads.get(uuid, 0)):
        uids = [each.uid for each in card.strangers] or [None]
        return "stranger", ["someone" if uid is None else user_name(uid) for uid in uids]
    return "", []


def _shortened(name: str) -> str:
    """A directory service can have very long user names, which would swamp a sentence."""
    return name if len(name) <= 24 else name[:21] + "..."
