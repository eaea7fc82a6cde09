"""The screen of `gpuwrap status`: the cards, the queue, and notes beneath them."""

import math
import re
from collections.abc import Iterator

from rich.segment import Segment
from rich.text import Text

from gpuwrap import phrases
from gpuwrap.gpus import names
from gpuwrap.gpus.device import Device
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Caller, Drain, Lease, Waiter
from gpuwrap.ledger.snapshot import LeaseStatus
from gpuwrap.ledger.work import Reservation
from gpuwrap.phrases import duration
from gpuwrap.placement.need import Need
from gpuwrap.reports import user_name, wait_reasons
from gpuwrap.reports.status_data import CardStatus, NodeStatus
from gpuwrap.reports.terminal import Column, Screen, text
from gpuwrap.settings.request import NORMAL_PRIORITY, PRIORITIES, WHOLE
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
_WIDE = 110  # From this width there is room for each lease's id, and for a longer memory bar.
_NARROW = 70  # Below this width the model and the memory are left out.
_LONGEST_LABEL = 13
_ROOM_FOR_WHY = 24

_WHO = [
    Column("USER", may_shrink=True),
    Column("PID", "right"),
    Column("JOB", may_shrink=True),
    Column("FOR", "right"),
]
_CARDS = [
    Column("GPU"),
    Column("MODEL", may_shrink=True),
    Column("MEMORY"),
    Column("UTIL", "right"),
    Column("STATE"),
    *_WHO,
    Column("LEASE"),
]
_QUEUE = [Column("QUEUE", "right"), Column("ID"), Column("WANTS", may_shrink=True), *_WHO]

_Row = tuple[list[Text], str]
"""Cells, and a remark to go beneath them."""


def draw(now: NodeStatus) -> Screen:
    screen = Screen()
    screen.say(_heading(now))
    if now.cards:
        _cards(screen, now)
    if any(now.shows(waiter.caller.uid) for waiter in now.snapshot.queue):
        _queue(screen, now)
    screen.gap()
    _notes(screen, now)
    return screen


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


def _cards(screen: Screen, now: NodeStatus) -> None:
    sizes = [_memory_figures(card) for card in now.cards]
    rows: list[_Row] = []
    for card, size in zip(now.cards, sizes, strict=True):
        label = text(card.device.label, "bold")
        label.truncate(_LONGEST_LABEL, overflow="ellipsis")
        memory = _bar(screen, card) + text(f" {size:>{max(map(len, sizes))}}") if size else Text()
        about = [text(_short_model(card.device)), memory]
        facts = [label, *(about if screen.width >= _NARROW else [Text()] * 2), _utilisation(card)]
        for cells, remark in _occupants(now, card, wide=screen.width >= _WIDE):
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
        who = [text(user_name(drain.uid)), Text(), Text(), _age(now, drain.since)]
        yield [_state("drained"), *who], _drain_remark(now, card, drain)
    statuses = [status for status in card.statuses if now.shows(status.lease.caller.uid)]
    strangers = [stranger for stranger in card.strangers if now.shows(stranger.uid)]
    if card.state in ("held", "reserved", "stranger") and not (statuses or strangers):
        yield [_state(card.state)], ""
    for status in statuses:
        yield _lease(now, card, status, wide=wide)
    for stranger in strangers:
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


def _lease(now: NodeStatus, card: CardStatus, status: LeaseStatus, *, wide: bool) -> _Row:
    lease, caller = status.lease, status.lease.caller
    unsure = status.verdict.state is State.UNSURE
    state = _state("unsure" if unsure else "reserved" if lease.is_reservation else "held")
    if (share := lease.cards[card.device.uuid]) < WHOLE:
        state.append(f" {phrases.share(share / WHOLE)}")
    work = lease.work
    if not isinstance(work, Reservation):
        who = _who(caller, status.process.pid, lease.container.name if lease.container else "")
        remark = "; ".join(filter(None, [_time_remark(lease, now.time), _task_remark(caller)]))
    else:
        left = f"{duration((work.until - now.time) / 10**9)} left"
        who = [text(user_name(caller.uid)), Text(), text(left)]
        remark = "" if wide else f"reservation {caller.id}"  # `gpuwrap release` takes this id.
    first_card = next(each for each in now.cards if each.device.uuid in lease.cards)
    cells = [state, *who, _age(now, lease.since), text(caller.id if wide else "", "dim")]
    return cells, remark if card is first_card else ""


