"""Follow jobs from outside, through the queue and their leases into the history."""

import os
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from gpuwrap.errors import OutOfTime
from gpuwrap.jobs import known_jobs
from gpuwrap.jobs.known_jobs import FIFOS, RECORDS, Jobs, KnownJob
from gpuwrap.jobs.selection import Selection
from gpuwrap.jobs.submissions import Submissions
from gpuwrap.ledger import fifo, files, recovery
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.ledger.liveness import State
from gpuwrap.settings import intervals
from gpuwrap.system.ending import FINISHED
from gpuwrap.system.processes import Life
from gpuwrap.system.watch import wait_for_events

_SHORT_PAUSE = 0.05
_KEEPER_SECONDS = 3


class Followed(NamedTuple):
    """How far some jobs have got."""

    live_ids: list[str]
    """Those that have not ended, and the tasks of any of them."""
    live_roots: list[str]
    """Those that have not ended, without their tasks."""
    ended: list[KnownJob]
    """The others, without their tasks. Each has the ending of its last lease."""


def wait(
    state: str, selection: Selection, deadline: float, environment: dict[str, str]
) -> list[KnownJob]:
    """Wait until the selected jobs and their tasks have ended, and return those jobs.

    A name means the caller's own jobs, and other users' only if none of the caller's has it.
    """
    with open_ledger(state) as ledger:
        own = os.geteuid() if ledger and _has_own(ledger, selection) else None
        job_ids = [job.id for job in known_jobs.select(ledger, selection, own)]
        assert ledger
        enclosing = environment.get("GPUWRAP_LEASE", "")
        seen: set[str] = set()
        while True:
            if selection.pattern:
                followed = follow_name(ledger, selection, own, environment, but=enclosing)
            else:
                followed = follow_ids(ledger, job_ids, environment)
            if not followed.live_ids:
                return followed.ended + _lost(ledger, seen, followed.ended, environment)
            seen.update(followed.live_roots)
            for job_id in followed.live_ids:
                while sleep_if_live(ledger, job_id, deadline - time.monotonic(), environment):
                    if time.monotonic() > deadline:
                        raise OutOfTime(f"{job_id} has not ended in time")


def follow_ids(ledger: Ledger, job_ids: Collection[str], environment: dict[str, str]) -> Followed:
    """See how far the jobs with these full ids have got."""

    def look() -> Followed:
        jobs = known_jobs.with_ids(ledger, known_jobs.live(ledger), job_ids)
        for job_id in set(job_ids) - jobs.keys():  # Its record or its line has been lost.
            is_live = ledger.waits_or_is_kept(job_id)
            jobs[job_id] = KnownJob(id=job_id, uid=os.geteuid(), is_live=is_live)
        return _followed([jobs[each] for each in job_ids], jobs)

    return _without_stale(ledger, look, environment)


def follow_name(
    ledger: Ledger,
    selection: Selection,
    uid: int | None,
    environment: dict[str, str],
    *,
    but: str,
    past: bool = True,
) -> Followed:
    """See how far a user's jobs with a name have got, apart from the job with the id `but`.

    A job that has been rerun counts no more, and a task counts only through its job. Without
    `past`, only what is live is looked for.
    """
    submissions = Submissions(ledger.folder.path, environment)

    def look() -> Followed:
        for _ in range(2):  # A rerun that was queued during one look is seen by the next.
            live = known_jobs.live(ledger)
            named = known_jobs.with_name(ledger, live, selection, uid, past=past)
            failed = [
                e.id for e in named.values() if not e.is_live and e.ending.outcome != FINISHED
            ]
            reruns = {each: rerun for each in failed if (rerun := submissions.rerun_of(each))}
            if named.keys() >= set(reruns.values()):
                break
        named.pop(but, None)
        roots = [job for job in known_jobs.outermost(named) if job.id not in reruns]
        followed = _followed(roots, live | named)
        return followed._replace(live_ids=[each for each in followed.live_ids if each != but])

    return _without_stale(ledger, look, environment)


