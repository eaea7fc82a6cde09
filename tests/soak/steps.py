"""Kill a launch or its keeper at each step in turn: `PYTHONPATH=tests python -m soak.steps`.

A step is a system call that changes state (see tracer.c). Each trial has a ledger and a card to
itself. The soak's referee finds a double booking, and a rival must get the card afterwards.
"""

import argparse
import itertools
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from rig.machine import job_files
from rig.processes import eventually

from soak import commands, isolation, processes, programs
from soak.node import UUIDS, Node, find_job
from soak.plan import ONE_CARD, Plan
from soak.referee import Referee

RUNTIMES = "exec", "docker", "docker -d", "apptainer"
# Whose steps are counted, and whether the launch has to wait for its card.
CASES = {
    "launch": ("launch", False),
    "waiter": ("launch", True),
    "keeper": ("keeper", False),
}
AT_ONCE = 4
# A container's keeper first asks the runtime after half a second, and then records the answer.
KEEPER_SETTLES = 1.0

_numbers = itertools.count(1)
_double_booked = set()
"""The numbers of the jobs that found another on their card."""


class Job:
    """A launch whose workload runs until `end`."""

    def __init__(self, trial, runtime, traced=False):
        node, self.number = trial.node, next(_numbers)
        self._plan = Plan(self.number, runtime, request=ONE_CARD, pool=(UUIDS.index(trial.card),))
        (self.report,) = trial.referee.expect(self._plan)
        self._gate = trial.enter_context(ExitStack())
        self._gate.enter_context(trial.referee.gate(self._plan))
        self.process = node.start(
            commands.of(node, self._plan).words,
            variables=trial.variables | {processes.JOB_VARIABLE: str(self.number)},
            traced=traced,
            stdout=subprocess.DEVNULL,
        )
        trial.callback(self.process.end)
        self._state = trial.state

    def settle(self):
        """Return once it works, waits in the queue, or has failed."""
        eventually(lambda: self.report.starts or self._is_queued() or self.process.poll())
        return self

    def end(self):
        self._gate.close()

    def _is_queued(self):
        return find_job(self._state, self._plan.name, ["wait"])


class Trial(ExitStack):
    def __init__(self, node, referee, card):
        super().__init__()
        self.node, self.referee, self.card = node, referee, card
        # Lease locks are on the state folder's parent.
        self.state = node.disk / card / "state"
        self.state.parent.mkdir(exist_ok=True)
        self.variables = {"GPUWRAP_STATE_DIR": str(self.state)}

    def run(self, runtime, whose, waits, step):
        """Returns whether there was such a step. Raises `AssertionError` at a broken promise."""
        holder = Job(self, "exec").settle() if waits else None
        victim = Job(self, runtime, traced=True)
        tracer = programs.Tracer(self.node.tracer, victim.process, step, whose)
        killing = self.enter_context(ThreadPoolExecutor()).submit(_kill, tracer)
        victim.settle()
        if whose == "keeper" and runtime.startswith("docker"):
            time.sleep(KEEPER_SETTLES)
        rival = Job(self, "exec").settle()
        if holder:
            holder.end()
            eventually(lambda: victim.report.starts or victim.process.poll())
        # The rival has tried already. A newcomer tries what has changed since.
        newcomer = Job(self, "exec").settle()
        jobs = [job for job in (holder, victim, rival, newcomer) if job]
        for job in jobs:
            job.end()
        try:
            eventually(lambda: rival.report.ends and newcomer.report.ends)
            eventually(lambda: not any(processes.helpers(job.number) for job in jobs))
        except AssertionError:
            raise AssertionError(f"a leak:\n{self._gpuwrap('status')}") from None

        assert not _double_booked & {job.number for job in jobs}, "a double booking"
        was_killed = killing.result()
        if whose == "keeper" or not was_killed:
            assert victim.process.wait() == 0 and victim.report.ends, "a lost job"
        self._gpuwrap("status")
        assert not job_files(self.state), f"left behind: {job_files(self.state)}"
        return was_killed

    def _gpuwrap(self, *words):
        return self.node.ask(*words, variables=self.variables)


def _kill(tracer):
    with tracer:
        if pid := tracer.wait():
            os.kill(pid, signal.SIGKILL)
        return bool(pid)


def every_step(node, referee, runtime, case, stride):
    """Returns the number of kills, and the failures."""
    steps, kills, failures = itertools.count(1, stride), [], queue.SimpleQueue()

    def go_on(card):
        while failures.empty():
            step = next(steps)
            try:
                with Trial(node, referee, card) as trial:
                    if not trial.run(runtime, *CASES[case], step):
                        return
                kills.append(step)
            except AssertionError as error:
                failures.put(f"{runtime}, the {case}'s step {step}: {error}")

    with ThreadPoolExecutor() as threads:
        list(threads.map(go_on, UUIDS[:AT_ONCE]))
    return len(kills), [failures.get() for _ in range(failures.qsize())]


def main():
    parser = argparse.ArgumentParser(prog="soak.steps", description=__doc__)
    add = parser.add_argument
    add("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--every", type=int, default=1, metavar="N", help="only every Nth step")
    add("--sabotage", default="", metavar="PYTHON", help="run this first in each call of gpuwrap")
    options = parser.parse_args()

    node = Node(isolation.enter("soak.steps"), options.runtimes, options.sabotage)
    referee = Referee(
        node.shared, lambda *_: None, lambda _, job, __: _double_booked.add(job.number)
    )
    threading.Thread(target=referee.listen, daemon=True).start()
    failures = []
    for runtime, case in itertools.product(options.runtimes, options.cases):
        kills, failures = every_step(node, referee, runtime, case, options.every)
        print(f"| {runtime} {case} | {kills} |", *failures, sep="\n", flush=True)
        if failures:
            break
    node.close()
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
