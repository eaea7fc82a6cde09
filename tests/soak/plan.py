"""What each job asks for and what is done to it, from the seed and its number alone."""

import random
import signal
from typing import NamedTuple

from rig import runtimes

CARDS = 8
# Apptainer wants users with a name, and every Linux has these.
ROOT, IN_DOCKER_GROUP, OTHER_USERS = 0, 1, (2, 65534)


class Request(NamedTuple):
    text: str
    """The value of `-n`."""
    least: int
    most: int
    quarters: int
    """How much of each card it asks for. 4 is the whole card."""


# In these tables, each value is a weight for the random choice.
RUNTIMES = {
    "exec": 900,
    "exec --detach": 30,
    "apptainer": 20,
    "docker": 22,
    "docker -d": 8,
    "docker --restart": 5,
    "docker exec": 12,
    "docker compose": 8,
    "docker API": 8,
    "podman": 10,
    "podman -d": 5,
}
REQUESTS = {
    Request("1", 1, 1, 4): 50,
    Request("2", 2, 2, 4): 10,
    Request("3", 3, 3, 4): 3,
    Request("1-3", 1, 3, 4): 6,
    Request("0.25", 1, 1, 1): 10,
    Request("0.5", 1, 1, 2): 14,
    Request("0.75", 1, 1, 3): 6,
    Request("all", 1, CARDS, 4): 1,
}
TIMES = {"": 60, "1s": 20, "5s": 10, "1m": 10}
ACTIONS = {"kill": 70, "terminate": 5, "stop": 20, "damage": 3, "cancel": 10}
MOMENTS = {"random": 3, "exec": 1, "running": 3, "launch step": 4, "keeper step": 1}
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "stop": signal.SIGSTOP}
# The tracer stops at a step up to this one, which for a launch is past the last of one that waited.
STEPS = {"launch step": 120, "keeper step": 60}


class JobFault(NamedTuple):
    action: str
    target: str
    moment: str
    step: int
    fraction: float
    """How far into the moment the fault comes, from 0 to 1."""
    seconds: float
    """How long a stop lasts."""


class Plan(NamedTuple):
    number: int
    runtime: str = "exec"
    uid: int = ROOT
    request: Request = Request("all", CARDS, CARDS, 4)
    pool: tuple = tuple(range(CARDS))
    seconds: float = 0
    in_inner_namespace: bool = False
    nested_calls: int = 0
    fault: JobFault | None = None
    time: str = ""
    """The value of `--time`, by which it may pass others."""
    is_forked: bool = False

    @property
    def in_oci_container(self):
        return self.runtime.startswith(("docker", "podman"))


class Mix(NamedTuple):
    """The odds of each kind of job and fault. A test narrows them to aim at one safeguard."""

    runtimes: dict = RUNTIMES
    actions: dict = ACTIONS
    moments: dict = MOMENTS
    job_faults: float = 0.35
    forked: float = 0
    """The part of the jobs that are plain `exec` from the forker. Fewer of them get a fault."""
    deletes_leases: bool = False
    """Delete leases' records in place of killing keepers. Only its keeper can restore a record."""

    def draw(self, seed, number, parent=None, cards=()):
        """A job's plan. A nested one has its parent's user and a pool of its parent's `cards`."""
        rng = random.Random(f"{seed} {number}")
        is_forked = not parent and rng.random() < self.forked
        runtime = "exec" if is_forked else _pick(rng, self.runtimes)
        users = {"docker": [ROOT, IN_DOCKER_GROUP], "podman": [ROOT]}
        users = users.get(runtime.split()[0], [ROOT, IN_DOCKER_GROUP, *OTHER_USERS])
        uid, pool = rng.choice(users), range(CARDS)
        if runtime.startswith("podman"):
            pool = range(runtimes.CARDS)
        elif rng.random() < 0.2:
            pool = sorted(rng.sample(pool, 3))
        if parent:
            uid, pool = parent.uid, cards
            runtime = runtime if uid in users and not runtime.startswith("podman") else "exec"
        request = _pick(rng, {key: n for key, n in REQUESTS.items() if key.least <= len(pool)})
        plan = Plan(number, runtime, uid, request, tuple(pool), rng.uniform(0.02, 0.3))
        plan = plan._replace(time=_pick(rng, TIMES), is_forked=is_forked)

        if runtime == "exec" and not is_forked:
            lends = not parent and request.quarters == 4 and rng.random() < 0.04
            plan = plan._replace(in_inner_namespace=rng.random() < 0.05, nested_calls=3 * lends)
        # Containers are few, and have the most ways to go wrong, so more of them get a fault.
        if rng.random() < self.job_faults * (0.25 if is_forked else 1 if runtime == "exec" else 2):
            # The work must last long enough for a card that is wrongly freed to be given out.
            longest = 3 if plan.in_oci_container else 0.6
            plan = plan._replace(
                fault=self._fault(rng, plan), seconds=rng.uniform(longest / 3, longest)
            )
        return plan

    def _fault(self, rng, plan):
        action = _pick(rng, self.actions)
        moment = "running" if action == "damage" else _pick(rng, self.moments)
        # The tracer needs a new process, and a detached job leaves the one that was started.
        if (plan.is_forked and "step" in moment) or "--detach" in plan.runtime:
            moment = "running" if action == "damage" else rng.choice(["random", "running"])
        if action == "cancel":
            return JobFault(action, "client", "queued", 1, rng.random(), 0)
        target = rng.choice(["client", "client", "keeper", "all", "all"])
        if moment == "keeper step":
            target = "keeper"
        if self.deletes_leases and action != "stop" and target != "client":
            action, target, moment = "delete", "client", "running"
        step = rng.randint(1, STEPS.get(moment, 1))
        return JobFault(action, target, moment, step, rng.random(), rng.uniform(0.05, 0.5))


def _pick(rng, odds):
    return rng.choices(list(odds), list(odds.values()))[0]
