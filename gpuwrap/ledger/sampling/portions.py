"""Divide one reading of a card among the leases on it.

A lease includes the leases inside it. A sole holder gets whatever cannot be seen. Where a figure
could be one job's or another's, it is unknown for both.
"""

from typing import NamedTuple

from gpuwrap.gpus.meter import Reading
from gpuwrap.ledger import strangers
from gpuwrap.ledger.records import Lease
from gpuwrap.ledger.sampling.owners import Owner

_SATURATED = 99


class Portion(NamedTuple):
    """One lease's part of a reading. None means unknown."""

    memory: int | None = None
    utilization: float | None = None
    watts: float | None = None
    has_computed: bool = False
    is_crowded: bool = False
    """Whether it shared a card that had no time to spare, and so may have wanted more."""


def pids_in(reading: Reading) -> set[int]:
    """The processes whose owners `divide` needs. With no list, PID 0 stands for them all."""
    return {0} if reading.processes is None else set(reading.processes)


def divide(
    reading: Reading, card: str, holders: list[Lease], owners: dict[int, Owner]
) -> dict[str, Portion]:
    """The portion of each holder, by its id."""
    jobs = {pid: owner for pid, owner in owners.items() if owner.is_job}
    own, in_doubt = _assign(holders, jobs)
    granted = sum(lease.cards[card] for lease in _outermost(holders))
    portions = {}
    for lease in holders:
        pids = own[lease.id]
        is_certain = lease.id not in in_doubt
        part = _part_of_the_work(reading, pids, set(jobs)) if is_certain else None
        utilization = _utilization(reading.utilization, part)
        # Power goes by the work. If there is none, or it cannot be divided, it goes by the grants.
        if part is not None and reading.utilization:
            part_of_power = part
        else:
            part_of_power = min(lease.cards[card] / max(granted, 1), 1)
        portions[lease.id] = Portion(
            memory=_memory(reading, pids, set(jobs)) if is_certain else None,
            utilization=utilization,
            watts=None if reading.watts is None else reading.watts * part_of_power,
            has_computed=bool(utilization) or not pids.isdisjoint(reading.weights),
            is_crowded=(reading.utilization or 0) >= _SATURATED and (part or 1) < 1,
        )
    return portions


def _assign(holders: list[Lease], jobs: dict[int, Owner]) -> tuple[dict[str, set[int]], set[str]]:
    """The PIDs of each holder, and the holders that may have others."""
    own: dict[str, set[int]] = {lease.id: set() for lease in holders}
    in_doubt: set[str] = set()
    for pid, owner in jobs.items():
        leases = [lease for lease in holders if lease.id in owner.leases]
        if len(_outermost(leases)) > 1:  # One program holds several leases on the card.
            in_doubt |= owner.leases
        for lease_id in _with_enclosing(leases) & own.keys():
            own[lease_id].add(pid)

    unclaimed = {pid: each for pid, each in jobs.items() if not (each.leases or each.visitor)}
    if not unclaimed:
        return own, in_doubt
    hidden = [lease for lease in holders if strangers.cannot_tell(lease)]
    # A job that shows no process of its own may have had a server compute for it.
    suspects = _with_enclosing(hidden) | {lease_id for lease_id in own if not own[lease_id]}
    if len(outermost := _outermost(holders)) == 1:
        sole = outermost[0].id
        if gained := {pid for pid, owner in unclaimed.items() if hidden or not owner.is_seen}:
            own[sole] |= gained
            suspects.discard(sole)
    return own, in_doubt | suspects


def _outermost(leases: list[Lease]) -> list[Lease]:
    ids = {lease.id for lease in leases}
    return [lease for lease in leases if ids.isdisjoint(lease.within)]


def _with_enclosing(leases: list[Lease]) -> set[str]:
    return {lease_id for lease in leases for lease_id in (lease.id, *lease.within)}


def _memory(reading: Reading, pids: set[int], every: set[int]) -> int | None:
    sizes = [(reading.processes or {}).get(pid) for pid in pids]
    if None not in sizes:
        return sum(filter(None, sizes))
    return reading.memory if pids == every else None


def _part_of_the_work(reading: Reading, pids: set[int], every: set[int]) -> float | None:
    """How much of the card's work these processes have done, from 0 to 1."""
    if not pids:
        return 0
    if pids == every:
        return 1
    total = sum(reading.weights.get(pid, 0) for pid in every)
    return sum(reading.weights.get(pid, 0) for pid in pids) / total if total else None


def _utilization(of_card: int | None, part: float | None) -> float | None:
    if not of_card:  # Unknown for all, or zero for all.
        return of_card
    return None if part is None else min(of_card, 100) * part
