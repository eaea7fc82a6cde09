"""The table with which a pipeline ends: what the tasks of each process held, used and needed.

It is plain text, since it goes into logs as often as to a terminal.
"""

import math
from collections import defaultdict
from copy import copy

from gpuwrap import phrases
from gpuwrap.console import fit
from gpuwrap.jobs import following
from gpuwrap.ledger.ledger import open_ledger
from gpuwrap.reports import figures, history_rows, history_totals
from gpuwrap.reports.history_rows import PastLease
from gpuwrap.settings.units import GIB, MIB

_HEADING = ["PROCESS", "TASKS", "MEAN WAIT", "HELD", "USED", "PEAK", "ENOUGH"]
_LONGEST_NAME = 22
_MOST_ROWS = 30
_MARGIN = 1.25
"""Samples can miss a peak, and the next input may be larger."""


def render(state: str, pipeline_id: str) -> str:
    """The table of one run of `pipeline`, or an empty text if no task had a card."""
    with open_ledger(state) as ledger:
        if not ledger:
            return ""
        following.settle(ledger)
        live = [e for e in ledger.read(queue=False).leases if e.caller.pipeline == pipeline_id]
        with ledger.folder.explained():
            found = history_rows.of_live(ledger.folder, live)
            found += reversed(list(history_rows.search(ledger.folder, pipeline_id)))
    # A task that has ended during the reading is there twice, and its later line wins.
    table = lines(list({each.id: each for each in found}.values()), pipeline_id)
    again = f"To see this again: gpuwrap history {pipeline_id}"
    return "\n".join([*table, again]) if table else ""


def lines(leases: list[PastLease], pipeline_id: str) -> list[str]:
    """The table for those of `leases` that belong to the pipeline. Empty if none had a card."""
    own = [copy(each) for each in leases if each.pipeline == pipeline_id and each.cards]
    if not own:
        return []
    history_totals.count_time(own)  # The tasks count in full, whatever encloses the pipeline.
    processes = _by_process(own)
    totals = {name: history_totals.of(each) for name, each in processes.items()}
    longest = max(total.gpu_hours for total in totals.values())
    decimals = 2 if longest >= 1 else 4
    heaviest = sorted(processes, key=lambda name: -totals[name].held)
    rows = [_row(name, processes[name], totals[name], decimals) for name in heaviest[:_MOST_ROWS]]
    table = _aligned([_HEADING, *rows])
    if len(processes) > _MOST_ROWS:
        table.append(f"and {len(processes) - _MOST_ROWS:,} more, which held less")
    return [*table, *_notes(own)]


def _by_process(leases: list[PastLease]) -> dict[str, list[PastLease]]:
    """Group the leases by process. One inside a task, such as its container, goes with that."""
    names = {each.id: phrases.process_name(each.name) for each in leases}
    processes = defaultdict(list)
    for lease in leases:
        task = next((outer for outer in lease.within if outer in names), lease.id)
        processes[names[task]].append(lease)
    return processes


def _tasks(leases: list[PastLease]) -> list[PastLease]:
    """The leases that are inside none of the others."""
    ids = {each.id for each in leases}
    return [each for each in leases if ids.isdisjoint(each.within)] or leases


def _row(
    name: str, leases: list[PastLease], total: history_totals.Total, decimals: int
) -> list[str]:
    tasks = _tasks(leases)
    peaks = [each.use.peak_memory for each in leases if each.use.peak_memory is not None]
    peak = max(peaks, default=None)
    return [
        fit(phrases.short_name(name), _LONGEST_NAME),
        f"{len(tasks):,}",
        figures.duration(sum(each.waited for each in tasks) / len(tasks)),
        figures.hours(total.gpu_hours, decimals),
        figures.hours(total.used_gpu_hours, decimals),
        figures.memory(peak),
        _enough(tasks, peak),
    ]


def _enough(tasks: list[PastLease], peak: int | None) -> str:
    """The options that would have served every one of these tasks."""
    # A task that showed no memory may have used some between two samples, and one that failed
    # may have stopped short of what it needed.
    if not peak or all(each.has_failed for each in tasks):
        return figures.UNKNOWN
    count = max(len(each.cards) for each in tasks)
    step = GIB if peak * _MARGIN > GIB else 256 * MIB
    size = math.ceil(peak * _MARGIN / step) * step
    card_sizes = [e.requested_memory / min(e.cards.values()) for e in tasks if e.requested_memory]
    if size >= max(card_sizes, default=math.inf):
        return f"-n {count}"
    memory = f"--memory {figures.memory(size)}"
    return memory if count == 1 else f"-n {count} {memory}"


def _aligned(rows: list[list[str]]) -> list[str]:
    """Names and requests go to the left of their columns, and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = []
    for name, *numbers, request in rows:
        cells = (cell.rjust(width) for cell, width in zip(numbers, widths[1:-1], strict=True))
        aligned.append("  ".join([name.ljust(widths[0]), *cells, request]))
    return aligned


def _notes(leases: list[PastLease]) -> list[str]:
    tasks = _tasks(leases)
    notes = ["HELD and USED are GPU-hours. PEAK is the most memory of one task on one GPU."]
    unmeasured = sum(each.use.utilization is None for each in tasks)
    if 0 < unmeasured < len(tasks):
        notes.append(f"USED leaves out {phrases.count(unmeasured, 'task')} with no measurement.")
    packed = [each for each in tasks if each.is_packed and each.has_failed]
    groups = [
        (packed, "packed task", "failed, and packing may be the cause"),
        ([each for each in leases if each.use.is_above_share], "task", "went above the share"),
        ([each for each in leases if each.use.other_cards], "task", "used a GPU with no grant"),
    ]
    for group, noun, what in groups:
        if group:
            names = (fit(phrases.short_name(each.name), 2 * _LONGEST_NAME) for each in group)
            notes.append(f"{phrases.count(len(group), noun)} {what}: {phrases.few(names)}.")
    return notes
