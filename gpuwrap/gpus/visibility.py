"""CUDA's grammar for a list of cards, which other vendors' lists follow closely."""

import re
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.gpus.device import CDI_KIND, NVIDIA, Device, Node
from gpuwrap.gpus.table import VENDORS
from gpuwrap.phrases import gpus

MOST_ENTRIES = 1024

INDEX = re.compile(r"\+?[0-9]{1,9}")
_PLAIN_NAME = re.compile(r"(?![0-9]+-[0-9]+$)[A-Za-z0-9][A-Za-z0-9_./:-]{0,127}")
_KEYWORDS = "all", "none", "void", "nodevfiles"
# What schedulers write for a job without GPUs: PBS nothing, HTCondor 10000 and none, and old Slurm
# NoDevFiles. The others set no variable, which CUDA reads as "all of them".
_NO_GPU = "", "10000", "none", "nodevfiles"


class NoSuchCard(Exception):
    """An entry selects no card. The message completes a sentence that starts with the entry."""


class Selection(NamedTuple):
    devices: tuple[Device, ...]
    cut: str = ""
    """Why the list ended early, if it did."""


class Listed(NamedTuple):
    """The cards that a caller's variables allow."""

    devices: tuple[Device, ...]
    source: str = ""
    """The variables and their values. Empty if they only repeat what the machine shows."""
    cut: str = ""
    """Why the list ends early, if it has an invalid entry."""


def from_variable(node: Node, variable: str, text: str) -> Listed:
    names = [] if text.strip().lower() in _NO_GPU else entries(text)
    devices, cut = select(names, node)
    return Listed(
        devices=devices,
        source=f"{variable}={quoted(text)}",
        cut=cut and f"{variable} ends at its first invalid entry, as in CUDA: {cut}",
    )


def entries(text: str) -> list[str]:
    """The entries of a list, without spaces around them or commas at the end."""
    body = text.strip().rstrip(", ")
    return [entry.strip() for entry in body.split(",")] if body else []


def select(names: list[str], node: Node) -> Selection:
    """The cards that a list selects, in its order and once each, up to its first invalid entry."""
    if len(names) > MOST_ENTRIES:
        return Selection((), f"it has more than {MOST_ENTRIES} entries")
    devices: dict[Device, None] = {}
    for name in names:
        try:
            devices |= dict.fromkeys(_find(name, node) if node.vendors else [_stand_in(name)])
        except NoSuchCard as cause:
            return Selection(tuple(devices), f"{quoted(name)} {cause}")
    return Selection(tuple(devices))


def _stand_in(name: str) -> Device:
    if INDEX.fullmatch(name):
        return Device(str(int(name)))
    if _PLAIN_NAME.fullmatch(name) and name.lower() not in _KEYWORDS:
        return Device(name)
    raise NoSuchCard("is not a GPU's index or name")


def _find(name: str, node: Node) -> list[Device]:
    """One card, or all the slices of one."""
    word = name.lower().removeprefix(f"{CDI_KIND}=")
    if INDEX.fullmatch(index := word.removeprefix("cuda")):  # HTCondor's name for one is CUDA0.
        return _by_index(int(index), node.of(NVIDIA).devices or node.devices)
    for device in node.devices:
        if word and word in map(
            str.lower, (device.uuid, device.label, device.node, *device.aliases)
        ):
            return [device]
    if word.startswith(("gpu-", "mig-")):
        return _by_prefix(name[-len(word) :], node.devices)
    if re.match(f"(?i)[0-9]+:|({'|'.join(VENDORS)})[:.]|/dev/", word):
        raise NoSuchCard("is no GPU here")
    raise NoSuchCard("is neither an index nor a GPU-... UUID")


def _by_index(index: int, devices: tuple[Device, ...]) -> list[Device]:
    # If there are whole cards, an index is nvidia-smi's. If not, it counts slices, as in CUDA.
    sliced = any(each.parent for each in devices)
    if sliced and not all(each.parent or each.fault for each in devices):
        indexed = list({each.number: each for each in devices}.values())
        found = [each for each in devices if each.number == index]
    else:
        indexed = [each for each in devices if each.parent or not sliced]
        found = indexed[index : index + 1]
    if not found:
        verb = "is" if len(indexed) == 1 else "are"
        raise NoSuchCard(f"is out of range: there {verb} {gpus(len(indexed))}")
    return found


def _by_prefix(prefix: str, devices: tuple[Device, ...]) -> list[Device]:
    # In a name such as MIG-GPU-8932f937/1/0, the prefix is the part before the first slash.
    start, slash, instances = prefix.lower().partition("/")
    matches: dict[str, list[Device]] = {}
    for device in devices:
        for name in {device.uuid, device.parent, *device.aliases}:
            head, its_slash, tail = name.lower().partition("/")
            if head.startswith(start) and (its_slash, tail) == (slash, instances):
                matches.setdefault(name, []).append(device)
    if len(matches) > 1:
        raise NoSuchCard(f"starts the UUIDs of {gpus(len(matches))}")
    if matches:
        return matches.popitem()[1]
    if any(not each.uuid for each in devices):
        # This is very likely the failed card that hides its UUID. The rest of the list counts.
        return [Device(prefix, fault="no working GPU has this UUID", is_broken=True)]
    raise NoSuchCard("starts the UUID of no GPU here")
