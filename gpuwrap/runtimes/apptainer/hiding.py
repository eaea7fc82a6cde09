"""Hide NVIDIA's other cards from Apptainer and Singularity, which give a container all of them.

AMD's are left alone: ROCm does not start at all if a render node is there but does not work.
"""

import os
import re
import stat
from contextlib import suppress

from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.system.programs import locate

TOOL = "nvidia-container-cli"
# A file that every machine has, and that nobody can open for writing. It is bound over each other
# card's node. The runtimes refuse to bind /dev/null under another name.
COVER = "/proc/version"
_CARDS = "/proc/driver/nvidia/gpus"


def other_nodes(grant: GrantedCards) -> list[str]:
    """The nodes of the cards outside the grant that this process could open."""
    ours = {card.node for card in grant.cards if card.vendor == NVIDIA}
    if "" in ours or cannot_hide(grant.cards):  # With a card's node unknown, it may be any.
        return []
    # Under a scheduler's device cgroup, the nodes of other jobs' cards exist but cannot be opened.
    return sorted(node for node in _nodes_in("/dev") - ours if os.access(node, os.R_OK | os.W_OK))


def covers(nodes: list[str]) -> list[str]:
    """The options that keep a container from opening these nodes."""
    return [word for node in nodes for word in ("--bind", f"{COVER}:{node}:ro")]


def _nodes_in(folder: str) -> set[str]:
    return {f"/dev/{name}" for name in os.listdir(folder) if re.fullmatch("nvidia[0-9]+", name)}


def renumbers(grant: GrantedCards, binds: list[str]) -> bool:
    """Whether covering the other nodes leaves just the grant, which CUDA then counts from 0.

    CUDA skips a card whose node it cannot open. In any case, the job cannot use that card.
    """
    if any(card.parent for card in grant.cards):  # A card's node has all its slices.
        return False
    paths = (path for bind in binds for path in re.split('[:,="]', bind))
    if any(re.fullmatch(vendors.get(NVIDIA).mount_pattern, path) for path in paths):
        return False  # The runtime skips a second bind to the same place.
    # The driver makes a missing node when a program first uses that card, and it is not covered.
    cards = os.listdir(_CARDS) if os.path.isdir(_CARDS) else []
    return len(_nodes_in("/dev")) >= len(cards)


def as_in_instance(pid: int, grant: GrantedCards, environment: dict[str, str]) -> GrantedCards:
    """An instance's own cards, numbered as they are for a command that enters it."""
    root = f"/proc/{pid}/root"
    with suppress(OSError):
        nodes = {n for n in _nodes_in(f"{root}/dev") if stat.S_ISCHR(os.stat(root + n).st_mode)}
        if nodes == {card.node for card in grant.cards} and not any(c.parent for c in grant.cards):
            return grant.renumbered()
    with suppress(OSError):
        if os.path.samefile(f"{root}/dev", "/dev"):
            return grant
    # The instance has a /dev of its own, from which NVIDIA's tool may have left other cards out.
    if locate(TOOL, environment):
        return grant._replace(cards=tuple(card._replace(ordinal=None) for card in grant.cards))
    return grant
