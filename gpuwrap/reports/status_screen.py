"""The screen of `gpuwrap status`: the cards, the jobs, the queue, plans and notes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from gpuwrap import phrases
from gpuwrap.acquire import outlook
from gpuwrap.gpus import names
from gpuwrap.gpus.device import Device
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Drain, Lease
from gpuwrap.ledger.snapshot import LeaseStatus
from gpuwrap.ledger.work import Reservation
from gpuwrap.phrases import duration
from gpuwrap.reports import (
    figures,
    incidents,
    plans,
    status_cells,
    status_jobs,
    status_queue,
    user_name,
)
from gpuwrap.reports.likeness import Likeness
from gpuwrap.reports.plans import Planned
from gpuwrap.reports.status_cells import WHO, WIDE
from gpuwrap.reports.status_data import CardStatus, NodeStatus, held_part
from gpuwrap.reports.terminal import SHORT_ID, Column, Screen, text
from gpuwrap.settings.request import WHOLE, Share
from gpuwrap.settings.units import GIB, show_version

_STYLES = {
    "free": "green",
    "held": "cyan",
    "reserved": "blue",
    "drained": "magenta",
    "stranger": "yellow",
    "unsure": "yellow",
    "unknown": "red",
    "failed": "bold red",
    "not in pool": "dim",
}
_NARROW = 70  # Below this width the model and the memory are left out.
_ROOMY = 100  # Below this width a model that every card has makes way for the jobs' ids.
_LONGEST_LABEL = 13
_MOST_ALIKE = 4  # More like jobs than this on one card share a row.

_CARDS = [
    Column("GPU"),
    Column("MODEL", may_shrink=True),
    Column("MEMORY"),
    Column("UTIL", "right"),
    Column("STATE"),
    *WHO,
    Column("ID"),
]
_PLANS = [
    Column("PLANNED FROM"),
    Column("FOR", "right"),
    Column("GPU", may_shrink=True),
    Column("WHAT", may_shrink=True),
    Column("ID"),
]

_Row = tuple[list[Text], str]
"""Cells, and a remark to go beneath them."""


def draw(now: NodeStatus) -> Screen:
    screen = Screen()
    screen.say(_heading(now))
    model = _common_model(screen, now)
    if now.cards:
        _cards(screen, now, has_models=not model)
    is_tree_folded = status_jobs.draw(screen, now)
    is_queue_folded = status_queue.draw(screen, now)
    screen.table(_PLANS, (_plan(now, plan) for plan in plans.of(now)))
    screen.gap()
    if is_tree_folded or is_queue_folded or any(_folded(now, card) for card in now.cards):
        screen.say("Like jobs share a row. To list each: gpuwrap status --name PATTERN", "dim")
    if model:
        screen.say(f"Each GPU is of the model {model}.", "dim")
    _notes(screen, now)
    return screen


def _common_model(screen: Screen, now: NodeStatus) -> str:
    """The model of all the cards, if the table needs the room of its column."""
    models = {_short_model(card.device) for card in now.cards if card.device.model}
    is_tight = _NARROW <= screen.width < _ROOMY and any(card.statuses for card in now.cards)
    return models.pop() if is_tight and len(models) == 1 else ""


def _heading(now: NodeStatus) -> Text:
    node, pooled = now.node, [card for card in now.cards if card.in_pool]
    free = sum(card.state == "free" for card in pooled)
    facts = [
        pooled and f"{free} of {phrases.count(len(pooled), 'GPU')} free",
        now.snapshot.queue and f"{len(now.snapshot.queue)} waiting",
        node.driver and f"driver {node.driver}",
        node.cuda and f"CUDA {show_version(node.cuda)}",
        pooled and not node.vendors and "stand-ins, with no GPU driver",
    ]
    summary = ", ".join(fact for fact in facts if fact and isinstance(fact, str))
    return Text.assemble(text(now.host, "bold"), text(f"  {summary}"))


def _cards(screen: Screen, now: NodeStatus, *, has_models: bool) -> None:
    sizes = [_memory_figures(card) for card in now.cards]
    rows: list[_Row] = []
    for card, size in zip(now.cards, sizes, strict=True):
        label = text(card.device.label, "bold")
        label.truncate(_LONGEST_LABEL, overflow="ellipsis")
        memory = _bar(screen, card) + text(f" {size:>{max(map(len, sizes))}}") if size else Text()
        about = [text(_short_model(card.device) if has_models else ""), memory]
        facts = [label, *(about if screen.width >= _NARROW else [Text()] * 2), _utilisation(card)]
        for cells, remark in _occupants(now, card, wide=screen.width >= WIDE):
            rows.append(([*facts, *cells], remark))
            facts = [Text()] * len(facts)

    heading, *lines = screen.rows(_CARDS, (cells for cells, _ in rows))
    screen.lines += [[], heading]
    for line, (_, remark) in zip(lines, rows, strict=True):
        screen.lines.append(line)
        if remark:
            screen.say(remark, "dim", indent=5)


def _occupants(now: NodeStatus, card: CardStatus, *, wide: bool) -> Iterator[_Row]:
    """The rows of one card, from the STATE column on."""
    if card.state == "failed":
        yield [_state("failed")], card.device.fault
    if drain := card.drain:
        left = _time_left(now, drain.until) if drain.until else Text()
        who = [text(user_name(drain.uid)), Text(), left, status_cells.age(now, drain.since)]
        yield [_state("drained"), *who], _drain_remark(now, card, drain)
    statuses = [status for status in card.statuses if now.shows(status.lease.caller)]
    strangers = [stranger for stranger in card.strangers if now.shows_stranger(stranger)]
    if card.state in ("held", "reserved", "stranger") and not (statuses or strangers):
        yield [_state(card.state)], ""
    groups = _folded(now, card)
    folded = {status.lease.id for group in groups for status in group}
    for status in statuses:
        if status.lease.id not in folded:
            yield _lease(now, card, status, wide=wide)
    for group in groups:
        yield _like_jobs(now, card, group)
    for stranger in strangers:
        if lease := now.trespassers.get(stranger.pid):
            who = status_cells.who(lease.caller, stranger.pid, lease.name)
            yield [_state("stranger"), *who, Text(), _id(lease, wide=wide)], ""
            continue
        user = "?" if stranger.uid is None else user_name(stranger.uid)
        cells = user, str(stranger.pid or "?"), stranger.name or "(unseen)"
        yield [_state("stranger"), *map(text, cells)], ""
    if card.state in ("free", "unknown"):
        yield [_state(card.state if card.in_pool or card.state == "unknown" else "not in pool")], ""


def _drain_remark(now: NodeStatus, card: CardStatus, drain: Drain) -> str:
    """A reason that several cards were drained for is shown once, beneath the first of them."""
    alike = [each for each in now.cards if each.drain and each.drain.reason == drain.reason]
    if len(alike) == 1 or not drain.reason:
        return drain.reason
    labels = phrases.runs(each.device.label for each in alike)
    return f"GPU {labels}: {drain.reason}" if card is alike[0] else ""


def _folded(now: NodeStatus, card: CardStatus) -> list[list[LeaseStatus]]:
    """The groups of like jobs on a card that share a row."""
    groups = defaultdict(list)
    for status in card.statuses if now.selected is None else []:
        lease = status.lease
        if now.shows(lease.caller) and status.verdict.state is State.BUSY:
            groups[Likeness.of(lease.caller, lease.name)].append(status)
    return [group for group in groups.values() if len(group) > _MOST_ALIKE]


def _like_jobs(now: NodeStatus, card: CardStatus, group: list[LeaseStatus]) -> _Row:
    leases = [status.lease for status in group]
    first = leases[0]
    state = _held("held", held_part(leases, card.device.uuid))
    who = status_cells.several(Likeness.of(first.caller, first.name), len(leases))
    return [state, *who, status_cells.age(now, first.since)], ""


def _lease(now: NodeStatus, card: CardStatus, status: LeaseStatus, *, wide: bool) -> _Row:
    lease, caller = status.lease, status.lease.caller
    unsure = status.verdict.state is State.UNSURE
    name = "unsure" if unsure else "reserved" if lease.is_reservation else "held"
    work = lease.work
    if not isinstance(work, Reservation):
        who = status_cells.who(caller, status.process.pid, lease.name)
        remarks = _time_remark(lease, now.time), status_cells.task_remark(caller)
        remark = "; ".join(filter(None, remarks))
    else:
        who = [text(user_name(caller.user)), Text(), _time_left(now, work.until)]
        remark = "" if lease.group is None else f"reserved for {outlook.holder_of(lease)}"
    first_card = next(each for each in now.cards if each.device.uuid in lease.cards)
    state = _held(name, lease.cards[card.device.uuid])
    cells = [state, *who, status_cells.age(now, lease.since), _id(lease, wide=wide)]
    return cells, remark if card is first_card else ""


def _time_left(now: NodeStatus, until: int) -> Text:
    return text(f"{duration((until - now.time) / 10**9)} left")


def _plan(now: NodeStatus, plan: Planned) -> list[Text]:
    what = f"reserved for {plan.holder}" if plan.holder else "drained"
    return [
        text(figures.date(plan.since // 10**6)),
        text(duration((plan.until - plan.since) / 10**9) if plan.until else ""),
        text(figures.grant(plan.cards, now.devices)),
        text(f"{what}: {plan.reason}" if plan.reason else what),
        text(plan.id, "dim"),
    ]


def _held(state: str, share: Share) -> Text:
    cell = _state(state)
    if share < WHOLE:
        cell.append(f" {phrases.share(share / WHOLE)}")
    return cell


def _id(lease: Lease, *, wide: bool) -> Text:
    return text(lease.id if wide else lease.id[:SHORT_ID], "dim")


def _notes(screen: Screen, now: NodeStatus) -> None:
    if not now.driver_fault:
        screen.say(f"The pool is {now.pool.source}.", "dim")
        if not now.pool.devices and not now.node.vendors:
            screen.say(now.pool.remedy)
    if now.pool.cut:
        screen.say(f"{now.pool.cut}.", "yellow")
    if pairs := now.snapshot.confusable(card.device.uuid for card in now.cards):
        screen.say(f"{names.explain(pairs)}.", "yellow")
    if idle := _idle_cards(now):
        screen.say(f"Held but idle: {idle}.", "yellow")
    for job in now.ended:
        screen.say(f"{job.id} ({job.name}) has ended: {job.ending}. See `gpuwrap history`.")
    for status in (each for each in now.snapshot.statuses if now.shows(each.lease.caller)):
        lease_id, verdict = status.lease.id, status.verdict
        so_far = now.so_far.get(lease_id)
        if so_far and (texts := incidents.describe(so_far, now.devices)):
            screen.say(incidents.sentence(so_far, texts), "yellow")
        if verdict.survivor:
            left = f"{status.survivor_name} (PID {verdict.survivor.pid})"
            screen.say(f"The job of lease {lease_id} has ended, and left {left} running.", "yellow")
            screen.say(f"If nothing that it left needs a GPU: gpuwrap release {lease_id}", indent=2)
        if verdict.state is State.UNSURE:
            screen.say(f"Lease {lease_id} stays held because", "yellow")
            screen.say(f"{verdict.why}.", "yellow", indent=2)
            screen.say(f"If its work is over: gpuwrap release {lease_id}", indent=2)
        elif status.lacks_keeper:
            screen.say(f"Lease {lease_id} has no keeper, so its release may be late.", "yellow")
    for each in now.unleased:
        on = phrases.runs(card.device.label for card in now.cards if card.device.uuid in each.cards)
        screen.say(f"The container {each.name} runs on GPU {on} without a lease.", "yellow")
        screen.say(each.remedy, indent=2)
    if now.crash:
        screen.say(f"A{now.crash[1:]}.", "yellow")


def _idle_cards(now: NodeStatus) -> str:
    """The idle cards with their times. Those whose times read alike are listed together."""
    by_time = defaultdict(list)
    for card in now.cards:
        if card.idle:
            how_long = "" if card.idle_seconds is None else f" for {duration(card.idle_seconds)}"
            by_time[how_long].append(card.device.label)
    return "; ".join(f"GPU {phrases.runs(cards)}{how_long}" for how_long, cards in by_time.items())


def _state(name: str) -> Text:
    return text(name, _STYLES[name])


def _time_remark(lease: Lease, now: int) -> str:
    if late := lease.overdue_by(now):
        return f"overdue by {duration(late / 10**9)}"
    return f"expected to end in {duration((lease.due - now) / 10**9)}" if lease.due else ""


def _utilisation(card: CardStatus) -> Text:
    if card.idle:
        return text("idle", "bold yellow")
    return text("" if card.utilisation is None else f"{card.utilisation}%")


def _short_model(device: Device) -> str:
    """The card's name without its brand, or its memory, which has a column of its own."""
    brands = f"^(({re.escape(device.vendor)}|Tesla|GeForce|Instinct|Radeon) )+"
    name, _, profile = re.sub(brands, "", device.model).partition(" MIG ")
    if profile:
        return f"{re.split('[- ]', name)[0]} {profile}"
    return re.sub(r"[- ][0-9]+GB( HBM\w+)?| Generation", "", name)


def _memory_figures(card: CardStatus) -> str:
    if not card.device.memory:
        return ""
    used = "?" if card.memory_used is None else round(card.memory_used / GIB)
    return f"{used}/{round(card.device.memory / GIB)}G"


def _bar(screen: Screen, card: CardStatus) -> Text:
    length = 12 if screen.width >= WIDE else 5
    part = min((card.memory_used or 0) / (card.device.memory or 1), 1)
    filled = math.ceil(part * length - 0.05)  # An idle card's few MiB should show no block.
    full, empty = "■·" if screen.unicode else "#."
    colour = "red" if part > 0.9 else "cyan"
    return Text.assemble((full * filled, colour), (empty * (length - filled), "dim"))
