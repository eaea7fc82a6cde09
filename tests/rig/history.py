"""A node's ledger with no processes: requests arrive, take what placement grants, and end."""

from itertools import count
from typing import NamedTuple

from gpuwrap.placement import forecast, planner
from gpuwrap.placement.need import Need, WaiterSummary
from gpuwrap.placement.turns import next_turn


class Job(NamedTuple):
    """Ordered by its place in the queue."""

    turn: int
    arrival: int
    user: int
    need: Need

    @property
    def id(self):
        return str(self.arrival)


class History:
    def __init__(self):
        self.waiting = []
        self.running = {}
        """Each job's shares, in the order that they were granted."""
        self.loads = {}
        self.drained = set()
        self.reservations = set()
        self.now = 1
        self._leases, self._since = {}, {}
        self._arrivals = count()

    def held(self, job):
        return self._leases[job]._replace(reserved=job in self.reservations)

    def parked(self):
        held = map(self.held, self.running)
        reasons = planner.parked(held, self._entries(), self.drained, self.now)
        return {job: reasons[job.id] for job in self.waiting if job.id in reasons}

    def plan(self):
        grants = self.whole_plan().grants
        return {job: grants[job.id].cards for job in self.waiting if job.id in grants}

    def whole_plan(self):
        return planner.Plan(*self._arguments())

    def expected_start(self, job):
        return forecast.starts(*self._arguments()).get(job.id)

    def arrive(self, need, user=0):
        served = [job for job, cards in self.running.items() if need.competes_for(cards)]
        rivals = [job for job in self.waiting if need.competes_for(job.need.uuids)]
        turns = (
            [(job.user, job.turn) for job in jobs if job.need.within == need.within]
            for jobs in (served, rivals)
        )
        job = Job(next_turn(user, *turns), next(self._arrivals), user, need)
        self.waiting = sorted([*self.waiting, job])
        self._since[job.id] = self.now
        return job

    def start(self, job, lease=None):
        self._leases[job] = lease or self.whole_plan().grants[job.id]
        self.waiting.remove(job)
        self.running[job] = self._leases[job].cards

    def settle(self):
        """Start all that can start."""
        grants = self.whole_plan().grants
        for job in [job for job in self.waiting if job.id in grants]:
            self.start(job, grants[job.id])

    def end_oldest(self):
        del self.running[next(iter(self.running))]

    def used(self, card):
        return sum(cards.get(card, 0) for cards in self.running.values())

    def _entries(self):
        return [WaiterSummary(e.id, e.need, e.user, self._since[e.id]) for e in self.waiting]

    def _arguments(self):
        return map(self.held, self.running), self._entries(), self.loads, self.drained, self.now
