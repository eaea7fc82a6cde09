"""The measurements. Times are in milliseconds."""

import random
import re
import statistics
import subprocess
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from speed.node import first_to_start, settle


def alternating(node, commands, runs):
    """The median time of each command. They take turns, so a change in load meets them all."""

    def once(words):
        time.sleep(0.05)  # Let the last run's keeper leave.
        began = time.perf_counter()
        node.run(words)
        return (time.perf_counter() - began) * 1000

    samples = [list(map(once, commands)) for _ in range(3 + runs)][3:]
    return list(map(statistics.median, zip(*samples, strict=True)))


class Queue:
    """A node on which every card is held, and `waiters` jobs wait."""

    def __init__(self, node, words, waiters):
        self._node, self._words = node, words
        self._random = random.Random(0)
        self.running, self.waiting = [], []
        for _ in node.cards:
            self.running.append(first_to_start([node.start(words)]))
        while len(self.waiting) < waiters:
            self._join(min(8, waiters - len(self.waiting)))

    def hand_off(self, rest=0.1):
        """From the last instant of one job to the first of the next."""
        return sum(self.stages(rest))

    def stages(self, rest=0.1):
        """The parts of a hand-off, as far as the next job tells them. It refills the queue."""
        time.sleep(self._random.uniform(0, 0.25))  # Or we could fall in step with a polling tool.
        last = self.running.pop(0)
        last.end()
        time.sleep(rest)  # Stay off the cores meanwhile.
        if not (following := first_to_start(self.waiting)):
            raise RuntimeError("a card was free, and no waiter took it")
        last.finish()
        self.waiting.remove(following)
        self.running.append(following)
        self._join(1)
        moments = [last.stamps[1], *following.stages, following.stamps[0]]
        return [later - earlier for earlier, later in pairwise(moments)]

    def _join(self, count):
        newcomers = [self._node.start(self._words) for _ in range(count)]
        self.waiting += newcomers
        settle(newcomers)


def back_to_back(node, words):
    """The same gap as a hand-off's, when a shell runs one command after another."""
    both = node.start(["sh", "-c", '"$@"; "$@"', "sh", *words])
    first_to_start([both])
    time.sleep(0.5)
    both.finish()
    return both.stamps[2] - both.stamps[1]


def burst(node, prefix, count, milliseconds):
    """Start them all at once. Returns how long they took, and how many failed."""
    began = time.perf_counter()
    jobs = [node.start([*prefix, node.job, str(milliseconds)]) for _ in range(count)]
    failed = sum(job.finish() != 0 or len(job.stamps) != 2 for job in jobs)
    return (time.perf_counter() - began) * 1000, failed


def survives_a_kill(node, prefix, container):
    """Whether a container keeps its card when the process group that started it is killed."""
    words = [*prefix, *container, "60000"]
    first_to_start([node.start(words)]).abandon()
    return first_to_start([node.start(words)], seconds=15) is None


def mebibytes(pid):
    """Its own, and that of its children."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    found = subprocess.run(["pgrep", f"--parent={pid}"], capture_output=True, check=False)
    own = int(re.search(r"^Rss: +(\d+)", rollup, re.MULTILINE)[1]) / 1024
    return own + sum(mebibytes(int(child)) for child in found.stdout.split())


def proportional_mebibytes(pid):
    """Its own, with its part of the pages that it shares. These add up to the memory in use."""
    with suppress(OSError, TypeError):  # It may have ended.
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return int(re.search(r"^Pss: +(\d+)", rollup, re.MULTILINE)[1]) / 1024
    return 0


def await_quiet(node):
    """Return when gpuwrap's processes together use less than a tenth of a core."""

    def used():
        total = 0
        for pid in node.processes("gpuwrap*"):
            with suppress(OSError):
                total += cpu_milliseconds(pid)
        return total

    for _ in range(20):
        before = used()
        time.sleep(3)
        if 0 <= used() - before < 300:
            return


def cpu_milliseconds(pid):
    """Its own, and that of the children that it has waited for."""
    own = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e6
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return own + 10 * sum(map(int, ticks))
