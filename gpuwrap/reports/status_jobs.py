"""The table of jobs in `gpuwrap status`: those with no card, their tasks, and sums of like jobs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rich.segment import Segment

from gpuwrap import phrases
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import open_ledger
from gpuwrap.ledger.records import Caller
from gpuwrap.reports import figures, history_rows, status_cells, user_name
from gpuwrap.reports.history_rows import HOUR, RUNNING, PastLease
from gpuwrap.reports.likeness import FEWEST_FOLDED, Likeness
from gpuwrap.reports.status_data import NodeStatus
from gpuwrap.reports.terminal import Column, Screen, text
from gpuwrap.system.ending import CANCELLED, FINISHED, STOPPED

_COLUMNS = [Column("USER", may_shrink=True), Column("FOR", "right")]
_WAITING, _DONE, _FAILED, _ENDED = "waiting", "done", "failed", "ended"
_STATES = RUNNING, _WAITING, _DONE, _FAILED, CANCELLED, _ENDED
_LOOK_BACK = 24 * HOUR
_DEEPEST = 8


class _Job(NamedTuple):
    """A lease or a waiter."""

    caller: Caller
    name: str
    state: str
    cards: tuple[str, ...]
    since: int
    queued: int


class _Row(NamedTuple):
    user: int
    since: int
    depth: int
    words: str


def draw(screen: Screen, now: NodeStatus) -> bool:
    """Add the table, unless it is empty. Returns whether it leaves out jobs that a row sums up."""
    jobs = [job for job in _live_jobs(now) if now.shows(job.caller)]
    if not jobs:
        return False
    with open_ledger(now.state) as ledger:
        if not ledger:
            return False
        tree = _Tree(now, jobs, ledger.folder)
        with ledger.folder.explained():
            rows = list(tree.rows())
    if rows:
        cells = []
        for above, row in zip([rows[0], *rows], rows, strict=False):
            user = "" if row.depth and row.user == above.user else user_name(row.user)
            cells.append([text(user), status_cells.age(now, row.since)])
        heading, *lines = screen.rows(_COLUMNS, cells, spare=screen.width * 2 // 3)
        margin = Segment.get_line_length(heading) + 2
        screen.gap()
        screen.beside(heading, text("JOB", "bold"), margin)
        for line, row in zip(lines, rows, strict=True):
            screen.beside(line, text(row.words), margin + 2 * min(row.depth, _DEEPEST))
    return tree.is_folded


def _live_jobs(now: NodeStatus) -> Iterator[_Job]:
    for lease in now.snapshot.leases:
        if not lease.is_reservation:
            yield _Job(
                caller=lease.caller,
                name=lease.name,
                state=RUNNING,
                cards=tuple(lease.cards),
                since=lease.since,
                queued=lease.since - lease.waited,
            )
    for waiter in now.snapshot.queue:
        yield _Job(
            caller=waiter.caller,
            name=waiter.caller.title(),
            state=_WAITING,
            cards=(),
            since=waiter.since,
            queued=waiter.since,
        )


class _Tree:
    def __init__(self, now: NodeStatus, jobs: list[_Job], folder: Folder) -> None:
        self._now, self._folder = now, folder
        self._jobs = {job.caller.id: job for job in jobs}
        self._live: dict[Likeness, list[_Job]] = defaultdict(list)
        """Every live job, whether or not it is to be listed."""
        for job in _live_jobs(now):
            self._live[Likeness.of(job.caller, job.name)].append(job)
        self._live_ids = {job.caller.id for group in self._live.values() for job in group}
        self._tasks: dict[str, list[_Job]] = defaultdict(list)
        """By the id of their parent. Those with none, or one that is not listed, are under ""."""
        for job in jobs:
            parent = job.caller.part_of
            is_listed = parent in self._jobs or parent not in self._live_ids
            self._tasks[parent if is_listed else ""].append(job)
        self.is_folded = False

    def rows(self) -> Iterator[_Row]:
        yield from self._siblings(self._tasks[""], depth=0)
        for parent in [each for each in self._tasks if each and each not in self._jobs]:
            yield from self._ended_parent(parent)

    def _siblings(self, jobs: list[_Job], depth: int) -> Iterator[_Row]:
        """The rows of the jobs that have one parent, or none."""
        groups = defaultdict(list)
        for job in jobs:
            groups[Likeness.of(job.caller, job.name)].append(job)
        for likeness, group in groups.items():
            summary = self._summary(likeness)
            if summary:
                since = min(job.queued for job in group)
                yield _Row(user=likeness.user, since=since, depth=depth, words=summary)
            folds = summary and len(group) >= FEWEST_FOLDED and self._now.selected is None
            for job in group:
                if not depth and not self._has_no_other_row(job):
                    continue
                if folds and not self._is_cardless_parent(job):
                    self.is_folded = True
                else:
                    yield from self._with_tasks(job, depth)

    def _has_no_other_row(self, job: _Job) -> bool:
        """Whether the job, or one that it started, runs with no card."""
        unvisited = [job]
        while unvisited:
            each = unvisited.pop()
            if each.state == RUNNING and not each.cards:
                return True
            unvisited += self._tasks.get(each.caller.id, [])
        return False

    def _is_cardless_parent(self, job: _Job) -> bool:
        return not job.cards and job.caller.id in self._tasks

    def _with_tasks(self, job: _Job, depth: int) -> Iterator[_Row]:
        on = f" on GPU {figures.card_list(job.cards, self._now.devices)}" if job.cards else ""
        words = f"{job.caller.id} {phrases.short_name(job.name)}: {job.state}{on}"
        yield _Row(user=job.caller.user, since=job.since, depth=depth, words=words)
        if depth < _DEEPEST:
            yield from self._siblings(self._tasks.get(job.caller.id, []), depth + 1)

    def _ended_parent(self, job_id: str) -> Iterator[_Row]:
        """A job that has left its tasks running, as `compose up -d` does."""
        tasks = self._tasks[job_id]
        since = min(task.queued for task in tasks)
        past = history_rows.search(self._folder, job_id, since // 10**6 - HOUR)
        job = next((each for each in past if each.id == job_id), None)
        words = f"{job_id} {job.name}: {job.ending}" if job else f"{job_id}: {_ENDED}"
        yield _Row(user=tasks[0].caller.user, since=since, depth=0, words=words)
        yield from self._siblings(tasks, depth=1)

    def _summary(self, likeness: Likeness) -> str:
        """How many like jobs are in each state. Empty unless they are a batch of some size."""
        group = self._live[likeness]
        states = Counter(job.state for job in group)
        is_batch = likeness.parent or any(job.caller.is_detached for job in group)
        if not is_batch and states[_WAITING] < FEWEST_FOLDED:
            return ""
        since = min(job.queued for job in group) // 10**6 - _LOOK_BACK
        for job in history_rows.search(self._folder, likeness.name, since):
            if Likeness.of_past(job) == likeness and job.id not in self._live_ids:
                states[_state_of(job)] += 1
        if states.total() < FEWEST_FOLDED:
            return ""
        counts = ", ".join(f"{states[state]:,} {state}" for state in _STATES if states[state])
        return f"{phrases.short_name(likeness.name)}: {counts}"


def _state_of(job: PastLease) -> str:
    if job.has_failed:
        return _FAILED
    return {FINISHED: _DONE, STOPPED: _DONE, CANCELLED: CANCELLED}.get(job.ending.outcome, _ENDED)
