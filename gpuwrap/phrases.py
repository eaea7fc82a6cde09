"""Counts, durations, lists and names, shortened for messages and screens."""

import re
from collections.abc import Iterable
from itertools import groupby


def runs(labels: Iterable[str]) -> str:
    """Cards' labels, with three or more consecutive numbers as a range: `0-3,6`."""

    def run_of(pair: tuple[int, str]) -> int | str:
        at, label = pair
        return int(label) - at if re.fullmatch("[0-9]{1,4}", label) else label

    parts = []
    for _, group in groupby(enumerate(labels), run_of):
        run = [label for _, label in group]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return few(parts, most=5, separator=",")


def few(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return separator.join(distinct[:most]) + more


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def duration(seconds: float) -> str:
    """A duration in its two largest units: 3h05m."""
    whole = max(int(seconds), 0)
    for unit, size, part, step in ("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1):
        if whole >= size:
            return f"{whole // size}{unit}{whole % size // step:02}{part}"
    return f"{whole}s"


def gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def share(part: float) -> str:
    """Two digits, and never so rounded that it reads as nothing or as a whole card."""
    return "<0.001" if part < 0.001 else f"{min(part, 0.99):.2g}"


def short_name(name: str) -> str:
    """Without Nextflow's prefix, `WORKFLOW:SUBWORKFLOW:`."""
    return re.sub(r"^([A-Z]\w*:)+(?=\w)", "", name)


def process_name(task: str) -> str:
    """The process, rule or step of a pipeline's task: its name without a tag or a number."""
    return task.partition(" (")[0] or task
