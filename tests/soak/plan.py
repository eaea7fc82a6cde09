"""What each job asks for and what is done to it, from the seed and its number alone."""

import random
import signal
from typing import NamedTuple

from rig import runtimes

CARDS = 8
# Apptainer wants users with a name, and every Linux has these.
ROOT, IN_DOCKER_GROUP, OTHER_USERS = 0, 1, (2, 65534)
SERVICES = 3
"""In each Compose project."""
NUMBERS_PER_GROUP, NUMBERS_PER_JOB = 100, 10


class Request(NamedTuple):
    text: str
    """The value of `-n`."""
    least: int
    most: int
    quarters: int
    """How much of each card it asks for. 4 is the whole card."""


# For each way in, its forms of launch. A form's first word is its runtime. Here and in the tables
# below, a number is a weight for the random choice. Containers cost the most, so these weights give
# each way just over a twentieth of the leases, and the rest to `exec`.
WAYS_IN = {
    "exec": {"exec": 425},
    "--detach": {"exec --detach": 60},
    "Python": {"exec Python": 66},
    "docker": {"docker": 33, "docker -d": 11, "docker --restart": 3, "docker exec": 24},
    "podman": {"podman": 52, "podman -d": 16},
    "apptainer": {"apptainer": 63},
    "shims": {"apptainer shim": 52, "docker shim": 8, "apptainer pipeline --detach": 10},
    "create and start": {"docker create": 74, "podman create": 4},
    "the socket": {"docker API": 76},
    "Compose": {"docker compose": 36},
}
RUNTIMES = {form: weight for forms in WAYS_IN.values() for form, weight in forms.items()}
WAY_IN = {form: way for way, forms in WAYS_IN.items() for form in forms}
ONE_CARD = Request("1", 1, 1, 4)
REQUESTS = {
    ONE_CARD: 50,
    Request("2", 2, 2, 4): 10,
    Request("3", 3, 3, 4): 3,
    Request("1-3", 1, 3, 4): 6,
    Request("0.25", 1, 1, 1): 10,
    Request("0.5", 1, 1, 2): 14,
    Request("0.75", 1, 1, 3): 6,
    Request("all", 1, CARDS, 4): 1,
}
# Such a job uses this much memory. With gpuwrap's margin, that is a quarter of a card.
PACKED, PACKED_MIB = Request("1", 1, 1, 1), 8192
GROUPS = {"alone": 905, "nested": 15, "limit": 20, "after": 40, "packed": 20}
"""A job is submitted alone, or with others: its nested calls, a sweep, or one that follows it."""
TIMES = {"": 60, "1s": 20, "5s": 10, "1m": 10}
ACTIONS = {"kill": 60, "gpuwrap kill": 30, "terminate": 5, "stop": 20, "damage": 3, "cancel": 10}
MOMENTS = {"random": 3, "exec": 1, "running": 3, "launch step": 4, "keeper step": 1}
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "stop": signal.SIGSTOP}
# The tracer stops at a step up to this one, which for a launch is past the last of one that waited.
STEPS = {"launch step": 120, "keeper step": 60}

# The forms that a group's jobs cannot have. `exec` takes their place.
_NOT_IN_GROUP = {
    # A detached job is never a nested call, and Podman has only some of the cards.
    "nested": [form for form in RUNTIMES if "--detach" in form or "podman" in form],
    "limit": ["docker compose"],
    "packed": ["docker compose", "docker exec", "docker create", "podman create"],
}
# Their jobs have other names, or go on after the one that has the name.
_CANNOT_BE_FOLLOWED = "docker compose", "docker API"


class JobFault(NamedTuple):
    action: str
    target: str
    moment: str
    step: int
    fraction: float
    """How far into the moment the fault comes, from 0 to 1."""
    seconds: float
    """How long a stop lasts."""


class After(NamedTuple):
    number: int
    needs_success: bool


class Plan(NamedTuple):
    number: int
    runtime: str = "exec"
    uid: int = ROOT
    request: Request = Request("all", CARDS, CARDS, 4)
    pool: tuple = tuple(range(CARDS))
    seconds: float = 0
    in_inner_namespace: bool = False
    group: str = "alone"
    limit: int = 0
    after: After | None = None
    fault: JobFault | None = None
    time: str = ""
    """The value of `--time`, by which it may pass others."""
    is_forked: bool = False

    @property
    def name(self):
        if self.limit:
            return f"sweep {self.number // NUMBERS_PER_GROUP}"
        return "packed" if self.is_packed else f"job {self.number}."

    @property
    def has_own_name(self):
        return not (self.limit or self.is_packed)

    @property
    def is_first(self):
        """Whether the others of its group are submitted with it."""
        return self.number % NUMBERS_PER_GROUP == 0

    @property
    def is_nested(self):
        return self.group == "nested" and not self.is_first

    @property
    def lends(self):
        return self.group == "nested" and self.is_first

    @property
    def is_packed(self):
        """Whether it has `--memory auto`."""
        return self.group == "packed"

    @property
    def is_compose(self):
        return self.runtime == "docker compose"

    @property
    def workloads(self):
        return range(self.number, self.number + (SERVICES if self.is_compose else 1))

    @property
    def shares_cards(self):
        """Whether it is a project with more whole cards to its services than its pool has."""
        return self.is_compose and self.request == ONE_CARD and len(self.pool) < SERVICES

    @property
    def in_oci_container(self):
        return self.runtime.startswith(("docker", "podman"))

    @property
    def others_of_group(self):
        count = {"alone": 0, "after": 1}.get(self.group, 3) if self.is_first else 0
        return [self.number + NUMBERS_PER_JOB * (1 + index) for index in range(count)]


