"""`--after` and `--after-any`: a waiter competes for cards only once other jobs have ended."""

import os
from collections import defaultdict

from gpuwrap.acquire.waiting import Waiting
from gpuwrap.console import quoted
from gpuwrap.errors import DependencyFailed, Refusal
from gpuwrap.jobs import dependencies, known_jobs
from gpuwrap.jobs.known_jobs import KnownJob
from gpuwrap.ledger.records import Dependency, Waiter


class After:
    def __init__(self, waiting: Waiting) -> None:
        """Refuse a job that is unknown, and one that waits for this one."""
        self._waiting, self._caller, settings = waiting, waiting.caller, waiting.settings
        texts = dict.fromkeys(settings.after_any, False) | dict.fromkeys(settings.after, True)
        self.jobs = tuple(
            dependencies.resolve(waiting.ledger, text, self._caller.uid, needs_success)
            for text, needs_success in texts.items()
        )
        self._check_no_circle()
        self._progress = self._look(dependencies.NOTHING_SEEN)

    @property
    def is_ready(self) -> bool:
        return not (self._progress.live_ids or self._progress.failed)

    def update(self) -> None:
        """Look again. Raises `DependencyFailed` if the job must never start."""
        self._progress = self._look(self._progress)
        if failed := self._progress.failed:
            which = f"{quoted(failed.name)} ({failed.id})" if failed.name else failed.id
            raise DependencyFailed(
                f"this job will not run, since its --after {which} ended as {failed.ending}",
                "To start however the other job ends, use --after-any.",
            )
        self._check_no_circle()  # Two jobs that close one may have been submitted at once.

    def open_ends(self) -> tuple[list[int], bool]:
        """Descriptors for the caller to sleep on and close, and whether they cover every end."""
        live_ids = self._progress.live_ids
        ends = dependencies.open_ends(self._waiting.ledger, live_ids)
        return ends, len(ends) >= min(len(live_ids), dependencies.MOST_WATCHED)

    def _look(self, before: dependencies.Progress) -> dependencies.Progress:
        ledger, environment = self._waiting.ledger, self._waiting.settings.environment
        return dependencies.progress(ledger, self.jobs, self._caller.id, before, environment)

    def _check_no_circle(self) -> None:
        """Follow what each job waits for: its own dependencies, and its tasks."""
        caller = self._caller
        me = KnownJob(caller.id, os.geteuid(), caller.title(), parents=(caller.part_of,))
        by_name: dict[tuple[int, str], list[KnownJob]] = defaultdict(list)
        tasks: dict[str, list[KnownJob]] = defaultdict(list)
        live = known_jobs.live(self._waiting.ledger) | {me.id: me}
        for job in live.values():
            by_name[job.uid, job.name].append(job)
            for parent in job.parents:
                tasks[parent].append(job)

        def take(dependency: Dependency, uid: int) -> list[KnownJob]:
            """The jobs that it names, unless they have been taken before."""
            if dependency.is_name:
                return by_name.pop((uid, dependency.job), [])
            return [live.pop(dependency.job)] if dependency.job in live else []

        for first in self.jobs:
            pending = take(first, me.uid)
            while pending:
                job = pending.pop()
                if job is me:
                    raise Refusal(
                        f"this job would wait for itself, through {quoted(first.job)}",
                        "Give it another --name, or name the jobs to wait for by their IDs.",
                    )
                pending += tasks.pop(job.id, [])
                for each in job.record.after if isinstance(job.record, Waiter) else ():
                    pending += take(each, job.uid)
