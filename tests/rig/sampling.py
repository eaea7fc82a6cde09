"""Look at what the samplers have measured."""

import json
import time

from gpuwrap.ledger import measurements
from gpuwrap.ledger.ledger import open_ledger
from rig.machine import set_intervals
from rig.processes import eventually


def sample_quickly(machine, **more):
    set_intervals(machine, FIRST_SAMPLE=0.1, SAMPLE=0.1, **more)


def measured(machine, name):
    """What the running job of that name has used so far."""
    with open_ledger(str(machine.state)) as ledger:
        (lease,) = (each for each in ledger.read().leases if each.name == name)
        return measurements.of_lease(ledger.folder, lease)


def card_use(machine, uuid):
    with open_ledger(str(machine.state)) as ledger:
        return measurements.of_card(ledger.folder, uuid)


def await_samples(machine, uuid, count=2):
    """Return after that many more samples. The first may have been read before this call."""
    for _ in range(count):
        now = time.time_ns()
        eventually(lambda since=now: (card_use(machine, uuid).sampled or 0) > since)


def rows(machine):
    """The history's lines by name, once every job has ended."""
    eventually(machine.is_clean)
    machine.is_free()  # A keeper adds its line under the lock, just after it removes its files.
    lines = (machine.state / "history.jsonl").read_text().splitlines()
    return {row.get("name"): row for row in map(json.loads, lines)}
