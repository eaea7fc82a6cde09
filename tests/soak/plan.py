"""What each job asks for and what is done to it, from the seed and its number alone."""

import random
import signal
from typing import NamedTuple

from rig import runtimes

CARDS = 8
# Apptainer wants users with a name, and every Linux has these.
ROOT, IN_DOCKER_GROUP, OUTSIDERS = 0, 1, (2, 65534)

RUNTIMES = {
    "exec": 930,
    "apptainer": 20,
    "docker": 22,
    "docker -d": 8,
    "docker --restart": 5,
    "podman": 10,
    "podman -d": 5,
}
# The words of a request, with the least and the most cards and the quarters of each that it means.
REQUESTS = {
    ("1", 1, 1, 4): 50,
    ("2", 2, 2, 4): 10,
    ("3", 3, 3, 4): 3,
    ("1-3", 1, 3, 4): 6,
    ("0.25", 1, 1, 1): 10,
    ("0.5", 1, 1, 2): 14,
    ("0.75", 1, 1, 3): 6,
    ("all", 1, CARDS, 4): 1,
}
ACTIONS = {"kill": 70, "terminate": 5, "stop": 20, "damage": 3}
MOMENTS = {"random": 3, "exec": 1, "running": 3, "launch step": 4, "keeper step": 1}
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "stop": signal.SIGSTOP}
# Enough to go past the last step of one that has waited.
STEPS = {"launch step": 90, "keeper step": 40}


class Blow(NamedTuple):
    action: str
    target: str
    moment: str
    step: int
    fraction: float
    """How far into the moment it falls."""
    seconds: float
    """How long a stop lasts."""


class Plan(NamedTuple):
    number: int
    runtime: str = "exec"
    uid: int = ROOT
    request: tuple = ("all", CARDS, CARDS, 4)
    pool: tuple = tuple(range(CARDS))
    seconds: float = 0
    is_guest: bool = False
    """It calls from another PID namespace."""
    children: int = 0
    blow: Blow | None = None

    @property
    def in_engine(self):
        return self.runtime.startswith(("docker", "podman"))


class Mix(NamedTuple):
    """The odds. A test narrows them to aim at one weakness."""

    runtimes: dict = RUNTIMES
    actions: dict = ACTIONS
    moments: dict = MOMENTS
    blows: float = 0.35
    erases: bool = False
    """Leases are deleted, which only their keepers can undo. So no keeper is killed."""

    def draw(self, seed, number, parent=None, cards=()):
        """A job's plan. A nested one has its parent's user and a pool of its parent's `cards`."""
        dice = random.Random(f"{seed} {number}")
        runtime = _pick(dice, self.runtimes)
        users = {"docker": [ROOT, IN_DOCKER_GROUP], "podman": [ROOT]}
        users = users.get(runtime.split()[0], [ROOT, IN_DOCKER_GROUP, *OUTSIDERS])
        uid, pool = dice.choice(users), range(CARDS)
        if runtime.startswith("podman"):
            pool = range(runtimes.CARDS)
        elif dice.random() < 0.2:
            pool = sorted(dice.sample(pool, 3))
        if parent:
            uid, pool = parent.uid, cards
            runtime = runtime if uid in users and not runtime.startswith("podman") else "exec"
        request = _pick(dice, {key: n for key, n in REQUESTS.items() if key[1] <= len(pool)})
        plan = Plan(number, runtime, uid, request, tuple(pool), dice.uniform(0.02, 0.3))

        if runtime == "exec":
            lends = not parent and request[3] == 4 and dice.random() < 0.04
            plan = plan._replace(is_guest=dice.random() < 0.05, children=3 * lends)
        # Containers are dear, and have the most ways to go wrong, so more of them are hit.
        if dice.random() < self.blows * (1 if runtime == "exec" else 2):
            # The work must last long enough for a card that is wrongly freed to be given out.
            longest = 3 if plan.in_engine else 0.6
            plan = plan._replace(blow=self._blow(dice), seconds=dice.uniform(longest / 3, longest))
        return plan

    def _blow(self, dice):
        action = _pick(dice, self.actions)
        moment = "running" if action == "damage" else _pick(dice, self.moments)
        target = dice.choice(["client", "client", "keeper", "all", "all"])
        if moment == "keeper step":
            target = "keeper"
        if self.erases and action != "stop" and target != "client":
            action, target, moment = "delete", "client", "running"
        step = dice.randint(1, STEPS.get(moment, 1))
        return Blow(action, target, moment, step, dice.random(), dice.uniform(0.05, 0.5))


def _pick(dice, odds):
    return dice.choices(list(odds), list(odds.values()))[0]
