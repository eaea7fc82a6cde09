"""Replay a trace of jobs through gpuwrap's own placement, on a simulated clock.

TRACE is a CSV file with the columns arrival_s, run_s and gpus, where gpus is as -n takes it, or
the output of `gpuwrap history --csv` or `--json`. It may also have the columns user, and time_s
for the run time that a job stated.
"""

import argparse
import csv
import heapq
import io
import json
import sys
from collections import defaultdict, deque
from datetime import datetime
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that a bare checkout will do.

from gpuwrap.console import printable
from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import NVIDIA, Device, Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.placement import fair
from gpuwrap.placement.fair import Ticket
from gpuwrap.placement.matching import Match
from gpuwrap.placement.need import MOST_CARDS, LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.placement.standing import Standings
from gpuwrap.settings.request import WHOLE, Criteria, Share, parse_count

SECOND = 10**9
RECHECK = 600 * SECOND
COLUMNS = "arrival_s", "run_s", "gpus"


class Job(NamedTuple):
    arrival: int
    run: int
    gpus: str
    user: int = 0
    time: int | None = None
    """The run time that it stated."""


class Start(NamedTuple):
    time: int
    cards: dict[str, Share]


# Reading a trace.


def read(path: str) -> list[Job]:
    text = Path(path).read_text(encoding="utf-8-sig")
    if text.lstrip().startswith("{"):
        rows = json.loads(text).get("leases", [])
    else:
        table = csv.reader(io.StringIO(text.strip()), skipinitialspace=True)
        names = [name.strip().lower() for name in next(table, [])]
        if "waited_seconds" not in names and not set(COLUMNS) <= set(names):
            raise Refusal(f"{path} needs the header {','.join(COLUMNS)}, or that of a history")
        rows = [dict(zip(names, row, strict=False)) for row in table if "".join(row).strip()]
    jobs = []
    users: dict[str, int] = {}
    for number, row in enumerate(rows, start=1):
        try:
            jobs += _from_history(row) if "waited_seconds" in row else [_from_trace(row, users)]
        except KeyError as name:
            raise Refusal(f"job {number} of {path} has no {name}") from None
        except (ValueError, TypeError) as error:
            raise Refusal(f"job {number} of {path}: {error}") from None
    if not jobs:
        raise Refusal(f"{path} has no jobs")
    if "waited_seconds" in rows[0]:  # Count from the first arrival, not from 1970.
        first = min(job.arrival for job in jobs)
        return [job._replace(arrival=job.arrival - first) for job in jobs]
    return jobs


def _from_trace(row: dict[str, Any], users: dict[str, int]) -> Job:
    """A user may have any name. `users` has a number for each name that has been met."""
    return Job(
        arrival=_nanoseconds(row["arrival_s"]),
        run=_nanoseconds(row["run_s"]),
        gpus=row["gpus"],
        user=users.setdefault(str(row.get("user", "")).strip(), len(users)),
        time=_nanoseconds(str(row.get("time_s", "")).strip() or 0) or None,
    )


def _from_history(row: dict[str, Any]) -> list[Job]:
    """No job for a launch that held no card, or for a lease inside another, which took no more."""
    devices = row["devices"]
    if row["within"] or not devices:
        return []
    if isinstance(devices, dict):
        count, total, started, ended = (
            len(devices),
            sum(devices.values()),
            row["started"],
            row["ended"],
        )
    else:
        count, total = len(devices.split()), float(row["gpus"])
        started, ended = (
            datetime.fromisoformat(row[key]).timestamp() for key in ("started", "ended")
        )
    arrival = _nanoseconds(started) - _nanoseconds(row["waited_seconds"])
    gpus = str(count) if count > 1 else f"{max(total, 0.001):.6f}"
    time = _nanoseconds(row.get("time_seconds") or 0) or None
    return [Job(arrival, _nanoseconds(ended - started), gpus, int(row["uid"]), time)]


def _nanoseconds(seconds: str | float) -> int:
    if not 0 <= float(seconds) < 10**11:
        raise ValueError(f"{seconds} is not a number of seconds from 0 up")
    return round(float(seconds) * SECOND)


# Replaying it.


def replay(jobs: list[Job], cards: int, *, is_fair: bool = True) -> list[Start]:
    """When each job starts, and on which cards. If not `is_fair`, the queue is by arrival."""
    arriving = deque(sorted(range(len(jobs)), key=lambda at: jobs[at].arrival))
    entries = [_waiter(at, job, cards) for at, job in enumerate(jobs)]
    node = Simulation(cards, is_fair)
    ends: list[tuple[int, str]] = []
    starts: dict[int, Start] = {}
    now = 0
    while arriving or node.waiting:
        events = [jobs[arriving[0]].arrival] if arriving else []
        events += [ends[0][0]] if ends else []
        # A claim can also lapse by the clock alone, as when a lease becomes overdue.
        now = min([*events, now + RECHECK] if node.is_kept_back else events)
        while ends and ends[0][0] <= now:
            node.end(heapq.heappop(ends)[1], now)
        while arriving and jobs[arriving[0]].arrival <= now:
            at = arriving.popleft()
            if entry := entries[at]:
                node.waiting[entry.id] = entry
            else:
                starts[at] = Start(now, {})
        while granted := node.grant(now):
            for lease in granted:
                starts[int(lease.id)] = Start(now, lease.cards)
                heapq.heappush(ends, (now + jobs[int(lease.id)].run, lease.id))
    return [starts[at] for at in range(len(jobs))]


