"""Keep the node busy in rounds, and search for leaks after each."""

import itertools
import os
import signal
import threading
import time
import traceback

from soak import family
from soak.job import PATIENCE, Job
from soak.node import UUIDS
from soak.plan import Plan
from soak.tally import Tally
from soak.testimony import Testimony
from soak.upsets import Upsets

SUBMITTERS = 16
LONGEST_ROUND = 1000
ERASING_ROUNDS = False, True, False, False
MOST_PROCESSES, MOST_MEMORY = 600, 6 << 30
_QUIET_SECONDS = 8


class Soak:
    def __init__(self, node, mix, seed, leases, kills, upset_every):
        self.node, self.tally, self.bystanders = node, Tally(), []
        self.testimony = Testimony(node.shared, self._on_start, self._on_shared)
        self.upsets = Upsets(node, self.tally, seed)
        self._mix, self._seed, self._upset_every = mix, seed, upset_every
        self._goals = {"leases": leases, "kills": kills}
        self._numbers = itertools.count(10, 10)  # Nested calls take those in between.
        self._plans, self._jobs = {}, {}

    def run(self, report):
        """Return at the end, or at the first failure. `report` is called every second."""
        self.thread(self.testimony.listen)
        rounds = self.thread(self._rounds)
        while rounds.is_alive() and not self.tally.failed.wait(1):
            self._supervise()
            report()

    def draw(self, number, *parent):
        return self._mix.draw(self._seed, number, *parent)

    def submit(self, plan, variables=()):
        self._plans[plan.number] = plan, bool(variables)
        self._jobs[plan.number] = job = Job(plan, self, variables)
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
        for erases in itertools.cycle(ERASING_ROUNDS):
            if not self._goes_on():
                return
            self._mix = self._mix._replace(erases=erases and bool(self._upset_every))
            end = self.tally.total("leases") + min(self._goals["leases"] // 3, LONGEST_ROUND)
            threads = [self.thread(self._submit_until, end) for _ in range(SUBMITTERS)]
            threads += [self.thread(self._upset_until, end)] if self._upset_every else []
            for thread in threads:
                thread.join()
            if not self.tally.failures:
                self._search_for_leaks()
            if not self.tally.failures and self._upset_every:
                self._reboot()
                self._search_for_leaks()

    def _goes_on(self, end=float("inf")):
        short = any(self.tally.total(name) < goal for name, goal in self._goals.items())
        return short and self.tally.total("leases") < end and not self.tally.failures

    def _submit_until(self, end):
        while self._goes_on(end):
            self.submit(self.draw(next(self._numbers)))

    def _upset_until(self, end):
        due = self.tally.total("leases") + self._upset_every
        while self._goes_on(end):
            if self.tally.total("leases") >= due:
                due += self._upset_every
                self.upsets.strike(self._mix.erases)
            time.sleep(0.05)

    def _reboot(self):
        """Only the boot id tells. The holder lives on, as a stranger with its PID might."""
        number = next(self._numbers)
        words = ["-n", "all", "exec", "sh", "-c", "echo; exec sleep infinity"]
        holder = self.node.start(words, variables={family.MARK: str(number)})
        holder.line()
        for keeper in family.helpers(number, holder):
            keeper.send(signal.SIGKILL)
        self.bystanders.append(holder)
        self.node.change_boot_id()
        self.tally.count("faults", "boot id changed")

    def _search_for_leaks(self):
        """One job must get every card, and then no keeper or record may be left."""
        self.submit(Plan(next(self._numbers)))
        deadline = time.monotonic() + 30
        while left := self._remains():
            if time.monotonic() > deadline:
                self.tally.fail("leaks", f"an idle node still has {left}")
                return
            time.sleep(0.05)
        self.tally.count("searches for leaks", "")
        while self.bystanders:
            bystander = self.bystanders.pop()
            assert bystander.poll() is None, "something has killed the new owner of a PID"
            bystander.kill()
            bystander.wait()
        for engine in self.node.engines.values():
            engine.clear()

    def _remains(self):
        names = [n for n in os.listdir(self.node.state) if not n.startswith(("lock", "history"))]
        return names + [each.read("cmdline") for each in family.everyone() if each.is_gpuwrap]

    def _supervise(self):
        sizes = [int((each.read("statm") or b"0 0").split()[1]) for each in family.everyone()]
        if len(sizes) > MOST_PROCESSES or sum(sizes) * os.sysconf("SC_PAGESIZE") > MOST_MEMORY:
            self.tally.fail("leaks", f"{len(sizes)} processes have piled up")
        jobs = list(self._jobs.values())
        for job in jobs:
            if job.age > PATIENCE:
                heading = "lost jobs" if job.account.starts else "leaks"
                self.tally.fail(heading, f"{job.plan} is not over after {PATIENCE} s")
                return
        # A guest cannot judge a lease whose keeper is dead, nor another user its container. If
        # only such callers are left, the manual has someone who can judge it make any call.
        is_quiet = time.monotonic() - self.testimony.last_start > _QUIET_SECONDS
        waiting = [job.plan for job in jobs if not job.account.starts]
        if is_quiet and waiting and all(plan.uid or plan.is_guest for plan in waiting):
            self.testimony.last_start = time.monotonic()
            self.tally.count("calls of `status` for waiters who cannot judge a lease", "")
            self.node.ask("status")

    def _on_start(self, number):
        plan, is_nested = self._plans[number]
        self.tally.count("leases", plan.runtime)
        traits = {
            "nested": is_nested,
            "shares": plan.request[3] < 4,
            "several cards": len(self.testimony.accounts[number].cards) > 1,
            "other users": plan.uid,
            "another PID namespace": plan.is_guest,
        }
        for trait in filter(traits.get, traits):
            self.tally.count("traits of leases", trait)

    def _on_shared(self, number, card, rival):
        first, second = self._plans[rival][0], self._plans[number][0]
        self.tally.fail("double bookings", f"card {UUIDS.index(card)} had {first}\nand {second}")
