"""Print the figures of docs/proof.md: `PYTHONPATH=tests:benchmarks python -m speed [PART...]`.

It needs the `test` extra, a C compiler, PyPI for the other tools, and root for a Docker daemon.
For a short run, add `--runs 3 --scale 0.1 --peers genv`.
"""

import argparse
import os
import platform
import resource
import shutil
import signal
import sys
import time
from statistics import median

from rig import driver
from rig.machine import GPUWRAP, KEEPER

from speed import costs, measures, stages, tools
from speed.features import crowd, features, features_tenfold, wait
from speed.interfaces import interfaces
from speed.measures import Queue
from speed.node import Node, first_to_start
from speed.options import Options
from speed.table import row

PEERS = tools.reslock, tools.gpu_gate, tools.genv
SPOOLER = (tools.task_spooler,) if shutil.which("tsp") else ()
WATCH_SECONDS = 65


def launch(options):
    """a job that ends at once, and a pass-through"""
    real = os.path.exists("/dev/nvidiactl")
    with Node(None if real else 8) as node:
        # A runtime that takes no time leaves only gpuwrap's share to measure.
        (node.folder / "docker").symlink_to(shutil.which("true"))
        imports = "import filelock, pynvml"
        commands = {f"python -c '{imports}'": [sys.executable, "-c", imports]}
        for tool in tools.gpuwrap, *(() if real else options.among_peers(*PEERS, *SPOOLER)):
            commands[tools.name(tool) + ", on the real driver" * real] = [*tool(node), "true"]
        passing = {"python -c pass": [sys.executable, "-c", "pass"]}
        passing["gpuwrap docker ps"] = [GPUWRAP, "docker", "ps"]
        for group in commands, passing:
            times = measures.alternating(node, group.values(), runs=options.runs(60))
            for name, taken in zip(group, times, strict=True):
                row(name, taken, baseline=times[0])


def _hand_off(options, tool, cards, waiters, runs=40):
    with Node(cards) as node:
        queue = Queue(node, [*tool(node), node.job], waiters)
        return median(queue.hand_off() for _ in range(options.runs(runs)))


def hand_off(options):
    """from one job's end to the next one's start, with 8 waiting for one card"""
    baseline = _hand_off(options, tools.flock, 1, 8)
    row("flock", baseline, baseline=baseline)
    for tool in tools.gpuwrap, *options.among_peers(*SPOOLER, tools.reslock, tools.genv):
        row(tools.name(tool), _hand_off(options, tool, 1, 8), baseline=baseline)


def profile(options):
    """where the time of that hand-off goes"""
    with Node(1) as node:
        words = [sys.executable, stages.__file__, *tools.gpuwrap(node)[1:], node.job]
        queue = Queue(node, words, 8)
        samples = zip(*(queue.stages() for _ in range(options.runs(40))), strict=True)
        names = [*stages.STAGES.values(), stages.REWRITE, stages.EXEC]
        for name, times in zip(names, samples, strict=True):
            row(name, median(times))


def scale(options):
    """gpuwrap's hand-off, as the queue and the node grow"""
    baseline = None
    for cards, waiters in (8, 8), (8, 50), (80, 8):
        taken = _hand_off(options, tools.gpuwrap, cards, waiters)
        baseline = baseline or taken
        row(f"{cards} cards, {waiters} waiting", taken, baseline=baseline)


def long_queue(options):
    """the hand-off with 500 waiting for 8 cards, beside the quickest peer"""
    baseline = None
    for tool in tools.gpuwrap, *options.among_peers(tools.genv):
        taken = _hand_off(options, tool, 8, options.size(500), runs=30)
        baseline = baseline or taken
        row(tools.name(tool), taken, baseline=baseline)


def docker(options):
    """from one container's end to the next one's start"""
    with Node(1) as node:
        words = node.job_in_docker()
        queue = Queue(node, [tools.gpuwrap(node)[0], *words], 8)
        pairs = [
            (measures.back_to_back(node, words), queue.hand_off(rest=1))
            for _ in range(options.runs(30))
        ]
        bare, ours = map(median, zip(*pairs, strict=True))
        row("two bare runs, back to back", bare, baseline=bare)
        row("gpuwrap, with 8 waiting", ours, baseline=bare)


def burst(options):
    """200 jobs of 0.1 s, started at once on 8 cards, three times"""
    _bursts(options, options.among_peers(*PEERS, *SPOOLER), options.runs(3))


