"""Short forms of names, times and lists, for screens that have 80 columns."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import groupby

from gpuwrap.devices.model import Device
from gpuwrap.system import processes

# A directory service may take milliseconds over each answer.
user_name = cache(processes.user_name)

_LONGEST_NAME = 20
_MAKERS = r"^((NVIDIA|AMD|Tesla|GeForce|Instinct|Radeon) )+"


def short_name(uid: int) -> str:
    """A user's name in a sentence, which a directory service's long ones would swamp."""
    name = user_name(uid)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def model(device: Device) -> str:
    """The part of a card's name that tells it from others, less its memory, which is shown."""
    name, _, profile = re.sub(_MAKERS, "", device.model).partition(" MIG ")
    if profile:
        return f"{re.split('[- ]', name)[0]} {profile}"
    return re.sub(r"[- ][0-9]+GB( HBM\w+)?| Generation", "", name)


def job(task: str, container: str, program: str) -> str:
    """The most telling name. Nextflow puts the workflows that enclose a task in front of it."""
    return re.sub(r"^(\w+:)+(?=\w)", "", task) or container or program


def share(part: float) -> str:
    """Two digits, and never so rounded that it reads as nothing or as a whole card."""
    return "<0.001" if part < 0.001 else f"{min(part, 0.99):.2g}"


def runs(labels: Iterable[str]) -> str:
    """Cards' labels with neighbours joined: `0-3,6`."""
    parts = []
    pairs = enumerate(labels)
    for _, group in groupby(pairs, lambda p: int(p[1]) - p[0] if _is_index(p[1]) else p[1]):
        run = [label for _, label in group]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return few(parts, most=5, separator=",")


def few(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return separator.join(distinct[:most]) + more


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _is_index(label: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,4}", label))
