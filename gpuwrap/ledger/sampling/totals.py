"""Add one sample to what is kept about a card and about each lease on it."""

from gpuwrap.gpus.meter import Reading
from gpuwrap.ledger.measurements import (
    LONGEST_GAP,
    MOST_PARTS,
    UNKNOWN_PART,
    CardUse,
    Usage,
    joined,
)
from gpuwrap.ledger.sampling.portions import Portion


def add_to_card(card: CardUse, reading: Reading, now: int) -> CardUse:
    idle_since = None
    # The utilisation is of the last instant, but the weights are of all the time since last read.
    is_still = reading.utilization == 0 and not reading.weights
    # A MIG slice has no utilisation, so it is idle only while it has no process.
    if is_still or (reading.utilization is None and reading.processes == {}):
        idle_since = now if card.idle_for(now) is None else card.idle_since
    return CardUse(sampled=now, idle_since=idle_since, fault=reading.fault)


def add_to_usage(usage: Usage, portion: Portion, since: int, now: int) -> Usage:
    """Count a portion for the time from the last sample to `now`. The lease began at `since`."""
    start_ms = (max(usage.sampled, now - LONGEST_GAP, since) - since) // 10**6
    end_ms = (now - since) // 10**6
    if end_ms <= start_ms:  # The clock was set back.
        return usage._replace(sampled=now)
    while end_ms > usage.part_ms * MOST_PARTS:
        pairs = (usage.parts[index : index + 2] for index in range(0, len(usage.parts), 2))
        usage = usage._replace(part_ms=usage.part_ms * 2, parts=tuple(map(joined, pairs)))

    parts, length = list(usage.parts), usage.part_ms
    last = (end_ms - 1) // length
    parts += [UNKNOWN_PART] * (last + 1 - len(parts))
    for index in range(start_ms // length, last + 1):
        overlap_ms = min(end_ms, (index + 1) * length) - max(start_ms, index * length)
        known_ms = 0 if portion.utilization is None else overlap_ms
        load = round((portion.utilization or 0) * known_ms)
        parts[index] = joined([parts[index], (portion.memory, load, known_ms)])

    powered_ms = 0 if portion.watts is None else end_ms - start_ms
    return usage._replace(
        sampled=now,
        parts=tuple(parts),
        microjoules=usage.microjoules + round((portion.watts or 0) * 1000 * powered_ms),
        powered_ms=usage.powered_ms + powered_ms,
        crowded_ms=usage.crowded_ms + (end_ms - start_ms if portion.is_crowded else 0),
        last_computed=now if portion.has_computed else usage.last_computed,
        has_unknowns=usage.has_unknowns or portion.memory is None or portion.utilization is None,
    )
