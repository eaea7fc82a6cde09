"""The queue on the screen of `gpuwrap status`: who waits for what, and why."""

from collections import defaultdict
from typing import NamedTuple

from rich.segment import Segment
from rich.text import Text

from gpuwrap.ledger.records import Waiter
from gpuwrap.phrases import duration
from gpuwrap.placement.need import Need
from gpuwrap.reports import status_cells, wait_reasons
from gpuwrap.reports.likeness import FEWEST_FOLDED, Likeness
from gpuwrap.reports.status_cells import WHO, WIDE
from gpuwrap.reports.status_data import NodeStatus
from gpuwrap.reports.terminal import Column, Line, Screen, text
from gpuwrap.reports.wait_reasons import Reason
from gpuwrap.settings.request import NORMAL_PRIORITY, PRIORITIES

_COLUMNS = [Column("QUEUE", "right"), Column("ID"), Column("WANTS", may_shrink=True), *WHO]
_ROOM_FOR_WHY = 24
_INDENT = 7


class _Entry(NamedTuple):
    place: int
    waiter: Waiter
    reason: Reason


def draw(screen: Screen, now: NodeStatus) -> bool:
    """Add the queue, if anyone waits. Returns whether a row stands for several jobs."""
    rows = _rows(now)
    if not rows:
        return False
    # The reason can take several lines, so it is laid out apart from the table.
    spare = _ROOM_FOR_WHY + 2 if screen.width >= WIDE else 0
    heading, *lines = screen.rows(_COLUMNS, (_cells(now, row) for row in rows), spare)

    def add(line: Line, why: Text) -> None:
        if spare:
            screen.beside(line, why, Segment.get_line_length(heading) + 2)
        else:
            screen.lines += [line, *screen.layout(why, _INDENT)]

    screen.gap()
    add(heading, text("WHY", "bold"))
    for line, (first, *others) in zip(lines, rows, strict=True):
        add(line, text(first.reason.text))
        if not others and (remark := status_cells.task_remark(first.waiter.caller)):
            screen.say(remark, "dim", indent=_INDENT)
    return any(len(row) > 1 for row in rows)


def _rows(now: NodeStatus) -> list[list[_Entry]]:
    """The waiters of each row. Like ones share a row if they wait for the same, for one cause."""
    groups = defaultdict(list)
    reasons = wait_reasons.of_queue(now)
    for place, (waiter, reason) in enumerate(zip(now.snapshot.queue, reasons, strict=True), 1):
        if now.shows(waiter.caller):
            likeness = Likeness.of(waiter.caller, waiter.caller.title())
            key = likeness, _wants(waiter.need), tuple(waiter.need.uuids), reason.cause
            groups[key].append(_Entry(place=place, waiter=waiter, reason=reason))
    rows: list[list[_Entry]] = []
    for group in groups.values():
        is_folded = len(group) >= FEWEST_FOLDED and now.selected is None
        rows += [group] if is_folded else [[entry] for entry in group]
    return sorted(rows, key=lambda row: row[0].place)


def _cells(now: NodeStatus, row: list[_Entry]) -> list[Text]:
    place, waiter, _ = row[0]
    caller = waiter.caller
    if len(row) == 1:
        places, its_id = f"#{place}", waiter.id
        who = status_cells.who(caller, caller.process.pid, caller.title())
    else:
        places, its_id = f"#{place}-{row[-1].place}", ""
        who = status_cells.several(Likeness.of(caller, caller.title()), len(row))
    age = status_cells.age(now, min(entry.waiter.since for entry in row))
    return [text(places), text(its_id, "dim"), text(_wants(waiter.need)), *who, age]


def _wants(need: Need) -> str:
    length = f" for {duration(need.time / 10**9)}" if need.time else ""
    level = f", {PRIORITIES[need.priority]}" if need.priority != NORMAL_PRIORITY else ""
    return (need.describe() if need.candidates else "no GPU") + length + level
