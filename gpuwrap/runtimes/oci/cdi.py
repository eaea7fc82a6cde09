"""Read CDI specifications, and find the names under which they attach certain cards.

An index in a specification is the host's when the file was made, and need not be this caller's or
today's. So an entry is matched to a card by the device nodes that it lists.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from gpuwrap.gpus.device import Device

FOLDERS = "/etc/cdi", "/var/run/cdi"
ALL = "all"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
# From version 1.18, the toolkit has a service that keeps a specification up to date.
_SERVICE, _SERVICES_FILE = "nvidia-cdi-refresh.service", "/var/run/cdi/nvidia.yaml"
_UNIT_FOLDERS = "/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"

Entries = dict[str, frozenset[str]]
"""For each name, the file names of the nodes of cards and MIG slices that it attaches."""


def read(folders: Sequence[str], kind: str) -> Entries:
    """As in the runtimes, a later folder wins, and a name that one folder has twice is dropped."""
    entries: Entries = {}
    for folder in folders:
        found = [entry for path in _files(folder) for entry in _in_file(path, kind)]
        counts = Counter(name for name, _ in found)
        entries = {
            name: nodes for name, nodes in (entries | dict(found)).items() if counts[name] < 2
        }
    return entries


def names(cards: Sequence[Device], entries: Entries) -> list[str] | None:
    """A name for each card, or else just `all`. None if the entries do not reach every card."""
    own = [_name(card, entries) for card in cards]
    if all(own):
        return own
    if ALL in entries and (not entries[ALL] or all(_nodes(card) <= entries[ALL] for card in cards)):
        return [ALL]
    return None


def outdated(cards: Sequence[Device], entries: Entries) -> list[Device]:
    """The cards under whose UUID the entries have another card's node."""
    return [card for card in cards if card.uuid in entries and _name(card, entries) != card.uuid]


def remedy(folders: Sequence[str], kind: str, name: str = "") -> str:
    """How to make the specification anew, in a file that beats any other with `name` in it."""
    paths = [path for folder in folders for path in _files(folder)]
    holders = [p for p in paths if any(name in ("", entry) for entry, _ in _in_file(p, kind))]
    if any(os.path.exists(f"{folder}/{_SERVICE}") for folder in _UNIT_FOLDERS):
        own = os.path.realpath(_SERVICES_FILE)
        last = os.path.realpath(folders[-1])
        rivals = {p for p in map(os.path.realpath, holders) if os.path.dirname(p) == last} - {own}
        if os.path.dirname(own) == last and not rivals:
            return f"As root: systemctl restart {_SERVICE}"
    path = holders[-1] if holders else f"{folders[0]}/nvidia.yaml"
    return f"With NVIDIA's Container Toolkit, as root: nvidia-ctk cdi generate --output={path}"


def is_only(cards: Sequence[Device], nodes: frozenset[str]) -> bool:
    """Whether these nodes are certain to be those of the cards, and of no other."""
    known = [_nodes(card) for card in cards]
    return all(known) and nodes == frozenset[str]().union(*known)


def _name(card: Device, entries: Entries) -> str:
    listed = entries.get(card.uuid)
    # Nodes can change places at a reboot, so a UUID counts only if its nodes are the card's.
    if listed is not None and (not listed or not _nodes(card) or is_only([card], listed)):
        return card.uuid
    return next((n for n, nodes in entries.items() if n != ALL and is_only([card], nodes)), "")


def _nodes(card: Device) -> frozenset[str]:
    """Empty if they are not known. A slice has its card's node, and two capability nodes."""
    node = os.path.basename(card.node)
    if not card.parent:
        return frozenset([node] if node else [])
    for alias in card.aliases:
        if found := re.fullmatch("MIG-.*/([0-9]+)/([0-9]+)", alias):
            instance = f"gpu{node.removeprefix('nvidia')}/gi{found[1]}"
            with suppress(OSError, KeyError), open(_MIG_MINORS) as file:
                minors = dict(line.strip().partition(" ")[::2] for line in file)
                wanted = minors[f"{instance}/access"], minors[f"{instance}/ci{found[2]}/access"]
                return frozenset([node, *(f"nvidia-cap{minor}" for minor in wanted)])
    return frozenset()


def _files(folder: str) -> list[str]:
    try:
        paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    except (OSError, ValueError):
        return []
    return [path for path in paths if path.endswith((".json", ".yaml")) and os.path.isfile(path)]


def _in_file(path: str, kind: str) -> list[tuple[str, frozenset[str]]]:
    """Nothing for a damaged file, which the runtimes skip too."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        with open(path, encoding="utf-8") as file:
            text = file.read()
        if kind in text and (spec := _parse(text))["kind"] == kind:
            common = _listed(spec)
            return [(str(each["name"]), common | _listed(each)) for each in spec["devices"]]
    return []


@cache  # By content, since a file can change while a launch waits.
def _parse(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    import yaml

    # These loaders make only lists, dictionaries and strings.
    loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
    try:
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise ValueError from error


def _listed(section: Any) -> frozenset[str]:
    nodes = (section.get("containerEdits") or {}).get("deviceNodes") or []
    files = (os.path.basename(node.get("hostPath") or node["path"]) for node in nodes)
    return frozenset(name for name in files if re.fullmatch("nvidia(-cap)?[0-9]+", name))
