"""Keep the node busy in rounds, and search for leaks after each."""

import itertools
import os
import signal
import threading
import time
import traceback

from rig.machine import job_files

from soak import processes
from soak.job import Job
from soak.node_faults import NodeFaults
from soak.plan import NUMBERS_PER_GROUP, WAY_IN, Plan
from soak.referee import Referee
from soak.tally import LEAKS, LOST_JOBS, Tally

LONGEST_ROUND = 1000
DELETES_LEASES_BY_ROUND = False, True, False, False
MOST_PROCESSES, MOST_MEMORY = 600, 6 << 30
_QUIET_SECONDS = 8
# A wait has no limit but the end of its round, since fair shares let many jobs pass a large one.
_STUCK_SECONDS = 150


class Soak:
    def __init__(self, node, mix, options):
        """`options` are those of the command line."""
        self.node, self.tally, self.bystanders = node, Tally(), []
        self.referee = Referee(node.shared, self._on_start, self._on_failure)
        self.node_faults = NodeFaults(node, self.tally, options.seed)
        self._mix, self._seed, self._submitters = mix, options.seed, options.submitters
        self._node_fault_every = options.node_fault_every
        self._goals = {"leases": options.leases, "kills": options.kills}
        self._deadline = time.monotonic() + options.minutes * 60
        self._numbers = itertools.count(NUMBERS_PER_GROUP, NUMBERS_PER_GROUP)
        self._jobs = {}
        self._last_status = time.monotonic()

    def run(self, show_progress):
        """Return at the end, or at the first failure. `show_progress` is called every second."""
        self.thread(self.referee.listen)
        rounds = self.thread(self._rounds)
        while rounds.is_alive() and not self.tally.failed.wait(1):
            self._supervise()
            show_progress()

    def draw(self, number, *group):
        return self._mix.draw(self._seed, number, *group)

    def submit(self, plan, variables=(), earlier=None):
        self._jobs[plan.number] = job = Job(plan, self, variables, earlier)
        job.run()
        del self._jobs[plan.number]

    def thread(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except BaseException:
                self.tally.fail("faults of the soak", traceback.format_exc())

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _rounds(self):
        for deletes_leases in itertools.cycle(DELETES_LEASES_BY_ROUND):
            if not self._should_continue():
                return
            if self._node_fault_every:
                self._mix = self._mix._replace(deletes_leases=deletes_leases)
            end = self.tally.total("leases") + min(self._goals["leases"] // 3, LONGEST_ROUND)
            threads = [self.thread(self._submit_until, end) for _ in range(self._submitters)]
            if self._node_fault_every:
                threads.append(self.thread(self._inject_node_faults_until, end))
            for thread in threads:
                thread.join()
            if not self.tally.failures:
                self._search_for_leaks()
            if not self.tally.failures and self._node_fault_every:
                self._reboot()
                self._search_for_leaks()

    def _should_continue(self, end=float("inf")):
        short = any(self.tally.total(name) < goal for name, goal in self._goals.items())
        is_over = self.tally.total("leases") >= end or time.monotonic() > self._deadline
        return short and not is_over and not self.tally.failures

    def _submit_until(self, end):
        while self._should_continue(end):
            self.submit(self.draw(next(self._numbers)))

    def _inject_node_faults_until(self, end):
        due = self.tally.total("leases") + self._node_fault_every
        while self._should_continue(end):
            if self.tally.total("leases") >= due:
                due += self._node_fault_every
                self.node_faults.inject_next(self._mix.deletes_leases)
            time.sleep(0.05)

    def _reboot(self):
        """Fake a reboot under a job that holds every card.

        Only the boot id changes. The job's process lives on, and stands for an unrelated process
        that has the same PID after the reboot.
        """
        number = next(self._numbers)
        words = ["-n", "all", "exec", "sh", "-c", "echo; exec sleep infinity"]
        holder = self.node.start(words, variables={processes.JOB_VARIABLE: str(number)})
        holder.line()
        for keeper in processes.helpers(number, holder):
            keeper.send(signal.SIGKILL)
        self.bystanders.append(holder)
        self.node.change_boot_id()
        self.tally.count("faults", "boot id changed")

    def _search_for_leaks(self):
        """One job must get every card, and then no keeper or record may be left."""
        self.submit(Plan(next(self._numbers)))
        deadline = time.monotonic() + 30
        while left := self._leftovers():
            if time.monotonic() > deadline:
                self.tally.fail(LEAKS, f"an idle node still has {left}")
                return
            time.sleep(0.05)
        self.tally.count("searches for leaks", "")
        while self.bystanders:
            bystander = self.bystanders.pop()
            assert bystander.poll() is None, "something has killed the new owner of a PID"
            bystander.kill()
            bystander.wait()
        for runtime in self.node.oci_runtimes.values():
            runtime.clear()
        self.node.start_box()

    def _leftovers(self):
        others = (each for each in processes.all_processes() if each.pid != self.node.forker.pid)
        running = [each.describe() for each in others if each.is_gpuwrap]
        return job_files(self.node.state) + running

    def _supervise(self):
        sizes = [
            int((each.read("statm") or b"0 0").split()[1]) for each in processes.all_processes()
        ]
        if len(sizes) > MOST_PROCESSES or sum(sizes) * os.sysconf("SC_PAGESIZE") > MOST_MEMORY:
            self.tally.fail(LEAKS, f"{len(sizes)} processes have piled up")
        jobs = list(self._jobs.values())
        now = time.monotonic()
        for job in jobs:  # The first of a group also waits for the others.
            if now - job.report.started_at > _STUCK_SECONDS and not job.plan.others_of_group:
                self.tally.fail(LOST_JOBS, f"{job.plan} is not over after {_STUCK_SECONDS} s")
                return
        if now - self.referee.last_start > _STUCK_SECONDS:
            plans = [job.plan for job in jobs]
            self.tally.fail(LEAKS, f"none of these has started in {_STUCK_SECONDS} s: {plans}")
            return
        # Once a lease's keeper is dead, a waiter in the inner PID namespace cannot judge the lease,
        # and another user's waiter cannot judge its container. If only such waiters are left, do as
        # the manual says: run any gpuwrap command as someone who can.
        is_quiet = now - max(self.referee.last_start, self._last_status) > _QUIET_SECONDS
        waiting = [job.plan for job in jobs if not (job.report.starts or job.plan.after)]
        if is_quiet and waiting and all(plan.uid or plan.in_inner_namespace for plan in waiting):
            self._last_status = now
            self.tally.count("calls of `status` for waiters who cannot judge a lease", "")
            self.node.ask("status")

    def _on_start(self, report, neighbours):
        plan = report.plan
        self.tally.count("leases", WAY_IN[plan.runtime])
        self.tally.count("forms of launch", plan.runtime)
        traits = {
            "nested": plan.is_nested,
            "forked": plan.is_forked,
            "stated a time": plan.time,
            "shares": plan.request.quarters < 4 and not plan.is_packed,
            "several cards": len(report.cards) > 1,
            "other users": plan.uid,
            "another PID namespace": plan.in_inner_namespace,
            "--limit": plan.limit,
            "--after": plan.after and plan.after.needs_success,
            "--after-any": plan.after and not plan.after.needs_success,
            "--memory auto": plan.is_packed,
            "packed beside another job": plan.is_packed and neighbours,
            "on a shared Compose card": plan.shares_cards,
        }
        for trait in filter(traits.get, traits):
            self.tally.count("traits of leases", trait)

    def _on_failure(self, heading, plan, details):
        faults = self.node_faults.since(time.monotonic() - _QUIET_SECONDS)
        self.tally.fail(heading, f"{plan}: {details}\nThe node's latest faults: {faults}")
