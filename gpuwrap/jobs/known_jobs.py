"""Jobs as a command sees them from outside, whether they wait, run or have ended."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.jobs import history_search
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import fifo, files, history, ids
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Lease, Waiter
from gpuwrap.system.ending import FAILED, KILLED, Ending
from gpuwrap.system.processes import user_name

RECORDS = Kind.WAITER, Kind.CANCELLED, Kind.LEASE, Kind.ENDED
"""In the order in which a job has them, so that it is not missed as it moves to the next."""
FIFOS = Kind.PARENT_FIFO, Kind.WAITER_FIFO, Kind.KEEPER_FIFO
"""A detached job has the first from its submission to its end."""

# A steady stream of new launches must not keep a reading going for ever.
_MOST_LISTINGS = 10


class KnownJob(NamedTuple):
    id: str
    uid: int
    name: str = ""
    since: int = 0
    """When it was submitted, in nanoseconds since the epoch."""
    parents: tuple[str, ...] = ()
    """The ids of the jobs that it is a task of."""
    follows: str = ""
    """See `Lease.follows`."""
    is_packed: bool = False
    record: Lease | Waiter | None = None
    is_live: bool = True
    ending: Ending = Ending()

    @property
    def packing_note(self) -> str:
        """What to add to the news of its end, if packing may have caused that."""
        if self.is_packed and self.ending.outcome in (FAILED, KILLED):
            return "; --memory auto gave it only part of a GPU, so packing may be the cause"
        return ""


Jobs = dict[str, KnownJob]
"""By id."""


def live(ledger: Ledger) -> Jobs:
    """The jobs that still have a record or a FIFO. Any other job is in the history on return."""
    found: Jobs = {}
    seen: set[str] = set()
    with ledger.folder.explained():
        # A listing can miss a file that is being renamed, or a lease that takes another's place.
        for listing in range(_MOST_LISTINGS):
            new = files.ids(ledger.folder.names(), *RECORDS, *FIFOS) - seen
            if listing and not new:
                break
            seen |= new
            found |= {job.id: job for each in new if (job := _read_live(ledger, each))}
    # A record is removed just before its line is written, both under the lock.
    with suppress(Refusal), ledger.change(deadline=0):
        pass
    return found


def with_ids(ledger: Ledger, live_jobs: Jobs, starts: Collection[str]) -> Jobs:
    """The live jobs, and the past ones whose ids begin with one of `starts` or that follow them."""
    # A detached job's parent outlives its record, and only the history then tells whose it is.
    whole = {job.id for job in live_jobs.values() if job.record}
    wanted = {ids.prefix(text) for text in starts} - whole
    with ledger.folder.explained():
        rows = history_search.by_id(ledger.folder, list(filter(ids.is_possible, wanted)))
    return _merged(map(of_row, rows.values()), live_jobs)


def with_name(
    ledger: Ledger, live_jobs: Jobs, selection: Selection, uid: int | None, *, past: bool = True
) -> Jobs:
    """The jobs of a user, or of anyone, whose names match. The oldest is first.

    Without `past`, a job that has ended is among them only if a task of its is live.
    """
    if past:
        with ledger.folder.explained():
            jobs = _merged(_past_with_name(ledger, selection, uid), live_jobs)
    else:
        tasks = [job for job in live_jobs.values() if uid in (None, job.uid)]
        starts = {each for job in tasks for each in (job.id, *job.parents)}
        jobs = with_ids(ledger, live_jobs, starts)
    named = [job for job in jobs.values() if _has_name(job, selection, uid)]
    return {job.id: job for job in sorted(named, key=lambda job: job.since)}


def first_with_name(
    ledger: Ledger, live_jobs: Jobs, selection: Selection, uid: int | None
) -> KnownJob | None:
    """One job, live or past, whose name matches. No more of the history is read than it takes."""
    named = (job for job in live_jobs.values() if _has_name(job, selection, uid))
    with ledger.folder.explained():
        return next(chain(named, _past_with_name(ledger, selection, uid)), None)


def select(ledger: Ledger | None, selection: Selection, uid: int | None) -> list[KnownJob]:
    """The jobs with the selected IDs, live or past, or those of a name that have any work left.

    A name selects only among the jobs of `uid`, if it is given. If none of those has work left,
    the result is one that has ended. An unknown ID, or a name that none has ever had, is refused.
    """
    jobs: Jobs = {}
    if ledger and selection.pattern:
        live_jobs = live(ledger)
        jobs = with_name(ledger, live_jobs, selection, uid, past=False)
        if not jobs and (ended := first_with_name(ledger, live_jobs, selection, uid)):
            jobs = {ended.id: ended}
    elif ledger:
        jobs = with_ids(ledger, live(ledger), selection.typed_ids)
    names = {job.id: job.name for job in jobs.values()}
    what = "job of yours" if selection.pattern and uid is not None else "job"
    return [jobs[each] for each in selection.choose(names, what)]


def select_to_change(ledger: Ledger | None, selection: Selection) -> list[KnownJob]:
    """Like `select`, for a command that changes jobs. Only root may name another's, by its ID."""
    me = os.geteuid()
    jobs = select(ledger, selection, me)
    for job in jobs:
        if me not in (0, job.uid):
            raise Refusal(f"{job.id} is {user_name(job.uid)}'s", "Only they or root may end it.")
    return jobs