def _queue(screen: Screen, now: NodeStatus) -> None:
    def cells(place: int, waiter: Waiter) -> list[Text]:
        who = _who(waiter.caller, waiter.caller.process.pid)
        its_id, wants = text(waiter.id, "dim"), text(_wants(waiter.need))
        return [text(f"#{place}"), its_id, wants, *who, _age(now, waiter.since)]

    # The reason can take several lines, so it is laid out apart from the table.
    every = enumerate(zip(now.snapshot.queue, wait_reasons.of_queue(now), strict=True), start=1)
    queue = [(place, *pair) for place, pair in every if now.shows(pair[0].caller.uid)]
    spare = _ROOM_FOR_WHY + 2 if screen.width >= _WIDE else 0
    heading, *lines = screen.rows(_QUEUE, (cells(place, w) for place, w, _ in queue), spare)
    margin = Segment.get_line_length(heading) + 2 if spare else 7

    def add(line: list[Segment], why: Text) -> None:
        first, *rest = screen.layout(why, margin)
        if spare:  # Beside the row. On a narrow terminal it goes beneath.
            _, beside = Segment.divide(first, [margin - 2, screen.width])
            screen.lines += [line + beside, *rest]
        else:
            screen.lines += [line, first, *rest]

    screen.gap()
    add(heading, text("WHY", "bold"))
    for line, (_, waiter, reason) in zip(lines, queue, strict=True):
        add(line, text(reason.text))
        if remark := _task_remark(waiter.caller):
            screen.say(remark, "dim", indent=7)


def _wants(need: Need) -> str:
    length = f" for {duration(need.time / 10**9)}" if need.time else ""
    level = f", {PRIORITIES[need.priority]}" if need.priority != NORMAL_PRIORITY else ""
    return need.describe() + length + level


def _notes(screen: Screen, now: NodeStatus) -> None:
    if not now.driver_fault:
        screen.say(f"The pool is {now.pool.source}.", "dim")
        if not now.pool.devices and not now.node.vendors:
            screen.say(now.pool.remedy)
    if now.pool.cut:
        screen.say(f"{now.pool.cut}.", "yellow")
    if pairs := now.snapshot.confusable(card.device.uuid for card in now.cards):
        screen.say(f"{names.explain(pairs)}.", "yellow")
    if idle := [card.device.label for card in now.cards if card.idle]:
        screen.say(f"Held but idle: GPU {phrases.runs(idle)}.", "yellow")
    for status in (each for each in now.snapshot.statuses if now.shows(each.lease.caller.uid)):
        lease_id, verdict = status.lease.id, status.verdict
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


def _state(name: str) -> Text:
    return text(name, _STYLES[name])


def _who(caller: Caller, pid: int, container: str = "") -> list[Text]:
    job = phrases.short_name(caller.title(container))
    return [text(user_name(caller.uid)), text(str(pid)), text(job)]


def _time_remark(lease: Lease, now: int) -> str:
    if late := lease.overdue_by(now):
        return f"overdue by {duration(late / 10**9)}"
    return f"expected to end in {duration((lease.due - now) / 10**9)}" if lease.due else ""


def _task_remark(caller: Caller) -> str:
    """A pipeline task's folder, and its full name, which is often too long for the column."""
    return caller.folder and f"{caller.task} in {caller.folder}".lstrip()


def _age(now: NodeStatus, since: int) -> Text:
    return text(duration(now.seconds_since(since)))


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
    length = 12 if screen.width >= _WIDE else 5
    part = min((card.memory_used or 0) / (card.device.memory or 1), 1)
    filled = math.ceil(part * length - 0.05)  # An idle card's few MiB should show no block.
    full, empty = "■·" if screen.unicode else "#."
    colour = "red" if part > 0.9 else "cyan"
    return Text.assemble((full * filled, colour), (empty * (length - filled), "dim"))
