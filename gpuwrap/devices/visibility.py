"""CUDA's grammar for a list of cards."""

import re
from typing import NamedTuple

from gpuwrap.console import gpus, quoted
from gpuwrap.devices.model import Device, Node

MOST_ENTRIES = 1024

_INDEX = re.compile(r"\+?[0-9]{1,9}")
_PLAIN_NAME = re.compile(r"(?![0-9]+-[0-9]+$)[A-Za-z0-9][A-Za-z0-9_./:-]{0,127}")
_KEYWORDS = "all", "none", "void", "nodevfiles"


class NoSuchCard(Exception):
    """An entry that selects no card, with a sentence on why."""


class Selection(NamedTuple):
    devices: tuple[Device, ...]
    cut: str = ""
    """Why the list ended early, if it did."""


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
            devices[_find(name, node)] = None
        except NoSuchCard as cause:
            return Selection(tuple(devices), f"{quoted(name)} {cause}")
    return Selection(tuple(devices))


def _find(name: str, node: Node) -> Device:
    if not node.has_driver:
        if _INDEX.fullmatch(name):
            return Device(str(int(name)))
        if _PLAIN_NAME.fullmatch(name) and name.lower() not in _KEYWORDS:
            return Device(name)
        raise NoSuchCard("is not a GPU's index or name")
    if _INDEX.fullmatch(name):
        if int(name) >= len(node.devices):
            raise NoSuchCard(f"is out of range: this machine shows {gpus(len(node.devices))}")
        return node.devices[int(name)]
    if name.upper().startswith("MIG-"):
        raise NoSuchCard("names a MIG slice, and gpuwrap grants whole GPUs")
    if name.upper().startswith("GPU-"):
        return _find_by_uuid(name, node)
    raise NoSuchCard("is neither an index nor a GPU-... UUID")


def _find_by_uuid(prefix: str, node: Node) -> Device:
    matches = [each for each in node.devices if each.uuid.lower().startswith(prefix.lower())]
    if len(matches) > 1:
        raise NoSuchCard(f"starts the UUIDs of {gpus(len(matches))}")
    if matches:
        return matches[0]
    if any(not each.uuid for each in node.devices):
        # Very likely the card that no longer tells its UUID. The rest of the list still counts.
        return Device(prefix, fault="no working GPU has this UUID")
    raise NoSuchCard("starts the UUID of no GPU here")