def slow_burst(options):
    """the same once, on a driver that takes 60 ms a card and serves one caller at a time"""
    _bursts(options, options.among_peers(tools.reslock, tools.gpu_gate), 1, cost=60_000)


def _bursts(options, peers, runs, **facts):
    jobs, contenders = options.size(200), [tools.gpuwrap, *peers]

    def once(tool):
        with Node(8, **facts) as node:
            prefix = tool(node)
            (unit,) = costs.medians(node, [costs.Case(costs.UNIT)], 3)
            (elapsed, failed), used = costs.of_block(
                lambda: measures.burst(node, prefix, jobs, 100)
            )
            touched = len(driver.touched(node.folder))
            return elapsed / 1000, used / jobs / unit.processor, failed, touched

    rounds = [list(map(once, contenders)) for _ in range(runs)]
    baseline = None
    for tool, results in zip(contenders, zip(*rounds, strict=True), strict=True):
        seconds, units, failures, touched = zip(*results, strict=True)
        baseline = baseline or median(seconds)
        failed = f"{', '.join(map(str, failures))} of {jobs} failed"
        asked = f", {touched[0]} cards asked about" if facts else ""
        row(f"{tools.name(tool)}: {failed}{asked}", median(seconds), "s", baseline)
        row("  the processor time of a job, with its helpers", median(units), "units")


def size(options):
    """resident memory, and processor time while nothing happens"""
    for tool in tools.gpuwrap, *options.among_peers(tools.reslock):
        with Node(1) as node:
            queue = Queue(node, [*tool(node), node.job], 8)
            pids = {"first waiter": queue.waiting[0].process.pid}
            pids["last waiter"] = queue.waiting[-1].process.pid
            pids |= dict(zip(["keeper"], node.processes(KEEPER), strict=False))
            _watch(tools.name(tool), pids)
    if os.geteuid() == 0:
        with Node(1) as node:
            first_to_start([node.start([tools.gpuwrap(node)[0], *node.job_in_docker()])])
            _watch("gpuwrap", {"a container's keeper": node.processes(KEEPER)[0]})


def _watch(tool, pids):
    time.sleep(2)
    before = {name: measures.cpu_milliseconds(pid) for name, pid in pids.items()}
    time.sleep(WATCH_SECONDS)
    for name, pid in pids.items():
        percent = (measures.cpu_milliseconds(pid) - before[name]) / 10 / WATCH_SECONDS
        row(f"{tool}, {name}: {percent:.3f}% of a core", measures.mebibytes(pid), "MiB")


def kill(options):
    """one card; the command that was typed gets SIGKILL while its container runs on"""
    for tool in tools.gpuwrap, *options.among_peers(*PEERS, *SPOOLER), tools.flock:
        with Node(1) as node:
            prefix = tool(node)[:1] if tool is tools.gpuwrap else tool(node)
            kept = measures.survives_a_kill(node, prefix, node.job_in_docker())
            print(f"  {tools.name(tool):54}{'held' if kept else 'given to a second job'}")


PARTS = {
    each.__name__: each
    for each in (
        interfaces,
        crowd,
        wait,
        features,
        features_tenfold,
        launch,
        hand_off,
        profile,
        scale,
        long_queue,
        docker,
        burst,
        slow_burst,
        size,
        kill,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--runs", type=int, help="repeat nothing more often than this")
    parser.add_argument("--scale", type=float, default=1, help="of every queue, burst and history")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="of interfaces and features, only these",
    )
    every_peer = list(map(tools.name, (*PEERS, *SPOOLER)))
    parser.add_argument(
        "--peers", nargs="*", default=every_peer, choices=every_peer, help="(default: all)"
    )
    given = parser.parse_args()
    if given.scale <= 0 or (given.runs is not None and given.runs < 1):
        parser.error("--runs and --scale must be positive")
    options = Options(most_runs=given.runs, scale=given.scale, rows=given.rows, peers=given.peers)
    chosen = given.parts or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up, as after Ctrl-C.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores. Times are medians.")
    print(f"The unit is python -c '{costs.UNIT[-1]}'. The load is {os.getloadavg()[0]:.1f}.")
    for name in chosen:
        print(f"\n{name}: {PARTS[name].__doc__}")
        PARTS[name](options)
