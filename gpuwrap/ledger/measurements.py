"""What jobs have used of their cards: one file for each card, and its readers.

`ledger.sampling` writes the files. Reading them takes no lock, and never asks the driver.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.ledger import codec, files
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.records import Lease
from gpuwrap.settings import intervals

FORMAT = 1
MOST_PARTS = 64
LONGEST_GAP = 15 * 10**9
"""A sample stands for the time since the one before, up to this many nanoseconds."""

# A mean counts only if it is known for this much of the run.
_LEAST_COVERAGE = 0.75
_DECODER = codec.Decoder()

Part = tuple[int | None, int, int]
"""One stretch of a run: its peak memory in bytes, the sum of utilisation in percent times
milliseconds, and the milliseconds for which that is known."""
UNKNOWN_PART: Part = (None, 0, 0)


class Usage(NamedTuple):
    """What one lease has used of one card. Times are in nanoseconds since the epoch."""

    sampled: int
    part_ms: int = 1000
    """The length of each of `parts`. It doubles whenever they would be too many."""
    parts: tuple[Part, ...] = ()
    """The run, from the lease's start."""
    microjoules: int = 0
    powered_ms: int = 0
    """The time in which `microjoules` were counted."""
    last_computed: int | None = None
    has_unknowns: bool = False
    """Whether some sample could not tell its memory or utilisation."""
    is_above_share: bool = False
    fault: str = ""
    crowded_ms: int = 0
    """The time in which it shared a card that had no time to spare."""


class CardUse(NamedTuple):
    """A card as it was last sampled. Times are in nanoseconds since the epoch."""

    sampled: int | None = None
    idle_since: int | None = None
    """Every sample from then on has shown the card idle."""
    fault: str = ""
    """The driver's error, if the last sample found the card failed."""

    def idle_for(self, now: int) -> int | None:
        """The nanoseconds for which it has been idle. None if it is busy, or nobody samples it."""
        if self.sampled is None or self.idle_since is None or now - self.sampled > LONGEST_GAP:
            return None
        return max(now - self.idle_since, 0)


class CardFile(NamedTuple):
    """The content of a card's file."""

    card: CardUse = CardUse()
    usages: dict[str, Usage] = {}  # noqa: RUF012 (it is never changed)
    """By the id of each lease on the card."""
    other_cards: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    """By the id of any lease, the cards on which this card's sampler found it with no grant."""


class Measured(NamedTuple):
    """What a job has used. None, or an empty trace, means unknown."""

    peak_memory: int | None = None
    """In bytes, on any one card."""
    utilization: float | None = None
    """The mean over its run and its cards, in percent of a whole card."""
    energy: float | None = None
    """In joules."""
    last_computed: int | None = None
    """In nanoseconds since the epoch. Also None for a job that has never computed."""
    is_above_share: bool = False
    other_cards: tuple[str, ...] = ()
    """The UUIDs of the cards on which it has computed with no grant."""
    card_fault: str = ""
    """The driver's error for a card that has failed under it."""
    memory_trace: str = ""
    """A character for each equal part of the run: 0 to 9 ninths of the peak, or ? for unknown."""
    utilization_trace: str = ""
    """The same, in ninths of 100%."""
    was_crowded: bool = False
    """Whether other jobs filled its card's time for most of its run, so that it may want more."""


def of_lease(folder: Folder, lease: Lease) -> Measured:
    """What a lease that is live, or has just ended, has used so far."""
    now = time.time_ns()
    stored = [_read(folder, files.measurements(card), lease.id) for card in lease.cards]
    usages = [each.usages[lease.id] for each in stored if lease.id in each.usages]
    is_brief = now - lease.since < intervals.FIRST_SAMPLE * 10**9
    noted = Measured(
        last_computed=max((each.last_computed or 0 for each in usages), default=0) or None,
        is_above_share=any(each.is_above_share for each in usages),
        other_cards=() if is_brief else _other_cards(folder, lease),
        card_fault=next((each.fault for each in usages if each.fault), ""),
    )
    if not usages or len(usages) < len(lease.cards):
        return noted

    sampled = min(each.sampled for each in usages)
    # The last sample stands for the rest of the run too, unless the sampling has stopped.
    run_ms = max((sampled if now - sampled <= LONGEST_GAP else now) - lease.since, 0) // 10**6
    peak = _peak(usages)
    watts = _watts(usages, run_ms)
    utilization = _utilization(usages, run_ms)
    columns = _columns(usages, run_ms)
    return noted._replace(
        peak_memory=peak,
        utilization=utilization,
        was_crowded=any(2 * each.crowded_ms > run_ms for each in usages),
        energy=None if watts is None else watts * max(now - lease.since, 0) / 10**9,
        memory_trace="" if peak is None else _memory_trace(columns, peak),
        utilization_trace="" if utilization is None else _utilization_trace(columns),
    )


