"""What the commands for jobs cost on a busy node, and what a long queue or history adds."""

import subprocess
import sys
from itertools import islice

import history as past
from rig.machine import GPUWRAP

from gpuwrap.ledger import history
from gpuwrap.ledger.folder import Folder
from gpuwrap.system.ending import FINISHED, Ending
from speed import costs, measures, table, tools
from speed.costs import Case
from speed.node import Node, first_to_start

BUSY_CARDS = 8
ON_BUSY = "--pool", ",".join(map(str, range(BUSY_CARDS)))
ON_FREE = "--pool", str(BUSY_CARDS)
_CANCELLED = 143
_AT_ONCE = 4
# A child's peak includes the memory of the process that started it, so a small one must.
_PRINT_PEAK = """
import os, sys
print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)
"""


def crowd(options):
    """1,000 detached jobs that wait for one card, and a launch on another"""
    count = options.size(1000)
    with Node(2) as node:
        tools.gpuwrap(node)
        first_to_start([node.start([GPUWRAP, "--pool=0", "exec", node.job])])
        before = node.processes("gpuwrap*")
        _submit_sweep(node, count, "--pool=0")
        measures.await_quiet(node)
        waiters = set(node.processes("gpuwrap*")) - set(before)
        mebibytes = sum(map(measures.proportional_mebibytes, waiters))
        table.row(f"the memory of {count:,} waiters", mebibytes, "MiB")
        table.row("the same, for each", mebibytes / count, "MiB")

        launch = [GPUWRAP, "--pool=1", "exec", "true"]
        unqueued = node.environment | {"GPUWRAP_STATE_DIR": f"{node.folder}/empty"}
        cases = {
            "a launch on a free card, with none waiting": Case(launch, unqueued),
            f"the same, with {count:,} waiting": Case(launch),
            "status": Case([GPUWRAP, "status"]),
        }
        _print_with_ratio(node, cases, options.runs(20))
        _print_once(node, "cancel --all", Case([GPUWRAP, "cancel", "--all"]))