class Mix(NamedTuple):
    """The odds of each kind of job and fault. A test narrows them to aim at one safeguard."""

    runtimes: dict = RUNTIMES
    groups: dict = GROUPS
    actions: dict = ACTIONS
    moments: dict = MOMENTS
    job_faults: float = 0.35
    forked: float = 0
    """The odds that the forker starts a job, if that is a call of the command."""
    deletes_leases: bool = False
    """Delete leases' records in place of killing keepers. Only its keeper can restore a record."""

    def draw(self, seed, number, first=None, cards=()):
        """A job's plan. `first` is its group's, and a nested call chooses from its `cards`."""
        rng = random.Random(f"{seed} {number}")
        plan = self._next(rng, number, first) if first else self._first(rng, number)
        pool = tuple(cards) if plan.is_nested else _pool(rng, plan)
        plan = plan._replace(pool=pool, time=_pick(rng, TIMES), seconds=rng.uniform(0.02, 0.3))
        plan = plan._replace(request=_request(rng, plan))

        is_command = not plan.runtime.endswith(("shim", "Python"))
        if is_command and not plan.lends and rng.random() < self.forked:
            plan = plan._replace(is_forked=True)
        elif plan.runtime == "exec" and plan.group == "alone":
            plan = plan._replace(in_inner_namespace=rng.random() < 0.05)
        # Containers have the most ways to go wrong, so more of them get a fault.
        odds = self.job_faults * (0.25 if plan.is_forked else 1) * (1 + plan.in_oci_container)
        if rng.random() < odds:
            # The work must last long enough for a card that is wrongly freed to be given out.
            longest = 3 if plan.in_oci_container else 0.6
            plan = plan._replace(
                fault=self._fault(rng, plan), seconds=rng.uniform(longest / 3, longest)
            )
        if plan.is_packed:  # Only a job that lasts over a second is measured.
            plan = plan._replace(seconds=rng.uniform(0.5, 2))
        return plan

    def _first(self, rng, number):
        runtime, group = _pick(rng, self.runtimes), _pick(rng, self.groups)
        can_lead = {"nested": runtime == "exec", "after": runtime not in _CANNOT_BE_FOLLOWED}
        if not can_lead.get(group, runtime not in _NOT_IN_GROUP.get(group, ())):
            group = "alone"
        limit = rng.choice([1, 2]) if group == "limit" else 0
        return Plan(number, runtime, rng.choice(_users(runtime)), group=group, limit=limit)

    def _next(self, rng, number, first):
        # `--memory auto` learns only from jobs with the same image.
        runtime = first.runtime if first.is_packed else _pick(rng, self.runtimes)
        if first.uid not in _users(runtime) or runtime in _NOT_IN_GROUP.get(first.group, ()):
            runtime = "exec"
        plan = Plan(number, runtime, first.uid, group=first.group, limit=first.limit)
        if first.group == "after":
            # Only a detached job's status is known on every kernel.
            plan = plan._replace(after=After(first.number, "--detach" in first.runtime))
        return plan

    def _fault(self, rng, plan):
        action, moment = _pick(rng, self.actions), _pick(rng, self.moments)
        is_python = plan.runtime.endswith("Python")
        # The tracer needs a new process that is itself the launch, and stays so.
        if (plan.is_forked and "step" in moment) or "--detach" in plan.runtime or is_python:
            moment = rng.choice(["random", "running"])
        if action == "cancel" and not plan.has_own_name:
            action = "gpuwrap kill"
        # A container that was made before its lease does not know that lease's ID.
        if action == "gpuwrap kill" and not plan.has_own_name and "create" in plan.runtime:
            action = "kill"
        if action == "gpuwrap kill":
            is_early = moment != "running" and plan.has_own_name and not plan.is_compose
            moment = "queued" if is_early else "running"
            return JobFault(action, "client", moment, 1, rng.random(), 0)
        if action == "cancel":
            return JobFault(action, "client", "queued", 1, rng.random(), 0)
        moment = "running" if action == "damage" else moment
        # Other users cannot see whose a Python program's child is, if it and its keeper are dead.
        target = rng.choice(["client", "client", "keeper", *([] if is_python else ["all", "all"])])
        if moment == "keeper step":
            target = "keeper"
        if self.deletes_leases and action != "stop" and target != "client":
            action, target, moment = "delete", "client", "running"
        step = rng.randint(1, STEPS.get(moment, 1))
        return JobFault(action, target, moment, step, rng.random(), rng.uniform(0.05, 0.5))


def _users(runtime):
    users = {"docker": [ROOT, IN_DOCKER_GROUP], "podman": [ROOT]}
    return users.get(runtime.split()[0], [ROOT, IN_DOCKER_GROUP, *OTHER_USERS])


def _pool(rng, plan):
    if plan.runtime.startswith("podman"):
        return tuple(range(runtimes.CARDS))
    size = rng.choice([1, 2, CARDS] if plan.is_compose else [3, *[CARDS] * 4])
    return tuple(sorted(rng.sample(range(CARDS), size)))


def _request(rng, plan):
    """In a project, it is each service's."""
    if plan.is_packed:
        return PACKED
    odds = {each: weight for each, weight in REQUESTS.items() if each.least <= len(plan.pool)}
    if plan.is_compose:
        shares = [
            e for e in odds if e.quarters < 4 and 4 // e.quarters * len(plan.pool) >= SERVICES
        ]
        odds = {each: odds[each] for each in (ONE_CARD, *shares)}
    if plan.lends:
        odds = {each: weight for each, weight in odds.items() if each.quarters == 4}
    return _pick(rng, odds)


def _pick(rng, odds):
    return rng.choices(list(odds), list(odds.values()))[0]
