"""Submit one job, with the others of its group, and judge how it went."""

import subprocess
import tempfile
import time
from contextlib import ExitStack

from soak import commands, job_faults, processes
from soak.node import UUIDS, find_job
from soak.tally import LOST_JOBS

_LOOK_FOR_HELPERS_EVERY = 0.5


class Job:
    def __init__(self, plan, soak, variables=(), earlier=None):
        """`earlier` is the job that this one is to follow."""
        self.plan, self.soak, self._earlier = plan, soak, earlier
        self.reports = soak.referee.expect(plan)
        self.report = self.reports[0]
        self.reference = plan.name
        """What an `--after` calls it."""
        self.was_killed = self.was_cancelled = False
        self.gate = ExitStack()
        self.began = self._helpers_seen = time.monotonic()
        self._variables = {processes.JOB_VARIABLE: str(plan.number), **dict(variables)}

    def run(self):
        plan, node = self.plan, self.soak.node
        command = commands.of(node, plan, self._earlier.reference if self._earlier else "")
        if plan.fault and plan.fault.action == "gpuwrap kill":
            self.gate.enter_context(self.soak.referee.gate(plan))
        with tempfile.TemporaryFile("w+", errors="replace") as errors, self.gate:
            status = self._call(command.before, errors) if command.before else 0
            status = status or self._run(command, errors)
            errors.seek(0)
            self._judge(status, errors.read())

    @property
    def has_started(self):
        return all(report.starts for report in self.reports)

    @property
    def node_faults(self):
        """The names of those that it has met."""
        return self.soak.node_faults.since(self.began)

    def wait_for(self, condition):
        """Return the condition once it holds, or once the job has ended and it never can."""
        while not (result := condition()):
            if not self._goes_on():
                return condition()
            time.sleep(0.02)
        return result

    def wait_until_known(self):
        """Return the ID of its waiter or lease, or else whether it has started."""
        state, name = self.soak.node.state, self.plan.name
        return self.wait_for(lambda: find_job(state, name) or self.has_started)

    def _call(self, words, errors):
        process = self._start(commands.Command(words), errors)
        process.wait()
        process.end()
        return process.returncode

    def _run(self, command, errors):
        plan = self.plan
        self.process = self._start(
            command, errors, bool(plan.fault and "step" in plan.fault.moment)
        )
        self.client = processes.Process(self.process.pid)
        helpers = [self.soak.thread(job_faults.inject, self)] if plan.fault else []
        helpers += self._submit_others()
        self.process.wait()
        for helper in helpers:
            helper.join()
        if self.process.returncode == 0 and not (self.was_killed or self.was_cancelled):
            self.wait_for(self._has_finished)
        if self.was_cancelled and "--detach" in plan.runtime:
            self.wait_for(lambda: False)
        self.process.end()
        return self.process.returncode

    def _start(self, command, errors, traced=False):
        plan, node = self.plan, self.soak.node
        if plan.is_forked:
            return node.fork(command.words, plan.uid, self._variables, errors)
        return node.start(
            command.words,
            plan.uid,
            program=command.program,
            variables=self._variables | command.variables,
            in_inner_namespace=plan.in_inner_namespace,
            traced=traced,
            stdout=subprocess.DEVNULL,
            stderr=errors,
        )

    def _submit_others(self):
        """Submit the others of its group, and return their threads."""
        plan, soak = self.plan, self.soak
        if plan.lends:
            calls = self._make_nested_calls() if self.wait_for(lambda: self.report.ends) else []
            self.process.stdin.close()
            return calls
        if plan.group == "after" and plan.is_first:
            if not (known := self.wait_until_known()):
                return []
            if isinstance(known, str) and plan.time:  # So about half are followed by their name.
                self.reference = known
        others = [soak.draw(number, plan) for number in plan.others_of_group]
        return [soak.thread(soak.submit, each, (), self if each.after else None) for each in others]

    def _make_nested_calls(self):
        """Make nested calls, with the variables that they would inherit. Some outlive the job."""
        pool = tuple(map(UUIDS.index, self.report.cards))
        variables = {
            "GPUWRAP_LEASE": self.report.lease,
            "CUDA_VISIBLE_DEVICES": ",".join(self.report.cards),
        }
        plans = [self.soak.draw(number, self.plan, pool) for number in self.plan.others_of_group]
        children = [self.soak.thread(self.soak.submit, plan, variables) for plan in plans]
        children[0].join()
        return children

    def _goes_on(self):
        """Whether a report may still come. The last may be unread, or the job may be detached."""
        if (status := self.process.poll()) is None:
            return True
        if status != 0 or self._met_daemon_restart():
            return False
        if "--detach" not in self.plan.runtime:
            return not self.was_killed
        unseen = time.monotonic() - self._helpers_seen
        if unseen > _LOOK_FOR_HELPERS_EVERY:
            # One look may miss a process that forks and exits.
            if not any(self._has_helpers() or time.sleep(0.2) for _ in range(5)):
                return False
            self._helpers_seen = time.monotonic()
        return True

    def _has_helpers(self):
        return any(not each.is_sampler for each in processes.helpers(self.plan.number))

    def _has_finished(self):
        runs = 2 if "--restart" in self.plan.runtime else 1
        return all(report.ends == runs for report in self.reports)

    def _met_daemon_restart(self):
        return self.plan.runtime.startswith("docker") and "daemon restart" in self.node_faults

    def _judge(self, status, errors):
        log = self.soak.node.log(self.plan.number)
        errors += log.read_text() if log.exists() else ""
        if outcome := self._outcome(status, errors):
            self.soak.tally.count("jobs", outcome)
        else:
            cards = [report.cards for report in self.reports]
            details = f"had {cards}, met {self.node_faults}, and has status {status}: {errors}"
            self.soak.tally.fail(LOST_JOBS, f"{self.plan} {details}")

    def _outcome(self, status, errors):
        """None if nothing that was done to the job explains how it went."""
        started = [report for report in self.reports if report.starts]
        if "Traceback" in errors or not all(map(self._is_as_asked, started)):
            return None
        if self.was_killed:
            return "killed"
        if self.was_cancelled:
            # The mark of a cancellation is in the state folder.
            excused = "folder deleted" in self.node_faults or self._met_daemon_restart()
            gave_up = not started and status == self._status_if_cancelled()
            return "cancelled" if gave_up or excused else None
        if status == 0 and self._has_finished():
            return "finished"
        if self._met_daemon_restart():
            return "failed with the Docker daemon"
        return None if started and not self.plan.is_compose else self._refusal(status, errors)

    def _is_as_asked(self, report):
        request, pool = self.plan.request, {UUIDS[index] for index in self.plan.pool}
        return request.least <= len(report.cards) <= request.most and set(report.cards) <= pool

    def _status_if_cancelled(self):
        if "--detach" in self.plan.runtime:
            return 0
        # An API client exits as it does for any error from its daemon.
        return 125 if self.plan.runtime in ("docker API", "exec Python") else 143

    def _refusal(self, status, errors):
        plan, faults = self.plan, self.node_faults
        if "will not run, since its --after" in errors or "is neither the id of one job" in errors:
            # The history tells how a job has ended, and it is in the state folder.
            earlier = self._earlier
            was_hit = earlier.plan.fault or earlier.node_faults
            return "not run for a failed or unknown --after" if was_hit else None
        # Compose reports the refusal of a container with a status of its own.
        if status != 125 and "--detach" not in plan.runtime and not plan.is_compose:
            return None
        if "full disk" in faults and "No space left" in errors:
            return "refused for a full disk"
        # Only the daemon can say which cards a container has.
        asks_daemon = plan.runtime in ("docker exec", "docker create", "docker compose")
        is_unanswered = "daemon hung" in faults and "does not answer" in errors
        if asks_daemon and is_unanswered and "waiting for" not in errors:
            return "refused on arrival for a hung daemon"
        return None
