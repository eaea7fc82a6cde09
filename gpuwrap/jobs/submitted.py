"""Select among the caller's own detached jobs, for `logs` and `rerun`."""

import os
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.jobs import following, known_jobs
from gpuwrap.jobs.known_jobs import Jobs, KnownJob
from gpuwrap.jobs.selection import Selection
from gpuwrap.jobs.submissions import KEPT_DAYS, Submission, Submissions
from gpuwrap.ledger import ids
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.system.ending import UNKNOWN, Ending
from gpuwrap.system.processes import user_name


class Submitted(NamedTuple):
    submission: Submission
    is_live: bool
    ending: Ending


def select(
    ledger: Ledger | None, submissions: Submissions, selection: Selection
) -> list[Submission]:
    """The records of the selected jobs, oldest first. The history need no longer have those."""
    if selection.pattern:
        return _by_name(ledger, submissions, selection)
    known: Jobs = {}
    if ledger:
        known = known_jobs.with_ids(ledger, known_jobs.live(ledger), selection.typed_ids)
    starts = filter(ids.is_possible, map(ids.prefix, selection.typed_ids))
    records = {each.id: each for each in submissions.starting(*starts)}
    chosen = selection.choose(dict.fromkeys([*known, *records], ""))
    for job_id in chosen:
        if job_id not in records:
            raise _no_record(known[job_id], submissions)
    return [each for each in records.values() if each.id in chosen]


def with_states(
    ledger: Ledger | None, records: list[Submission], environment: dict[str, str]
) -> list[Submitted]:
    """Find out which of these jobs are live, and how the others have ended."""
    if not (ledger and records):
        return [Submitted(each, is_live=False, ending=each.ending or Ending()) for each in records]
    following.settle(ledger)
    followed = following.follow_ids(ledger, [each.id for each in records], environment)
    endings = {job.id: job.ending for job in followed.ended}
    states = []
    for each in records:
        ending = endings.get(each.id, Ending())
        if ending.outcome == UNKNOWN:
            ending = each.ending or ending
        states.append(Submitted(each, is_live=each.id not in endings, ending=ending))
    return states


def _by_name(
    ledger: Ledger | None, submissions: Submissions, selection: Selection
) -> list[Submission]:
    """A job may have got another name at its launch, such as that of its Compose project."""
    named: Jobs = {}
    if ledger:
        named = known_jobs.with_name(ledger, known_jobs.live(ledger), selection, os.geteuid())
    records = submissions.starting("")
    chosen = [each for each in records if each.id in named or selection.matches(each.name)]
    if not chosen:
        raise Refusal(
            f"no detached job of yours has a name that matches {quoted(selection.pattern)}",
            "`gpuwrap status` and `history` show the names.",
        )
    return chosen


def _no_record(job: KnownJob, submissions: Submissions) -> Refusal:
    if job.uid != os.geteuid():
        return Refusal(
            f"{job.id} is {user_name(job.uid)}'s", "Only its owner has a job's line and its log."
        )
    return Refusal(
        f"{job.id} was not detached, or its record is not in {submissions.path}",
        f"The line and the log are known only for a job with --detach, and for {KEPT_DAYS} days.",
    )