class Simulation:
    """A node's ledger, with no processes."""

    def __init__(self, cards: int, is_fair: bool) -> None:
        self._capacity, self._is_fair = cards * WHOLE, is_fair
        self._held: dict[str, LeaseSummary] = {}
        self._standings = Standings()
        self.waiting: dict[str, WaiterSummary] = {}
        """By id, in order of arrival."""
        self.is_kept_back = False
        """Whether a claim keeps some waiter from a free card."""

    def end(self, lease_id: str, now: int) -> None:
        self._standings = self._standings.at(now, self._held.values(), ending={lease_id})
        del self._held[lease_id]

    def grant(self, now: int) -> list[LeaseSummary]:
        """Start the next jobs that can start, if there are any."""
        held, queue = self._held.values(), list(self.waiting.values())
        room = self._capacity - sum(sum(lease.cards.values()) for lease in held)
        self.is_kept_back = False
        if not (room and queue):
            return []
        may_reorder = self._is_fair and len({waiter.user for waiter in queue}) > 1
        if may_reorder:
            tickets = (Ticket(e.id, e.user, e.since, e.need.priority) for e in queue)
            queue = [self.waiting[key] for key in fair.order(tickets, held, self._standings)]
        plan = Plan(held, queue, {}, now=now)
        self.is_kept_back = bool(plan.kept_from)
        # Each grant can change the order of those that are left.
        granted = list(plan.grants.values())[: 1 if may_reorder else None]
        for lease in granted:
            self._held[lease.id] = lease
            del self.waiting[lease.id]
        return granted


def _waiter(at: int, job: Job, cards: int) -> WaiterSummary | None:
    """None for a job that asks for no card."""
    try:
        need = _need(job.gpus, cards)
    except Refusal as refusal:
        raise Refusal(f"job {at + 1}: {refusal.fault}") from None
    # Of jobs that arrive together, the order goes by id. So ids must sort as the trace does.
    return need and WaiterSummary(f"{at:012}", need._replace(time=job.time), job.user, job.arrival)


@cache
def _need(gpus: str, cards: int) -> Need | None:
    """The cards are all alike, so a model in the request rules none out."""
    devices = tuple(Device(str(index), index) for index in range(cards))
    request, node = parse_count(gpus, "gpus"), Node(devices, (NVIDIA,), None, {}, {}, {})
    return Match(request, Criteria(), Pool(devices, ""), node).need() if request.size != 0 else None


# Reporting.


def measures(jobs: list[Job], starts: list[Start], cards: int) -> dict[str, str]:
    pairs = list(zip(jobs, starts, strict=True))
    waits = [(start.time - job.arrival) / SECOND / 60 for job, start in pairs]
    several = [wait for wait, start in zip(waits, starts, strict=True) if len(start.cards) > 1]
    work = sum(job.run * sum(start.cards.values()) for job, start in pairs) / WHOLE
    span = max(start.time + job.run for job, start in pairs) - min(job.arrival for job in jobs)
    by_user = defaultdict(list)
    for job, wait in zip(jobs, waits, strict=True):
        by_user[job.user].append(wait)
    return {
        "jobs": f"{len(jobs)}",
        "median user's mean wait": f"{median(map(fmean, by_user.values())):.1f} min",
        "mean wait": f"{fmean(waits):.1f} min",
        "mean wait, several cards": f"{fmean(several):.1f} min" if several else "no such jobs",
        "longest wait": f"{max(waits):.1f} min",
        "utilisation": f"{work / (cards * span) if span else 0:.1%}",
    }


def write_schedule(path: str, starts: list[Start]) -> None:
    with open(path, "w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["start_s", "cards"])
        for time, cards in starts:
            seconds = f"{time // SECOND}.{time % SECOND:09}".rstrip("0").rstrip(".")
            table.writerow([seconds, " ".join(sorted(cards, key=int))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", metavar="TRACE")
    parser.add_argument("--cards", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--schedule", metavar="OUT.csv", help="write each job's start and cards")
    parser.add_argument(
        "--times",
        type=float,
        metavar="FACTOR",
        help="each job states this multiple of its run time, in place of time_s",
    )
    parser.add_argument(
        "--baseline",
        action="store_true",
        help="keep the queue in order of arrival, with the same backfill",
    )
    given = parser.parse_args()
    if not 1 <= given.cards <= MOST_CARDS:
        parser.error(f"--cards must be from 1 to {MOST_CARDS}")
    if given.times is not None and not 0 < given.times <= 1000:
        parser.error("--times must be above 0, and at most 1000")
    try:
        jobs = read(given.trace)
        if given.times:
            jobs = [job._replace(time=max(round(job.run * given.times), 1)) for job in jobs]
        starts = replay(jobs, given.cards, is_fair=not given.baseline)
        if given.schedule:
            write_schedule(given.schedule, starts)
    except (Refusal, OSError) as error:
        sys.exit(printable(f"replay: {error}"))
    except (ValueError, csv.Error) as error:
        sys.exit(printable(f"replay: cannot read {given.trace}: {error}"))
    for name, value in measures(jobs, starts, given.cards).items():
        print(f"{name + ':':26}{value}")


if __name__ == "__main__":
    main()