def wait(options):
    """`wait ID` for a job that has ended, with a history of 100,000 measured jobs"""
    count = options.size(100_000)
    with Node(1) as node:
        tools.gpuwrap(node)
        ids = _fill_history(node, count)
        alone = node.environment | {"GPUWRAP_STATE_DIR": f"{node.folder}/empty"}
        cases = {
            "with no other job": Case([GPUWRAP, "wait", _finish(node, variables=alone)], alone),
            f"after {count:,} others": Case([GPUWRAP, "wait", _finish(node)]),
            f"before {count // 2:,} of them": Case([GPUWRAP, "wait", ids[count // 2]]),
        }
        _print_with_ratio(node, cases, options.runs(20))
        for name, case in cases.items():
            words = [sys.executable, "-I", "-S", "-c", _PRINT_PEAK, *case.words]
            peak = int(node.output(words, case.variables)) / 1024
            table.row(f"its peak memory, {name}", peak, "MiB")


def features(options):
    """the commands and options for jobs, at a usual size"""
    _features(options, running=8, waiting=20, ended=10_000)


def features_tenfold(options):
    """the same, at ten times that size"""
    _features(options, running=80, waiting=200, ended=100_000)


def _features(options, *, running, waiting, ended):
    running = max(options.size(running) // BUSY_CARDS, 1) * BUSY_CARDS
    waiting, ended = options.size(waiting), options.size(ended)
    print(f"  {running} jobs run and are measured, {waiting} wait, and {ended:,} have ended")
    with Node(BUSY_CARDS + 1) as node:
        tools.gpuwrap(node)
        _fill_history(node, ended)
        share = f"-n{BUSY_CARDS / running:.3f}".removesuffix(".000")
        words = [GPUWRAP, *ON_BUSY, share, "exec", node.job]
        for _ in range(running // _AT_ONCE):
            for job in [node.start(words) for _ in range(_AT_ONCE)]:
                first_to_start([job])
        _submit_sweep(node, waiting, *ON_BUSY)
        measures.await_quiet(node)
        table.heading()
        _print(node, options, _reports() | _launches(node) | _of_one_job(node))
        _print_once(node, "kill --name, the sweep", Case([GPUWRAP, "kill", "--name=sweep"]))
        measures.await_quiet(node)
        _print(node, options, _of_ended_sweep())


def _reports():
    lines = "status", "status --json", "status --name sweep", "history", "history --totals"
    return {line: Case([GPUWRAP, *line.split()]) for line in lines}


def _launches(node):
    earlier = _finish(node, *ON_FREE, "--name=earlier")
    conditions = {
        "a plain launch": [],
        "--detach": ["--detach"],
        "--after ID": ["--after", earlier],
        "--after NAME": ["--after", "earlier"],
        "--limit": ["--name=limited", "--limit=2"],
        "--memory auto": ["--memory=auto"],
    }
    return {
        name: Case([GPUWRAP, *ON_FREE, *words, "exec", "true"])
        for name, words in conditions.items()
    }


def _of_one_job(node):
    ended = _finish(node, *ON_FREE)

    def start_one():
        first_to_start([node.start([GPUWRAP, *ON_FREE, "--name=doomed", "exec", node.job])])

    return {
        "kill, a running job": Case([GPUWRAP, "kill", "--name=doomed"], before=start_one),
        "wait ID": Case([GPUWRAP, "wait", ended]),
        "history ID": Case([GPUWRAP, "history", ended]),
        "logs ID": Case([GPUWRAP, "logs", ended]),
        "rerun ID": Case([GPUWRAP, "rerun"], before=lambda: [_finish(node, *ON_FREE)]),
    }


def _of_ended_sweep():
    return {
        "wait --name, the sweep": Case([GPUWRAP, "wait", "--name=sweep"], status=_CANCELLED),
        "logs --name, the sweep": Case([GPUWRAP, "logs", "--name=sweep"]),
        "rerun --name --dry-run, the sweep": Case([GPUWRAP, "rerun", "--name=sweep", "--dry-run"]),
    }


def _print(node, options, cases):
    rows = {name: (case, None) for name, case in options.chosen(cases).items()}
    table.in_units(node, rows, options.runs(10))


def _print_with_ratio(node, cases, runs):
    """Print each case in units, and then the second as a multiple of the first."""
    table.heading()
    found = table.in_units(node, {name: (case, None) for name, case in cases.items()}, runs)
    first, second, *_ = found.values()
    table.cells(
        "the second, in times the first",
        second.elapsed / first.elapsed,
        second.processor / first.processor,
    )


def _print_once(node, name, case):
    """For a command that cannot be repeated."""
    (unit,) = costs.medians(node, [Case(costs.UNIT)], 3)
    table.cost(name, costs.once(node, case), unit)


def _submit_sweep(node, count, *options):
    """Detach jobs that will wait. Whatever is left of them is killed with the node."""
    kill = [GPUWRAP, "kill", "--name=sweep"]
    node.callback(subprocess.run, kill, env=node.environment, capture_output=True)
    words = [GPUWRAP, *options, "--detach", "--name=sweep", "exec", "true"]
    for done in range(0, count, _AT_ONCE):
        for job in [node.start(words) for _ in range(min(_AT_ONCE, count - done))]:
            if job.finish():
                raise RuntimeError(f"{words} failed")


def _finish(node, *options, variables=None):
    """Run a detached job to its end, and return its id."""
    job = node.output([GPUWRAP, *options, "--detach", "exec", "true"], variables)
    node.output([GPUWRAP, "wait", job], variables)
    return job


def _fill_history(node, count):
    """Record the jobs of benchmarks/history.py, and return their ids."""
    folder, leases = Folder(node.environment["GPUWRAP_STATE_DIR"], create=True), past.leases(count)
    finished, ids = Ending(FINISHED, 0), []
    while batch := list(islice(leases, 100)):
        rows = [
            history.of_lease(lease, finished, has_keeper=True, at=end, measured=past.MEASURED)
            for lease, end in batch
        ]
        history.record(folder, rows)
        ids += [lease.id for lease, _ in batch]
    return ids
