"""Gather what `gpuwrap history` shows: the jobs of a period. Every time is in milliseconds."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.jobs import following
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import ids
from gpuwrap.ledger.ledger import open_ledger
from gpuwrap.reports import history_rows, history_totals
from gpuwrap.reports.history_rows import LATEST, PastLease


class History(NamedTuple):
    host: str
    now: int
    since: int
    """The start of the period, or 0 for all that is on record."""
    until: int | None
    """The end of the period, if one was given."""
    uid: int | None
    """The one user that the report is about, if any."""
    finished: list[PastLease]
    """In the order in which they were found to have ended."""
    running: list[PastLease]
    """The live leases, as if they ended now."""
    unreadable: int
    """How many lines and files are damaged, or from a newer gpuwrap."""
    live_names: dict[str, str]
    """Those of every user's waiters and leases, by id."""

    @property
    def leases(self) -> list[PastLease]:
        return self.finished + self.running

    def only(self, is_kept: Callable[[PastLease], bool]) -> "History":
        return self._replace(
            finished=list(filter(is_kept, self.finished)),
            running=list(filter(is_kept, self.running)),
        )


def read(
    state: str,
    since: int,
    until: int | None,
    uid: int | None,
    *,
    enough: int | None = None,
    typed_ids: tuple[str, ...] = (),
) -> History:
    """The jobs that ended at `since` or later, or still run, and that started before `until`.

    A screen that has no totals can spare most of the reading. It gives the number of the latest
    jobs that are `enough`, or `typed_ids` for only the lines that mention those.
    """
    running: list[PastLease] = []
    lines: list[PastLease | None] = []
    live_names: dict[str, str] = {}
    with open_ledger(state) as ledger:
        if ledger:
            following.settle(ledger)
            snapshot = ledger.read()
            live_names = {each.id: each.caller.title() for each in snapshot.queue}
            live_names |= {each.id: each.name for each in snapshot.leases}
            with ledger.folder.explained():
                running = history_rows.of_live(ledger.folder, snapshot.leases)
                for start in map(ids.prefix, typed_ids):
                    lines += reversed(list(history_rows.search(ledger.folder, start, since)))
                if not typed_ids:
                    lines = history_rows.read(ledger.folder, since, enough)
    # Keyed by id, since a file that is rotated during the reading can be read twice.
    finished = {each.id: each for each in lines if each and each.ended >= since}
    found = History(
        host=os.uname().nodename,
        now=time.time_ns() // 10**6,
        since=since,
        until=until,
        uid=uid,
        finished=list(finished.values()),
        # A lease that has ended during the reading is in both lists.
        running=[each for each in running if each.id not in finished and each.ended >= since],
        unreadable=sum(each is None for each in lines),
        live_names=live_names,
    )
    if until is not None:
        found = found.only(lambda each: each.started < until)
    history_totals.count_time(found.leases, since, LATEST if until is None else until)
    # Filter last, since one user's lease can enclose another user's.
    return found if uid is None else found.only(lambda each: each.uid == uid)


def choose(history: History, selection: Selection) -> list[str]:
    """The ids that a selection means. An ID may be that of a pipeline that has no line."""
    names = {each.id: each.name for each in history.leases} | history.live_names
    if selection.pattern:
        return selection.choose(names)
    pipelines = {each.pipeline for each in history.leases if each.pipeline}
    chosen = selection.choose(dict.fromkeys(pipelines, "") | names)
    ended = {each.id for each in history.finished}
    for job_id in chosen:
        if job_id in history.live_names and job_id not in ended:
            raise Refusal(f"{job_id} has not ended", "`gpuwrap status` shows it, and `wait` waits.")
    return chosen


def narrowed(history: History, job_ids: list[str], *, with_tasks: bool) -> History:
    """Only these jobs. The tasks of a pipeline that has no line stand for that pipeline."""
    chosen = set(job_ids)
    parents = chosen if with_tasks else chosen - {each.id for each in history.leases}
    return history.only(
        lambda each: each.id in chosen or each.pipeline in parents or each.part_of in parents
    )
