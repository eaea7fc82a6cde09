"""What a command costs, with all the processes that gpuwrap leaves behind for it."""

import ctypes
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

UNIT = [sys.executable, "-c", "import filelock, pynvml"]
"""The least that a launch in Python could cost. Every other cost is a multiple of this one's."""
_PR_SET_CHILD_SUBREAPER = 36
_WARM_UP_RUNS = 1


class Cost(NamedTuple):
    """In milliseconds."""

    elapsed: float
    processor: float
    """That of the command, of the children that it waits for, and of its `Case.server`."""
    helpers: float
    """The processor time of keepers and their like, which the command does not wait for."""

    def minus(self, other):
        return Cost(*(own - others for own, others in zip(self, other, strict=True)))


class Case(NamedTuple):
    words: Sequence
    variables: dict | None = None
    """In place of the node's."""
    before: Callable = lambda: None
    """It is not timed. It may return more words for the command."""
    after: Callable = lambda: None
    """It is not timed, and must end whatever work the command has left running."""
    server: int | None = None
    """A process that is there already, and does some of the work."""
    status: int = 0


def medians(node, cases, runs):
    """The cost of each case. They take turns, so a change in load meets them all."""
    with _adopting_orphans():
        rounds = [[once(node, case) for case in cases] for _ in range(_WARM_UP_RUNS + runs)]
    by_case = zip(*rounds[_WARM_UP_RUNS:], strict=True)
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in by_case]


def once(node, case):
    words = [*case.words, *(case.before() or ())]
    earlier, served = _children(os.getpid()), _served(case.server)
    with open(node.folder / "stderr", "w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            words,
            env=case.variables or node.environment,
            cwd=node.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
        )
        process.returncode, processor = _reap(process.pid)
        elapsed = (time.perf_counter() - began) * 1000
        if process.returncode != case.status:
            errors.seek(0)
            raise RuntimeError(f"{words} failed: {errors.read()}")
    processor += _served(case.server) - served
    case.after()
    return Cost(elapsed, processor, _await_helpers(earlier))


def of_block(block):
    """Call `block`, which waits for what it starts. Returns its result, and the processor time."""
    earlier, before = _children(os.getpid()), _of_reaped()
    with _adopting_orphans():
        result = block()
        _await_helpers(earlier)
    return result, _of_reaped() - before


def _await_helpers(earlier):
    """Wait for gpuwrap's orphans, but not the `earlier` ones, and return their processor time."""
    total = 0
    while helpers := list(filter(_is_gpuwraps, _children(os.getpid()) - earlier)):
        total += sum(_reap(pid)[1] for pid in helpers)
    return total


def _of_reaped():
    times = os.times()
    return (times.children_user + times.children_system) * 1000


@contextmanager
def _adopting_orphans():
    """Become the parent of every keeper, so as to learn its processor time when it ends."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _reap(pid):
    """Wait for a child. Returns its status, and its processor time."""
    _, status, usage = os.wait4(pid, 0)
    return os.waitstatus_to_exitcode(status), (usage.ru_utime + usage.ru_stime) * 1000


def _is_gpuwraps(pid):
    return Path(f"/proc/{pid}/comm").read_text().startswith("gpuwrap")


def _children(parent):
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int(_stat(process.name)[1]) == parent:
                found.add(int(process.name))
    return found


def _served(server):
    """The processor time so far of a server, and of its children, living or waited for."""
    if server is None:
        return 0
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(server, ctypes.byref(clock))
    try:
        own = time.clock_gettime(clock.value) * 1000
        ended = sum(map(int, _stat(server)[13:15])) * 1000 / os.sysconf("SC_CLK_TCK")
    except OSError:
        return 0
    return own + ended + sum(map(_served, _children(server)))


def _stat(pid):
    """The fields of /proc/PID/stat that follow the name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
