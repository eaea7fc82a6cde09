"""Count the soak's jobs, faults and failures, and format the totals."""

import threading
import time
from collections import Counter, defaultdict

DOUBLE_BOOKINGS, LEAKS, LOST_JOBS = "double bookings", "leaks", "lost jobs"
OVER_LIMIT, EARLY_STARTS = "starts over a --limit", "starts before an --after"
SURVIVORS, MIXED_USERS = "failures of gpuwrap kill", "packed jobs beside other users"
FAILURES = DOUBLE_BOOKINGS, LEAKS, LOST_JOBS, OVER_LIMIT, EARLY_STARTS, SURVIVORS, MIXED_USERS


class Tally:
    def __init__(self):
        self.failures = []
        self.failed = threading.Event()
        self._counts = defaultdict(Counter)
        self._mutex = threading.Lock()
        self._began = time.monotonic()

    def count(self, heading, kind, times=1):
        with self._mutex:
            self._counts[heading][kind] += times

    def total(self, heading):
        with self._mutex:
            return self._counts[heading].total()

    def fail(self, heading, details):
        self.count(heading, "")
        self.failures.append(f"{heading}: {details}")
        self.failed.set()

    def progress(self):
        figures = [f"{self.total(each):,} {each}" for each in ("leases", "kills", "stops")]
        return f"{self._elapsed()}: {', '.join(figures)}, {len(self.failures)} failures"

    def summary(self):
        """A Markdown table."""
        return "\n".join([*self.rows(), f"| time | {self._elapsed()} | |"])

    def rows(self):
        rows = ["| | Count | Of which |", "|---|---|---|"]
        for heading in dict.fromkeys([*FAILURES, "leases", "kills", *sorted(self._counts)]):
            kinds = self._counts[heading].most_common()
            parts = ", ".join(f"{kind} {count:,}" for kind, count in kinds if kind)
            if heading == "leases":
                total = self.total(heading)
                parts = ", ".join(f"{way} {n:,} ({n / total:.1%})" for way, n in kinds)
            rows.append(f"| {heading} | {self.total(heading):,} | {parts} |")
        return rows

    def _elapsed(self):
        return "{} min {} s".format(*divmod(round(time.monotonic() - self._began), 60))