def open_end(ledger: Ledger, job_id: str) -> int | None:
    """A descriptor that becomes ready when a live job ends, or moves on from the queue.

    None if no process of gpuwrap's is left to tell, as for a reservation. The caller closes it.
    """
    with ledger.folder.explained():
        for kind in FIFOS:
            if (end := fifo.open_writer(ledger.folder, files.name(job_id, kind))) is not None:
                return end
    return None


def sleep_if_live(ledger: Ledger, job_id: str, seconds: float, environment: dict[str, str]) -> bool:
    """Sleep for up to `seconds`, if the job has a process or a record left. Returns if it has."""
    with ledger.folder.explained():
        ledger.folder.refresh()
        if (end := open_end(ledger, job_id)) is not None:
            wait_for_events([end], min(seconds, intervals.NEIGHBOUR_CHECK))
            os.close(end)
            return True
        if not (ledger.has(job_id, *RECORDS) or ledger.waits_or_is_kept(job_id)):
            return False
        # No process of gpuwrap's is left to tell us, as after a kill, or for a reservation.
        is_held = recovery.judge(ledger, job_id, environment)
        ledger.try_sweep()
    pause = intervals.RECHECK / 3 if is_held else _SHORT_PAUSE
    time.sleep(max(min(pause, seconds), 0))
    return True


def settle(ledger: Ledger) -> None:
    """Bring the history up to date: give keepers a moment to record the jobs that have ended."""
    with ledger.folder.explained():
        snapshot = ledger.read(queue=False)
        doubts = [each for each in snapshot.statuses if each.verdict.state is State.UNSURE]
        leases = [each.lease for each in (*snapshot.ended, *doubts)]
        lease_ids = {lease.id for lease in leases if lease.caller.life() is Life.DEAD}
        lease_ids |= files.ids(ledger.folder.names(), Kind.ENDED)
        recovery.await_keepers(ledger, list(lease_ids), time.monotonic() + _KEEPER_SECONDS)
    ledger.try_sweep()


def clear_stale(ledger: Ledger, job_ids: Iterable[str], environment: dict[str, str]) -> bool:
    """Move to the history those of these jobs that have ended with nobody left to record it.

    Returns whether any may have.
    """
    with ledger.folder.explained():
        unkept = {each for each in job_ids if not _has_helper(ledger, each)}
        if unkept:
            statuses = ledger.read(queue=False).statuses
            recovery.investigate(ledger, [e for e in statuses if e.lease.id in unkept], environment)
            ledger.try_sweep()
    return bool(unkept)


def _lost(
    ledger: Ledger, seen: set[str], ended: list[KnownJob], environment: dict[str, str]
) -> list[KnownJob]:
    """The jobs that were seen live and are not among `ended`, as when the history lacks them."""
    found = {job.id for job in ended}
    submissions = Submissions(ledger.folder.path, environment)
    lost = {submissions.last_rerun(each) for each in seen - found} - found
    return follow_ids(ledger, lost, environment).ended if lost else []


def _has_helper(ledger: Ledger, job_id: str) -> bool:
    """Whether the job's waiter or keeper lives, or its parent if it has no record any more."""
    kinds = (Kind.WAITER_FIFO, Kind.KEEPER_FIFO) if ledger.has(job_id, *RECORDS) else FIFOS
    return any(fifo.has_reader(ledger.folder, files.name(job_id, kind)) for kind in kinds)


def _has_own(ledger: Ledger, selection: Selection) -> bool:
    if not selection.pattern:
        return False
    return bool(
        known_jobs.first_with_name(ledger, known_jobs.live(ledger), selection, os.geteuid())
    )


def _without_stale(
    ledger: Ledger, look: Callable[[], Followed], environment: dict[str, str]
) -> Followed:
    followed = look()
    return look() if clear_stale(ledger, followed.live_ids, environment) else followed


def _followed(roots: list[KnownJob], jobs: Jobs) -> Followed:
    last = known_jobs.last_leases(roots, jobs)
    family = known_jobs.with_tasks([*roots, *last], jobs)
    pairs = list(zip(roots, last, strict=True))
    return Followed(
        live_ids=[job.id for job in family.values() if job.is_live],
        live_roots=[root.id for root, end in pairs if end.is_live],
        ended=[end._replace(id=root.id) for root, end in pairs if not end.is_live],
    )
