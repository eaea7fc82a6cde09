"""What `--after` and `--after-any` name, and how far those jobs have got."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.jobs import following, known_jobs
from gpuwrap.jobs.known_jobs import KnownJob
from gpuwrap.jobs.selection import Selection
from gpuwrap.jobs.submissions import Submissions
from gpuwrap.ledger import ids
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Dependency
from gpuwrap.system.ending import FINISHED

# Any one live job holds a waiter back, so more would only bring the news of a failure sooner.
MOST_WATCHED = 32


class Progress(NamedTuple):
    live_ids: list[str]
    """The jobs that have not ended, and their tasks."""
    must_succeed: set[str]
    """The ids of the jobs that have not ended, and have to succeed."""
    failed: KnownJob | None
    """The first job that had to succeed, and has ended in another way."""


NOTHING_SEEN = Progress(live_ids=[], must_succeed=set(), failed=None)


def find(ledger: Ledger, text: str, uid: int) -> Dependency | None:
    """Read a whole id, the exact name of a user's live or past jobs, or else the start of an id.

    The order matters, since a name such as 2024 may also be the start of anyone's id.
    """
    live, start, name = known_jobs.live(ledger), ids.prefix(text), text.strip()
    found = []
    if ids.is_possible(start):
        found = [e for e in known_jobs.with_ids(ledger, live, [start]) if e.startswith(start)]
    if name and start not in found and known_jobs.first_with_name(ledger, live, _named(name), uid):
        return Dependency(job=name, is_name=True, needs_success=False)
    return Dependency(job=found[0], is_name=False, needs_success=False) if len(found) == 1 else None


def resolve(ledger: Ledger, text: str, uid: int, needs_success: bool) -> Dependency:
    """Read one job of an --after or an --after-any, as `find` does, or refuse it."""
    if found := find(ledger, text, uid):
        return found._replace(needs_success=needs_success)
    option = "--after" if needs_success else "--after-any"
    raise Refusal(
        f"{option}: {quoted(text)} is neither the id of one job nor the name of a job of yours",
        "Submit that job first. `gpuwrap status` and `history` show IDs and names.",
    )


def progress(
    ledger: Ledger,
    dependencies: Iterable[Dependency],
    own_id: str,
    before: Progress,
    environment: dict[str, str],
) -> Progress:
    """See how far the dependencies of this user's job `own_id` have got. Call it without the lock.

    An id stands for that job's last rerun, if it has one. `before` is the last look's result.
    """
    submissions = Submissions(ledger.folder.path, environment)
    live_ids: list[str] = []
    must_succeed: set[str] = set()
    failures: list[KnownJob] = []

    def follow_ids(job_ids: Iterable[str]) -> following.Followed:
        return following.follow_ids(ledger, list(map(submissions.last_rerun, job_ids)), environment)

    def add(followed: following.Followed, needs_success: bool) -> None:
        live_ids.extend(job_id for job_id in followed.live_ids if job_id != own_id)
        if needs_success:
            must_succeed.update(followed.live_roots)
            failures.extend(job for job in followed.ended if job.ending.outcome != FINISHED)

    for each in dependencies:
        if each.is_name:
            followed = following.follow_name(
                ledger,
                _named(each.job),
                os.geteuid(),
                environment,
                but=own_id,
                past=each.needs_success,
            )
        else:
            followed = follow_ids([each.job])
        add(followed, each.needs_success)

    # A job that is no longer found may merely have lost its record. Its id still leads to it.
    if missing := before.must_succeed - must_succeed:
        add(follow_ids(missing), needs_success=True)
    if missing := set(before.live_ids) - before.must_succeed - set(live_ids):
        add(follow_ids(missing), needs_success=False)
    return Progress(list(dict.fromkeys(live_ids)), must_succeed, next(iter(failures), None))


def open_ends(ledger: Ledger, live_ids: list[str]) -> list[int]:
    """Descriptors of which one becomes ready when one of the first of these jobs ends or starts.

    The caller closes them. There is none for a job that has no process left to tell: it has just
    ended, or only another look will show when it does.
    """
    ends = (following.open_end(ledger, job_id) for job_id in live_ids[:MOST_WATCHED])
    return [end for end in ends if end is not None]


def _named(name: str) -> Selection:
    return Selection(pattern=name, is_exact=True)
