"""A node's ledger with no processes: requests arrive, take what placement grants, and end."""

from itertools import count
from typing import NamedTuple

from gpuwrap.placement import fair, forecast, planner
from gpuwrap.placement.fair import Ticket
from gpuwrap.placement.need import Need, WaiterSummary
from gpuwrap.placement.standing import Standings


class Job(NamedTuple):
    arrival: int
    user: int
    need: Need

    @property
    def id(self):
        return f"{self.arrival:06}"


class History:
    def __init__(self):
        self.waiting = []
        """In order of arrival."""
        self.running = {}
        """Each job's shares, in the order that they were granted."""
        self.loads = {}
        self.drained = set()
        self.reservations = set()
        self.now = 1
        self.standings = Standings()
        self._leases, self._since = {}, {}
        self._arrivals = count()

    @property
    def queue(self):
        """The waiters, in the order in which they are served."""
        jobs = {job.id: job for job in self.waiting}
        tickets = [
            Ticket(job.id, job.user, self._since[job.id], job.need.priority, job.need.within)
            for job in self.waiting
        ]
        leases = list(map(self.held, self.running))
        return [jobs[key] for key in fair.order(tickets, leases, self.standings)]

    def held(self, job):
        return self._leases[job]._replace(reserved=job in self.reservations)

    def parked(self):
        held = map(self.held, self.running)
        reasons = planner.parked(held, self._entries(), self.drained, self.now)
        return {job: reasons[job.id] for job in self.waiting if job.id in reasons}

    def plan(self, without=()):
        """Who can start on which cards, if the waiters in `without` are passed over."""
        grants = planner.Plan(*self._arguments(without)).grants
        return {job: grants[job.id].cards for job in self.waiting if job.id in grants}

    def whole_plan(self):
        return planner.Plan(*self._arguments())

    def expected_start(self, job):
        return forecast.starts(*self._arguments()).get(job.id)

    def arrive(self, need, user=0):
        job = Job(next(self._arrivals), user, need)
        self.waiting.append(job)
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
        self.end(next(iter(self.running)))

    def end(self, job):
        leases = list(map(self.held, self.running))
        self.standings = self.standings.at(self.now, leases, ending={job.id})
        del self.running[job]

    def used(self, card):
        return sum(cards.get(card, 0) for cards in self.running.values())

    def _entries(self, without=()):
        queue = (job for job in self.queue if job not in without)
        return [WaiterSummary(e.id, e.need, e.user, self._since[e.id]) for e in queue]

    def _arguments(self, without=()):
        entries = self._entries(without)
        return map(self.held, self.running), entries, self.loads, self.drained, self.now
