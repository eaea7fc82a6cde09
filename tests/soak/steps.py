"""Kill a launch or its keeper at each step in turn: `PYTHONPATH=tests python -m soak.steps`.

A step is a system call that changes state (see tracer.c). Each trial has a ledger and a card to
itself. The referee is the soak's workload, which finds a double booking by its own kernel locks,
and a rival that must get the card afterwards.
"""

import argparse
import fcntl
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

from soak import isolation, processes, programs
from soak.node import UUIDS, Node, find_waiter
from soak.reports import Reports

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


class Referee:
    def __init__(self, node):
        self.shared = set()
        """The jobs that found another on their card."""
        self.reports = Reports(node.shared, lambda _: None, lambda job, *_: self.shared.add(job))
        threading.Thread(target=self.reports.listen, daemon=True).start()


class Job:
    """A launch whose workload runs until `end`."""

    def __init__(self, trial, runtime, traced=False):
        node, self.number = trial.node, next(_numbers)
        self.report = trial.referee.reports.by_job[self.number]
        self._gate = trial.enter_context((node.shared / f"{self.number}.gate").open("w"))
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        launch, folder = node.launch(runtime)
        work = [f"{folder}/workload", folder, self.number, 4, 0, 0]
        self.process = node.start(
            [f"--pool={trial.card}", f"--name=job {self.number}.", *launch, *work],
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
        fcntl.flock(self._gate, fcntl.LOCK_UN)

    def _is_queued(self):
        return find_waiter(self._state, f"job {self.number}.")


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

        assert not self.referee.shared & {job.number for job in jobs}, "a double booking"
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
    referee, failures = Referee(node), []
    for runtime, case in itertools.product(options.runtimes, options.cases):
        kills, failures = every_step(node, referee, runtime, case, options.every)
        print(f"| {runtime} {case} | {kills} |", *failures, sep="\n", flush=True)
        if failures:
            break
    node.close()
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
