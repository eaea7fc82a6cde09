"""Read the history's lines: all of them, or those that have a certain text.

Any user may have written the files, so every field is checked. They can have 200,000 lines, so
the code here is written for speed. Every time is in milliseconds.
"""

import codecs
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuwrap.ledger import history, history_lines, measurements
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.records import Lease
from gpuwrap.system.ending import FAILURES, OUTCOMES, UNKNOWN, Ending

HOUR = 3_600_000
LATEST = 2**47
"""Thousands of years away, and still a valid date."""
RUNNING = "running"
"""What a report has as the outcome of a live lease."""

_LARGEST = 2**63


class Use(NamedTuple):
    """What was measured of a job. None and empty stand for unknown."""

    peak_memory: int | None = None
    utilization: float | None = None
    energy: float | None = None
    last_computed: int | None = None
    memory_trace: str = ""
    utilization_trace: str = ""
    is_above_share: bool = False
    other_cards: tuple[str, ...] = ()
    card_fault: str = ""


_UNMEASURED = Use()
_USE_FIELDS = {
    *("peak_memory_bytes", "mean_utilization_percent", "energy_joules", "last_computed_ms"),
    *("above_share", "other_cards", "card_fault"),
}


@dataclass(slots=True)
class PastLease:
    """A line of the history. docs/development.md describes the fields."""

    id: str
    uid: int
    """The user to whom it is booked."""
    is_sudo: bool
    host: str
    """Empty in the lines of earlier releases."""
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
    pipeline: str
    part_of: str
    is_packed: bool
    is_detached: bool
    requested_memory: int | None
    stated_time: int | None
    use: Use
    # `history_totals.count_time` sets these. Each is a time inside the report's period.
    held_time: int = 0
    """Without the time under another lease."""
    used_time: int = 0
    """The time that its utilisation counts for: without that under another measured job."""
    measured_time: int = 0
    """The same, but a card that several of a project's services had counts only once."""
    taken_over: dict[str, float] | None = None
    """For a reservation, by card, the GPU time that counts for jobs which were not inside it."""

    @property
    def gpu_hours(self) -> float:
        return sum(map(self.held_of, self.cards)) / HOUR

    def held_of(self, card: str) -> float:
        """The GPU time that it counts for on one of its cards."""
        held = self.held_time * self.cards[card]
        return max(held - self.taken_over.get(card, 0), 0) if self.taken_over else held

    @property
    def used_gpu_hours(self) -> float | None:
        if self.use.utilization is None:
            return None
        return self.used_time * len(self.cards) * self.use.utilization / 100 / HOUR

    @property
    def overrun(self) -> int | None:
        """How long it ran past its stated time, or None if it stated none."""
        if self.stated_time is None:
            return None
        return max(self.ended - self.started - self.stated_time, 0)

    @property
    def has_run(self) -> bool:
        return bool(self.cards) or self.ended > self.started

    @property
    def has_failed(self) -> bool:
        return self.ending.outcome in FAILURES

    @property
    def is_running(self) -> bool:
        return self.ending.outcome == RUNNING


def read(folder: Folder, since: int, enough: int | None = None) -> list[PastLease | None]:
    """The lines of the files that can reach `since`, with None for each that cannot be read.

    With `enough`, older files are left alone once that many jobs have been found.
    """
    found: list[PastLease | None] = []
    for data in history_lines.newest_first(folder, _last_written(since)):
        found[:0] = [None] if data is None else map(_checked, _parse_file(data))
        if enough is not None and len({each.id for each in found if each}) >= enough:
            break
    return found


def search(folder: Folder, start: str, since: int = 0) -> Iterator[PastLease]:
    """The jobs that ended at `since` or later and have a text with this start, the newest first.

    Only their lines are parsed, so this takes milliseconds even if the history is full.
    """
    return _search(folder, json.dumps(start)[:-1].encode(), since)


def search_within(folder: Folder, part: str) -> Iterator[PastLease]:
    """The jobs that have this anywhere in a text, the newest first."""
    return _search(folder, json.dumps(part)[1:-1].encode(), since=0)


