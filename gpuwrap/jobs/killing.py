"""What `gpuwrap kill` does: end jobs with their tasks, and wait until their cards are free."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.jobs import following, known_jobs, leftovers
from gpuwrap.jobs.known_jobs import Jobs, KnownJob
from gpuwrap.jobs.ownership import ProcessTable
from gpuwrap.jobs.selection import Selection
from gpuwrap.jobs.termination import Termination
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.ledger.records import Lease
from gpuwrap.system import descendants
from gpuwrap.system.processes import Process

IDLE_SECONDS: float = 10
"""How long a lease may last with nothing that is proved to be its work."""
DYING_SECONDS: float = 60
"""How long work may last after KILL. A driver can take many seconds to free its memory."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
# A cancelled waiter or a job's parent holds no card, and has only its last lines to write.
_LEAVING_SECONDS = 2


class Killings(NamedTuple):
    cancelled: list[str]
    killed: list[str]
    refusals: list[Refusal]
    """One for each job that has not ended."""


def kill(
    state: str,
    selection: Selection,
    grace: float,
    environment: dict[str, str],
    tell: Callable[[str], None],
    *,
    dry_run: bool,
) -> Killings:
    descendants.untag()  # A job may kill itself, and would wait for this process.
    with open_ledger(state) as ledger:
        selected = known_jobs.select_to_change(ledger, selection)
        assert ledger
        for job in selected:
            if _is_reservation(job) and selection.typed_ids:
                raise Refusal(f"{job.id} is a reservation", f"To end it: gpuwrap release {job.id}")
        family = {job.id: job for job in selected if not _is_reservation(job)}
        if selection.typed_ids:  # A `restart` may have moved a container to another lease.
            moved = following.follow_ids(ledger, family, environment).live_ids
            family |= {job.id: job for job in known_jobs.live(ledger).values() if job.id in moved}
        killer = _Killer(ledger, family, time.monotonic() + grace, environment, tell)
        with ledger.folder.explained():
            if dry_run:
                return killer.preview()
            done = killer.run()
    with_leftovers = leftovers.stop(selected, grace, environment)
    return done._replace(killed=list(dict.fromkeys([*done.killed, *with_leftovers])))


class _Killer:
    def __init__(
        self,
        ledger: Ledger,
        family: Jobs,
        deadline: float,
        environment: dict[str, str],
        tell: Callable[[str], None],
    ) -> None:
        self._ledger, self._deadline, self._environment = ledger, deadline, environment
        self._family = family
        """The selected jobs, and each of their tasks that has been seen so far."""
        self._tell = tell
        self._terminations: dict[str, Termination] = {}
        self._cancelled: list[str] = []
        self._killed: list[str] = []

    def preview(self) -> Killings:
        members = self._members(known_jobs.live(self._ledger))
        return Killings(
            cancelled=[job.id for job in members if self._ledger.has(job.id, Kind.WAITER)],
            killed=[lease.id for lease in self._running(members)],
            refusals=[],
        )

    def run(self) -> Killings:
        """Go round until nothing is left: a job may start tasks until it has ended."""
        pause, last_active = _FIRST_PAUSE, time.monotonic()
        while True:
            live = known_jobs.live(self._ledger)
            members = self._members(live)
            has_cancelled = self._cancel(members)
            if self._signal(self._running(members), live) or has_cancelled:
                last_active = time.monotonic()
            elif not members:
                return self._result([])
            else:
                following.clear_stale(self._ledger, [job.id for job in members], self._environment)
            holding = [job for job in members if self._ledger.has(job.id, Kind.WAITER, Kind.LEASE)]
            patience = IDLE_SECONDS if holding else _LEAVING_SECONDS
            if time.monotonic() > min(last_active + patience, self._deadline + DYING_SECONDS):
                return self._result(holding)
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _members(self, live: Jobs) -> list[KnownJob]:
        """The live jobs of the family, which grows by any new task."""
        known = list(self._family.values())
        self._family |= known_jobs.with_tasks([*known, *known_jobs.last_leases(known, live)], live)
        # A record that has taken a known id, but has another owner, is not that job's.
        members = [job for job in live.values() if job.id in self._family]
        return [job for job in members if job.uid == self._family[job.id].uid]

    def _running(self, members: list[KnownJob]) -> list[Lease]:
        leases = [job.record for job in members if isinstance(job.record, Lease) and _may_end(job)]
        return [e for e in leases if not e.is_reservation and self._ledger.has(e.id, Kind.LEASE)]

    def _cancel(self, members: list[KnownJob]) -> bool:
        """Cancel those that wait. Returns whether there were any."""
        waiting = {e.id for e in members if _may_end(e) and self._ledger.has(e.id, Kind.WAITER)}
        if not waiting:
            return False
        with self._ledger.change(tell=self._tell) as change:
            waiters = [each for each in self._ledger.read().queue if each.id in waiting]
            change.cancel(waiters)
        self._cancelled += [each.id for each in waiters]
        return bool(waiters)

    def _signal(self, running: list[Lease], live: Jobs) -> bool:
        """Take the next step towards the end of each lease. Returns whether any has work left."""
        records = [job.record for job in live.values() if job.record]
        owners: dict[Process, set[int]] = {}
        for record in records:
            owners.setdefault(record.caller.process, set()).add(record.caller.uid)
        table = ProcessTable(self._ledger.folder, owners)
        leases = [each for each in records if isinstance(each, Lease)]
        held, terminations = {lease.id: lease for lease in running}, self._terminations
        for lease in running:
            terminations.setdefault(lease.id, Termination(lease, self._deadline, self._environment))
        found = [e for e in terminations if terminations[e].look(held.get(e), leases, table)]
        self._mark([lease_id for lease_id in found if lease_id not in self._killed])
        for lease_id in found:
            terminations[lease_id].act()
        return bool(found)

    def _mark(self, lease_ids: list[str]) -> None:
        """Have these leases count as killed, even if their work exits with 0 when it gets TERM."""
        self._killed += lease_ids
        if lease_ids:
            # Neither a full disk nor a stuck lock may keep a job alive.
            with suppress(Refusal, OSError), self._ledger.change(deadline=0) as change:
                for lease_id in lease_ids:
                    change.amend(lease_id, is_killed=True)

    def _result(self, left: list[KnownJob]) -> Killings:
        left_ids = {job.id for job in left}
        return Killings(
            cancelled=self._cancelled,
            killed=[each for each in self._killed if each not in left_ids],
            refusals=list(map(self._not_ended, left)),
        )

    def _not_ended(self, job: KnownJob) -> Refusal:
        if not _may_end(job):
            return Refusal(f"the task {job.id} is root's", f"Write: sudo gpuwrap kill {job.id}")
        if (termination := self._terminations.get(job.id)) and termination.trouble:
            return Refusal(
                f"{job.id} has not ended: {termination.trouble}",
                "Stop its container through its runtime, or try again as its owner or as root.",
            )
        return Refusal(
            f"{job.id} has not ended, and nothing that can be killed is proved to be its work",
            "`gpuwrap status` shows what holds it. It may be in another PID namespace, or stuck in"
            f" the driver. If its work is over: gpuwrap release {job.id}",
        )


def _is_reservation(job: KnownJob) -> bool:
    return isinstance(job.record, Lease) and job.record.is_reservation


def _may_end(job: KnownJob) -> bool:
    return os.geteuid() in (0, job.uid)
