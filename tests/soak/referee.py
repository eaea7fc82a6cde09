"""Judge what the workloads report against their plans. Nothing here reads the ledger."""

import fcntl
import math
import os
import struct
import time
from collections import defaultdict
from contextlib import contextmanager

from soak.tally import DOUBLE_BOOKINGS, EARLY_STARTS, MIXED_USERS, OVER_LIMIT, SURVIVORS

_FLOCK = struct.Struct("hhqqi4x")


class Report:
    """What one workload has reported."""

    def __init__(self, plan):
        self.plan = plan
        self.cards, self.lease = [], ""
        self.starts = self.ends = 0
        self.started_at = math.inf
        self.is_killed = False
        """Whether `gpuwrap kill` has said that it is over."""


class Referee:
    def __init__(self, folder, on_start, on_failure):
        """`on_start` gets a workload's report and those of the others on its cards.

        `on_failure` gets a heading, the plan of the job at fault, and the details.
        """
        self.last_start = time.monotonic()
        self._folder, self._on_start, self._on_failure = folder, on_start, on_failure
        self._reports = {}
        self._started_after = defaultdict(list)
        os.mkfifo(folder / "reports")
        self._lines = os.fdopen(os.open(folder / "reports", os.O_RDWR))
        self._running = os.open(folder / "running", os.O_RDWR | os.O_CREAT)
        for name in "reports", "running":
            (folder / name).chmod(0o666)

    def expect(self, plan):
        """Return a report for each of the job's workloads, which fills as they run."""
        reports = {number: Report(plan) for number in plan.workloads}
        self._reports |= reports
        return list(reports.values())

    @contextmanager
    def gate(self, plan):
        """Keep the job's workloads from ending by themselves."""
        paths = [self._folder / f"{number}.gate" for number in plan.workloads]
        with paths[0].open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            for path in paths[1:]:
                path.hardlink_to(paths[0])
            yield

    def note_killed(self, plan):
        """Call this inside the job's `gate`. None of its workloads may run now, or ever end."""
        for number in plan.workloads:
            self._reports[number].is_killed = True
            asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, number, 1, 0)
            if _FLOCK.unpack(fcntl.fcntl(self._running, fcntl.F_GETLK, asked))[0] != fcntl.F_UNLCK:
                self._on_failure(SURVIVORS, plan, "it still runs")

    def listen(self):
        for line in self._lines:
            self.read(line)

    def read(self, line):
        number, verb, *facts = line.split()
        report = self._reports[int(number)]
        if verb == "ends":
            report.ends += 1
            if report.is_killed:
                self._on_failure(SURVIVORS, report.plan, "it has run to its end")
            return
        cards, report.lease, *others = facts
        report.cards = cards.split(",")
        running = [self._reports[int(other)] for other in others]
        self._check_cards(report, running)
        self._check_limit(report.plan, [each.plan for each in running])
        self._check_order(report.plan, [each.plan for each in running])
        self.last_start = report.started_at = time.monotonic()
        report.starts += 1
        if report.starts == 1:
            self._on_start(report, [e for e in running if set(e.cards) & set(report.cards)])

    def _check_cards(self, report, running):
        for card in report.cards:
            plans = [report.plan, *(each.plan for each in running if card in each.cards)]
            details = "\n".join([f"{card} also had", *map(str, plans[1:])])
            # The containers of a project that has too few cards take each of them together.
            takers = [plan for plan in plans if not plan.shares_cards]
            takers += {plan for plan in plans if plan.shares_cards}
            if sum(plan.request.quarters for plan in takers) > 4:
                self._on_failure(DOUBLE_BOOKINGS, report.plan, details)
            elif any(plan.is_packed for plan in plans) and len({plan.uid for plan in plans}) > 1:
                self._on_failure(MIXED_USERS, report.plan, details)

    def _check_limit(self, plan, running):
        alike = {other for other in running if other.name == plan.name} - {plan}
        if plan.limit and len(alike) >= plan.limit:
            self._on_failure(OVER_LIMIT, plan, f"it ran beside {alike}")

    def _check_order(self, plan, running):
        for follower in self._started_after[plan.number]:
            self._on_failure(EARLY_STARTS, follower, f"it started before {plan}")
        if plan.after:
            earlier = self._reports[plan.after.number]
            self._started_after[plan.after.number].append(plan)
            if earlier.plan in running or (plan.after.needs_success and not earlier.ends):
                self._on_failure(EARLY_STARTS, plan, f"it did not wait for {earlier.plan}")
