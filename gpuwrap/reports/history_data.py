"""Read the jobs that have ended, and add up their GPU time by user and by card.

Any user may have written the history files, so every field is checked. They can have 200,000
lines, so the loops here are written for speed. Every time is in milliseconds.
"""

import json
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuwrap.ledger import history, jobs
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import open_ledger
from gpuwrap.system.ending import OUTCOMES, UNKNOWN, Ending

HOUR = 3_600_000
_LATEST = 2**47  # Thousands of years away, and still a valid date.


@dataclass(slots=True)
class PastLease:
    """A line of the history. docs/monitoring.md describes the fields."""

    id: str
    uid: int
    program: str
    cards: dict[str, float]
    started: int
    ended: int
    waited: int
    task: str
    folder: str
    container: str
    within: list[str]
    kind: str
    estimated: bool
    name: str
    ending: Ending
    waited_for: str
    project: str
    counted: int = 0
    """The time that it counts for: within the report's period, and under no other lease."""

    @property
    def gpu_hours(self) -> float:
        return self.counted * sum(self.cards.values()) / HOUR


@dataclass(slots=True)
class Total:
    jobs: int = 0
    leases: int = 0
    """The jobs that held a card."""
    gpu_time: float = 0
    waited: int = 0
    longest_wait: int = 0

    def add(self, lease: PastLease, gpus: float) -> None:
        self.jobs += 1
        self.leases += bool(lease.cards)
        self.gpu_time += lease.counted * gpus
        self.waited += lease.waited
        if lease.waited > self.longest_wait:
            self.longest_wait = lease.waited


class History(NamedTuple):
    since: int
    """The start of the period, or 0 for all that is on record."""
    until: int
    uid: int | None
    """The one user that the report is about, if any."""
    finished: list[PastLease]
    """In the order in which they were found to have ended."""
    running: list[PastLease]
    """The live leases, as if they ended now."""
    unreadable: int
    """How many lines and files are damaged, or from a newer gpuwrap."""
    live_ids: set[str]
    """Those of every user's waiters and leases."""

    def totals(self) -> tuple[dict[int, Total], dict[str, Total]]:
        """The totals by user, the heaviest first, and the totals by card."""
        users: dict[int, Total] = defaultdict(Total)
        cards: dict[str, Total] = defaultdict(Total)
        for lease in self.finished:
            users[lease.uid].add(lease, sum(lease.cards.values()))
            for card, share in lease.cards.items():
                cards[card].add(lease, share)
        heaviest_first = sorted(users.items(), key=lambda pair: -pair[1].gpu_time)
        return dict(heaviest_first), dict(sorted(cards.items()))


def read(state: str, since: int, uid: int | None) -> History:
    """The leases that ended at `since` or later."""
    running: list[PastLease] = []
    lines: list[PastLease | None] = []
    live_ids: set[str] = set()
    with open_ledger(state) as ledger:
        if ledger:
            jobs.settle(ledger)
            snapshot = ledger.read()
            live_ids = {each.id for each in snapshot.leases} | {each.id for each in snapshot.queue}
            rows = [history.of_lease(lease, None, has_keeper=True) for lease in snapshot.leases]
            running += filter(None, map(_checked, json.loads(json.dumps(rows))))
            with ledger.folder.explained():
                for name in history.names(ledger.folder):
                    lines += map(_checked, _read_file(ledger.folder, name, since))
    # Keyed by id, since a file that is rotated during the reading can be read twice.
    finished = list({each.id: each for each in lines if each and each.ended >= since}.values())

    ends = {each.id: each.ended for each in finished} | {each.id: _LATEST for each in running}
    for lease in finished:
        start = lease.started if lease.started > since else since
        for outer in lease.within:
            start = max(start, ends.get(outer, 0))
        lease.counted = lease.ended - start if lease.ended > start else 0
    _count_shared_cards_once([each for each in finished if each.project])

    if uid is not None:  # Filter last, since one user's lease can enclose another user's.
        finished = [each for each in finished if each.uid == uid]
        running = [each for each in running if each.uid == uid]
    unreadable = sum(each is None for each in lines)
    return History(
        since=since,
        until=time.time_ns() // 10**6,
        uid=uid,
        finished=finished,
        running=running,
        unreadable=unreadable,
        live_ids=live_ids,
    )


def _count_shared_cards_once(leases: list[PastLease]) -> None:
    """Where a project's services had the same whole cards, count each moment for one of them."""
    counted_until: dict[tuple[object, ...], int] = {}
    for lease in sorted(leases, key=lambda each: each.started):
        if all(share == 1 for share in lease.cards.values()):
            key = lease.uid, lease.project, *sorted(lease.cards)
            until = counted_until.get(key, 0)
            lease.counted = min(lease.counted, max(lease.ended - until, 0))
            counted_until[key] = max(until, lease.ended)


def _read_file(folder: Folder, name: str, since: int) -> list[object]:
    """The JSON value of each line, with None for a line or a file that cannot be read."""
    try:
        data = history.read_file(folder, name, not_before=(since - HOUR) / 1000)
    except OSError:
        return [None]
    text = data.decode("utf-8-sig", "replace")
    # Parsing a file at once takes half the time, but fails if any line is damaged.
    if isinstance(values := _parse("[" + text.strip().replace("\n", ",") + "]"), list):
        return values
    return [_parse(line) for line in text.strip().split("\n") if line.strip()]


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _checked(fields: Any) -> PastLease | None:
    """Check a line by hand, and build it by position: `codec` would make a report much slower."""
    try:
        get = fields.get
        job_id, uid, program, cards = (
            fields["id"],
            fields["uid"],
            fields["program"],
            fields["cards"],
        )
        started, ended, waited = fields["started_ms"], fields["ended_ms"], fields["waited_ms"]
        task, folder, container = get("task", ""), get("folder", ""), get("container", "")
        within, waited_for, project = get("within", []), get("waited_for", ""), get("project", "")
        name, status = get("name") or task or container or program, get("exit_status")
        if not (
            fields["format"] == history.FORMAT
            and type(uid) is type(started) is type(ended) is type(waited) is int
            and type(job_id) is type(program) is type(task) is type(folder) is str
            and 0 <= started <= ended < _LATEST
            and 0 <= waited < _LATEST
            and 0 <= uid < 2**32
            and type(name) is type(container) is type(waited_for) is type(project) is str
            and (status is None or (type(status) is int and 0 <= status < 2**32))
            and type(within) is list
            and (not within or all(type(outer) is str for outer in within))
        ):
            return None
        for share in cards.values():
            if not 0 < share <= 1:
                return None
    except (AttributeError, KeyError, TypeError):
        return None
    kind = "reservation" if get("reservation") is True else "job"
    estimated, outcome = get("estimated") is True, get("outcome")
    ending = Ending(outcome if outcome in OUTCOMES else UNKNOWN, status)
    return PastLease(
        job_id,
        uid,
        program,
        cards,
        started,
        ended,
        waited,
        task,
        folder,
        container,
        within,
        kind,
        estimated,
        name,
        ending,
        waited_for,
        project,
    )