def of_live(folder: Folder, leases: Iterable[Lease]) -> list[PastLease]:
    """The lines that these leases would have if they ended now."""
    found = []
    for lease in leases:
        measured = measurements.of_lease(folder, lease)
        row = history.of_lease(lease, None, has_keeper=True, measured=measured)
        if job := _checked(json.loads(json.dumps(row))):
            job.ending = Ending(RUNNING)
            found.append(job)
    return found


def _last_written(since: int) -> float:
    """In seconds. A file that was last written earlier has no job that reaches `since`."""
    return (since - HOUR) / 1000


def _search(folder: Folder, text: bytes, since: int) -> Iterator[PastLease]:
    seen: set[str] = set()  # A job's later line corrects its earlier one.
    for job in map(_checked, history_lines.containing(folder, text, _last_written(since))):
        if not job or job.id in seen:
            continue
        seen.add(job.id)
        if job.ended >= since:
            yield job
        elif job.ended < since - HOUR and job.kind == "job" and not job.estimated:
            return  # Such a line was written as its job ended, so all before it are older.


def _parse_file(data: bytes) -> list[object]:
    """The JSON value of each line, with None for a line that has none."""
    lines = data.removeprefix(codecs.BOM_UTF8).strip()
    # Parsing a file at once takes half the time, but fails if any line is damaged.
    if isinstance(values := history_lines.parse(b"[%s]" % lines.replace(b"\n", b",")), list):
        return values
    return [history_lines.parse(line) for line in lines.split(b"\n") if line.strip()]


def _checked(fields: Any) -> PastLease | None:
    """Check a line by hand, since `codec` would make a report much slower. None if damaged."""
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
        host, pipeline, part_of = get("host", ""), get("pipeline", ""), get("part_of", "")
        name, status = get("name") or task or container or program, get("exit_status")
        user = get("sudo_uid", uid) if uid == 0 else uid  # Only root's job can be another's.
        if not (
            fields["format"] == history.FORMAT
            and type(uid) is type(user) is type(started) is type(ended) is type(waited) is int
            and type(job_id) is type(program) is type(task) is type(folder) is str
            and 0 <= started <= ended < LATEST
            and 0 <= waited < LATEST
            and 0 <= user < 2**32
            and type(name) is type(container) is type(waited_for) is type(project) is str
            and type(host) is type(pipeline) is type(part_of) is str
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
    outcome, is_reservation = get("outcome"), get("reservation") is True
    return PastLease(
        id=job_id,
        uid=user,
        is_sudo=user != uid and not is_reservation,
        host=host,
        program=program,
        cards=cards,
        started=started,
        ended=ended,
        waited=waited,
        task=task,
        folder=folder,
        container=container,
        within=within,
        kind="reservation" if is_reservation else "job",
        estimated=get("estimated") is True,
        name=name,
        ending=Ending(outcome if outcome in OUTCOMES else UNKNOWN, status),
        waited_for=waited_for,
        project=project,
        pipeline=pipeline,
        part_of=part_of,
        is_packed=get("packed") is True,
        is_detached=get("detached") is True,
        requested_memory=_whole(get("requested_memory_bytes"), _LARGEST),
        stated_time=_whole(get("time_ms"), LATEST),
        use=_UNMEASURED if _USE_FIELDS.isdisjoint(fields) else _use(fields),
    )


def _use(fields: dict[str, object]) -> Use:
    """A line's measurements. One that is malformed is unknown, and the job still counts."""
    get = fields.get
    others = get("other_cards")
    return Use(
        peak_memory=_whole(get("peak_memory_bytes"), _LARGEST),
        utilization=_number(get("mean_utilization_percent"), 100),
        energy=_number(get("energy_joules"), _LARGEST),
        last_computed=_whole(get("last_computed_ms"), LATEST),
        memory_trace=_text(get("memory_trace")),
        utilization_trace=_text(get("utilization_trace")),
        is_above_share=get("above_share") is True,
        other_cards=tuple(filter(_text, others)) if type(others) is list else (),
        card_fault=_text(get("card_fault")),
    )


def _whole(value: object, largest: int) -> int | None:
    return value if type(value) is int and 0 <= value <= largest else None


def _number(value: object, largest: int) -> float | None:
    return value if type(value) is float and 0 <= value <= largest else _whole(value, largest)


def _text(value: object) -> str:
    return value if type(value) is str else ""