def outermost(jobs: Jobs) -> list[KnownJob]:
    """Those of these jobs that are neither a task of another, nor its lease after a `restart`."""
    return [job for job in jobs.values() if jobs.keys().isdisjoint([*job.parents, job.follows])]


def last_leases(roots: Iterable[KnownJob], jobs: Jobs) -> list[KnownJob]:
    """For each job, the lease under which it goes on or ended, after any `restart`."""
    successors = {job.follows: job for job in jobs.values() if job.follows}

    def last(job: KnownJob) -> KnownJob:
        seen = set()
        while job.id in successors and job.id not in seen:
            seen.add(job.id)
            job = successors[job.id]
        return job

    return list(map(last, roots))


def with_tasks(roots: Iterable[KnownJob], jobs: Mapping[str, KnownJob]) -> Jobs:
    """These jobs, and those among `jobs` that are their tasks, or their tasks' tasks."""
    children: dict[str, list[KnownJob]] = {}
    for job in jobs.values():
        for parent_id in job.parents:
            children.setdefault(parent_id, []).append(job)
    found: Jobs = {}
    pending = list(roots)[::-1]
    while pending:
        job = pending.pop()
        if job.id not in found:
            found[job.id] = job
            pending += [task for task in children.get(job.id, ()) if _may_be_task(task, job)]
    return found


def _has_name(job: KnownJob, selection: Selection, uid: int | None) -> bool:
    return uid in (None, job.uid) and selection.matches(job.name)


def _past_with_name(ledger: Ledger, selection: Selection, uid: int | None) -> Iterator[KnownJob]:
    rows = history_search.containing(ledger.folder, selection.fixed_text, uid)
    return (job for job in map(of_row, rows) if _has_name(job, selection, uid))


def _may_be_task(task: KnownJob, parent: KnownJob) -> bool:
    """Anyone's record can claim a parent. Only root's jobs and `sudo` lead to another user."""
    booked_to = task.record.caller.user if task.record else task.uid
    return parent.uid in (0, task.uid, booked_to)


def _merged(newest_first: Iterable[KnownJob], live_jobs: Jobs) -> Jobs:
    """Join the past jobs with the live ones. A job that is among both is live."""
    jobs: Jobs = {}
    for job in newest_first:
        jobs.setdefault(job.id, job)
    for job in live_jobs.values():
        line = None if job.record else jobs.get(job.id)
        jobs[job.id] = line._replace(is_live=True) if line else job
    return jobs


def _read_live(ledger: Ledger, job_id: str) -> KnownJob | None:
    for kind in RECORDS:
        if kind in (Kind.WAITER, Kind.CANCELLED):
            if waiter := ledger.find_waiter(job_id, kind):
                return _of_waiter(waiter)
        elif lease := ledger.find(job_id, kind):
            return _of_lease(lease)
    # Its record is damaged, or only a detached job's parent is left.
    for kind in *RECORDS, *FIFOS:
        name = files.name(job_id, kind)
        status = ledger.folder.status(name)
        if status and (kind in RECORDS or fifo.has_reader(ledger.folder, name)):
            return KnownJob(id=job_id, uid=status.st_uid)
    return None


def _of_waiter(waiter: Waiter) -> KnownJob:
    caller = waiter.caller
    return KnownJob(
        id=waiter.id,
        uid=caller.uid,
        name=caller.title(),
        since=waiter.since,
        parents=_parents(waiter.id, caller.part_of, caller.pipeline, *waiter.need.within),
        record=waiter,
    )


def _of_lease(lease: Lease) -> KnownJob:
    caller = lease.caller
    return KnownJob(
        id=lease.id,
        uid=caller.uid,
        name=lease.name,
        since=lease.since - lease.waited,
        parents=_parents(lease.id, caller.part_of, caller.pipeline, *lease.within),
        follows=lease.follows,
        is_packed=lease.is_packed,
        record=lease,
    )


def of_row(row: history.Row) -> KnownJob:
    """The job of a line in the history, whose fields anyone may have written."""

    def text(key: str) -> str:
        return value if isinstance(value := row.get(key), str) else ""

    def number(key: str) -> int:
        return value if isinstance(value := row.get(key), int) else 0

    return KnownJob(
        id=text("id"),
        uid=number("uid"),
        name=text("name") or text("task") or text("container") or text("program"),
        since=(number("started_ms") - number("waited_ms")) * 10**6,
        parents=_parents(text("id"), text("part_of"), text("pipeline")),
        follows=text("follows"),
        is_packed=row.get("packed") is True,
        is_live=False,
        ending=history.ending_of(row),
    )


def _parents(own_id: str, *job_ids: str) -> tuple[str, ...]:
    return tuple(each for each in job_ids if each and each != own_id)