def of_card(folder: Folder, uuid: str) -> CardUse:
    return _read(folder, files.measurements(uuid), only="").card


def load(folder: Folder, uuid: str) -> CardFile:
    """All of a card's file. It is blank if the file is absent or damaged."""
    return _read(folder, files.measurements(uuid), only=None)


def save(folder: Folder, uuid: str, content: CardFile) -> None:
    """Replace a card's file. Only the card's sampler does, so that takes no lock."""
    fields = {
        "format": FORMAT,
        "card": content.card._asdict(),
        "usages": {lease_id: usage._asdict() for lease_id, usage in content.usages.items()},
        "other_cards": content.other_cards,
    }
    folder.write(files.measurements(uuid), json.dumps(fields, separators=(",", ":")).encode())


def joined(parts: tuple[Part, ...] | list[Part]) -> Part:
    """One part that stands for all of these."""
    memory = max((part[0] for part in parts if part[0] is not None), default=None)
    return memory, sum(part[1] for part in parts), sum(part[2] for part in parts)


def _read(folder: Folder, name: str, only: str | None) -> CardFile:
    """Read a file. Decoding is slow, so `only` leaves out the usage of every other lease."""
    with suppress(OSError, ValueError, RecursionError, Refusal):
        fields: Any = json.loads(folder.read(name, listed=False)[0])
        if isinstance(fields, dict) and fields.get("format") == FORMAT:
            usages = fields.get("usages")
            if only is not None and isinstance(usages, dict):
                fields["usages"] = {only: usages[only]} if only in usages else {}
            content = _DECODER.decode(CardFile, fields)
            if all(map(_is_sound, content.usages.values())):
                return content
    return CardFile()


def _is_sound(usage: Usage) -> bool:
    percents_fit = all(load <= 100 * known_ms for _, load, known_ms in usage.parts)
    return usage.part_ms > 0 and len(usage.parts) <= MOST_PARTS and percents_fit


def _other_cards(folder: Folder, lease: Lease) -> tuple[str, ...]:
    found: set[str] = set()
    with suppress(OSError):
        # `Folder.names` would reset the counts of a reading of the ledger that is under way.
        for name in files.all_measurements(os.listdir(folder.descriptor)):
            found.update(_read(folder, name, only="").other_cards.get(lease.id, ()))
    return tuple(sorted(found - lease.cards.keys()))


# The figures of a lease, from its usage of each card. A figure needs to be known for every card,
# and zero counts only if no sample has left it open.


def _peak(usages: list[Usage]) -> int | None:
    peaks = []
    for usage in usages:
        peak = joined(usage.parts)[0]
        if peak is None or (not peak and usage.has_unknowns):
            return None
        peaks.append(peak)
    return max(peaks)


def _utilization(usages: list[Usage], run_ms: int) -> float | None:
    means = []
    for usage in usages:
        _, load, known_ms = joined(usage.parts)
        if not _covers(known_ms, run_ms) or (not load and usage.has_unknowns):
            return None
        means.append(load / known_ms)
    return sum(means) / len(means)


def _watts(usages: list[Usage], run_ms: int) -> float | None:
    if not all(_covers(each.powered_ms, run_ms) for each in usages):
        return None
    return sum(each.microjoules / each.powered_ms for each in usages) / 1000


def _covers(known_ms: int, run_ms: int) -> bool:
    return known_ms > 0 and known_ms >= run_ms * _LEAST_COVERAGE


# The traces.


def _columns(usages: list[Usage], run_ms: int) -> list[Part]:
    """The run in equal parts, each over all the cards."""
    part_ms = max(each.part_ms for each in usages)
    while run_ms > part_ms * MOST_PARTS:
        part_ms *= 2
    count = max(round(run_ms / part_ms), 1)
    return [joined(list(_parts_in(usages, index, part_ms))) for index in range(count)]


def _parts_in(usages: list[Usage], index: int, part_ms: int) -> Iterator[Part]:
    for usage in usages:
        merged = part_ms // usage.part_ms
        yield from usage.parts[index * merged : (index + 1) * merged]


def _memory_trace(columns: list[Part], peak: int) -> str:
    return "".join("?" if memory is None else _ninths(memory, peak) for memory, _, _ in columns)


def _utilization_trace(columns: list[Part]) -> str:
    return "".join(_ninths(load / ms, 100) if ms else "?" for _, load, ms in columns)


def _ninths(value: float, whole: float) -> str:
    """The nearest digit, except that only nothing at all is 0."""
    return str(max(round(value / whole * 9), 1)) if value else "0"
