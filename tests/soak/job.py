"""Submit one job, and judge how it went."""

import json
import subprocess
import tempfile
import time

from soak import job_faults, processes
from soak.node import INSIDE, UUIDS
from soak.plan import CARDS

JOB_TIMEOUT = 150
"""In seconds. The queue has about twenty jobs, so one that takes longer than this is stuck."""


class Job:
    def __init__(self, plan, soak, variables=()):
        self.plan, self.soak = plan, soak
        self.report = soak.reports.by_job[plan.number]
        self.name = f"job {plan.number}."
        self.was_killed = self.was_cancelled = False
        self._log = soak.node.work / f"{plan.number}.log"
        self._variables = {processes.JOB_VARIABLE: str(plan.number), **dict(variables)}
        self._began = time.monotonic()

    def run(self):
        plan = self.plan
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            self.process = self._start(errors)
            self.client = processes.Process(self.process.pid)
            helpers = [self.soak.thread(job_faults.inject, self)] if plan.fault else []
            if plan.nested_calls and self.wait_for(lambda: self.report.ends):
                helpers += self._make_nested_calls()
            if plan.nested_calls:
                self.process.stdin.close()
            self.process.wait()
            for helper in helpers:
                helper.join()
            self.process.end()
            errors.seek(0)
            self._judge(self.process.returncode, errors.read())

    def _start(self, errors):
        plan, node = self.plan, self.soak.node
        if plan.is_forked:
            return node.fork(self._words(), plan.uid, self._variables, errors)
        return node.start(
            self._words(),
            plan.uid,
            variables=self._variables,
            in_inner_namespace=plan.in_inner_namespace,
            traced=bool(plan.fault and "step" in plan.fault.moment),
            stdout=subprocess.DEVNULL,
            stderr=errors,
        )

    @property
    def age(self):
        return time.monotonic() - self._began

    def wait_for(self, condition):
        """Return the condition once it holds, or once the job has ended and it never can."""
        while not (result := condition()):
            status = self.process.poll()
            container_goes_on = status == 0 and self._is_detached and not self.met_daemon_restart()
            if status is not None and not container_goes_on:
                return condition()
            time.sleep(0.01)
        return result

    def met_daemon_restart(self):
        faults = self.soak.node_faults.since(self._began)
        return self.plan.runtime.startswith("docker") and "daemon restart" in faults

    @property
    def _is_detached(self):
        return self.plan.runtime.endswith(("-d", "--restart", "compose", "--detach"))

    def _words(self):
        plan, node = self.plan, self.soak.node
        options = ["-n", plan.request.text, "--name", self.name]
        if len(plan.pool) < CARDS and "GPUWRAP_LEASE" not in self._variables:
            options += ["--pool", ",".join(map(str, plan.pool))]
        if plan.time:
            options += ["--time", plan.time]
        if "--detach" in plan.runtime:
            options += ["--log", self._log]
        if "compose" in plan.runtime:
            project = "-p", f"job{plan.number}", "-f", self._compose_file()
            return [*options, "docker-compose", *project, "up", "-d"]
        launch, folder = node.launch(plan.runtime)
        return [*options, *launch, *self._workload(folder)]

    def _workload(self, folder):
        plan = self.plan
        ending = "lend" if plan.nested_calls else int("--restart" in plan.runtime)
        work = [folder, plan.number, plan.request.quarters, round(plan.seconds * 1000), ending]
        return [f"{folder}/workload", *map(str, work)]

    def _compose_file(self):
        node = self.soak.node
        service = {"image": node.docker.image, "gpus": "all", "network_mode": "none"}
        service |= {"command": self._workload(INSIDE), "volumes": [node.mount]}
        path = node.work / f"{self.plan.number}.json"
        path.write_text(json.dumps({"services": {"work": service}}))
        return path

    def _make_nested_calls(self):
        """Make nested calls, with the variables that they would inherit. Some outlive the job."""
        pool = tuple(map(UUIDS.index, self.report.cards))
        variables = {
            "GPUWRAP_LEASE": self.report.lease,
            "CUDA_VISIBLE_DEVICES": ",".join(self.report.cards),
        }
        numbers = range(self.plan.number + 1, self.plan.number + 1 + self.plan.nested_calls)
        plans = [self.soak.draw(number, self.plan, pool) for number in numbers]
        children = [self.soak.thread(self.soak.submit, plan, variables) for plan in plans]
        children[0].join()
        return children

    def _judge(self, status, errors):
        plan, report, tally = self.plan, self.report, self.soak.tally
        runs = 2 if "--restart" in plan.runtime else 1
        if status == 0 and not (self.was_killed or self.was_cancelled):
            # The workload's last report may be unread, or its detached container still running.
            while report.ends < runs and not self.met_daemon_restart():
                time.sleep(0.01)
        while self.was_cancelled and processes.helpers(plan.number):  # It may be detached.
            time.sleep(0.05)
        faults = self.soak.node_faults.since(self._began)
        errors += self._log.read_text() if self._log.exists() else ""
        no_space = "full disk" in faults and "No space left" in errors
        # Only the daemon can say which cards the container has.
        no_answer = plan.runtime == "docker exec" and "daemon hung" in faults
        no_answer = no_answer and "does not answer" in errors
        right_count = plan.request.least <= len(report.cards) <= plan.request.most
        as_asked = right_count and set(report.cards) <= {UUIDS[index] for index in plan.pool}

        if "Traceback" in errors or (report.starts and not as_asked):
            outcome = None
        elif self.was_killed:
            outcome = "killed"
        elif self.was_cancelled:
            # The mark of a cancellation is in the state folder.
            excused = "folder deleted" in faults or self.met_daemon_restart()
            # An API client exits as it does for any error from its daemon.
            expected = {"exec --detach": 0, "docker API": 125}.get(plan.runtime, 143)
            gave_up = not report.starts and status == expected
            outcome = "cancelled" if gave_up or excused else None
        elif status == 0 and report.ends == runs:
            outcome = "finished"
        elif self.met_daemon_restart():
            outcome = "failed with the Docker daemon"
        elif status == 125 and no_space and not report.starts:
            outcome = "refused for a full disk"
        elif status == 125 and no_answer and not report.starts and "waiting for" not in errors:
            outcome = "refused on arrival for a hung daemon"
        else:
            outcome = None
        if outcome:
            tally.count("jobs", outcome)
        else:
            tally.fail("lost jobs", f"{plan} had {report.cards} and status {status}: {errors}")
