"""Submit one job, and judge how it went."""

import subprocess
import tempfile
import time

from soak import blows, family
from soak.node import UUIDS
from soak.plan import CARDS

PATIENCE = 150
"""Seconds. A job that a queue of twenty has not served by then never will be."""


class Job:
    def __init__(self, plan, soak, variables=()):
        self.plan, self.soak = plan, soak
        self.account = soak.testimony.accounts[plan.number]
        self.was_killed = False
        self._variables = {family.MARK: str(plan.number), **dict(variables)}
        self._began = time.monotonic()

    def run(self):
        plan = self.plan
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            self.process = self.soak.node.start(
                self._words(),
                plan.uid,
                variables=self._variables,
                is_guest=plan.is_guest,
                gated=bool(plan.blow and "step" in plan.blow.moment),
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            self.client = family.Member(self.process.pid)
            helpers = [self.soak.thread(blows.deal, self)] if plan.blow else []
            if plan.children and self.wait_for(lambda: self.account.ends):
                helpers += self._lend()
            if plan.children:
                self.process.stdin.close()
            self.process.wait()
            for helper in helpers:
                helper.join()
            self.process.end()
            errors.seek(0)
            self._judge(self.process.returncode, errors.read())

    @property
    def age(self):
        return time.monotonic() - self._began

    def wait_for(self, condition):
        """Whether it came to hold. Only a detached container does anything after its client."""
        while not (result := condition()):
            status = self.process.poll()
            if status is not None and (status or not self._is_detached or self.is_excused()):
                return condition()
            time.sleep(0.01)
        return result

    def is_excused(self):
        upset = self.soak.upsets.since(self._began)
        return self.plan.runtime.startswith("docker") and "daemon restart" in upset

    @property
    def _is_detached(self):
        return " " in self.plan.runtime

    def _words(self):
        plan, node = self.plan, self.soak.node
        name, _, flag = plan.runtime.partition(" ")
        folder, mount, ending = "/shared", f"{node.shared}:/shared", "lend" if plan.children else 0
        if name == "exec":
            folder, launch = node.shared, ["exec"]
        elif name == "apptainer":
            launch = node.apptainer.launch("--nv", "--no-home", "--pwd=/", "-B", mount)
        elif flag == "--restart":
            ending = 1
            launch = node.docker.launch("-d", "--restart=on-failure:1", "-v", mount)
        else:
            launch = node.engines[name].launch("--rm", *flag.split(), "-v", mount)
        narrow = len(plan.pool) < CARDS and "GPUWRAP_LEASE" not in self._variables
        pool = ["--pool", ",".join(map(str, plan.pool))] if narrow else []
        work = [folder, plan.number, plan.request[3], round(plan.seconds * 1000), ending]
        return [*pool, "-n", plan.request[0], *launch, f"{folder}/witness", *work]

    def _lend(self):
        """Make nested calls, with the variables that they would inherit. Some outlive the job."""
        pool = tuple(map(UUIDS.index, self.account.cards))
        variables = {
            "GPUWRAP_LEASE": self.account.lease,
            "CUDA_VISIBLE_DEVICES": ",".join(self.account.cards),
        }
        numbers = range(self.plan.number + 1, self.plan.number + 1 + self.plan.children)
        plans = [self.soak.draw(number, self.plan, pool) for number in numbers]
        children = [self.soak.thread(self.soak.submit, plan, variables) for plan in plans]
        children[0].join()
        return children

    def _judge(self, status, errors):
        plan, account, tally = self.plan, self.account, self.soak.tally
        runs = 2 if "--restart" in plan.runtime else 1
        if status == 0 and not self.was_killed:
            # Its last words may still be on their way, or its container still at work.
            while account.ends < runs and not self.is_excused():
                time.sleep(0.01)
        no_space = "full disk" in self.soak.upsets.since(self._began) and "No space left" in errors
        _, least, most, _ = plan.request
        allowed = {UUIDS[index] for index in plan.pool}
        as_asked = least <= len(account.cards) <= most and allowed.issuperset(account.cards)

        if "Traceback" in errors or (account.starts and not as_asked):
            outcome = None
        elif self.was_killed:
            outcome = "killed"
        elif status == 0 and account.ends == runs:
            outcome = "finished"
        elif self.is_excused():
            outcome = "failed with the Docker daemon"
        elif status == 125 and no_space and not account.starts:
            outcome = "refused for a full disk"
        else:
            outcome = None
        if outcome:
            tally.count("jobs", outcome)
        else:
            tally.fail("lost jobs", f"{plan} had {account.cards} and status {status}: {errors}")
