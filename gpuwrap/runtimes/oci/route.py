"""The ways in which Docker and Podman attach NVIDIA's cards, and what each calls them."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import Device
from gpuwrap.gpus.grant import cannot_hide
from gpuwrap.runtimes.oci import cdi


class Way(Enum):
    GPUS = auto()
    """Docker's --gpus."""
    CDI = auto()
    VARIABLE = auto()
    """NVIDIA_VISIBLE_DEVICES, which NVIDIA's runtime or Podman's hook reads."""
    NODES = auto()
    """Only the device nodes. The command mounts the driver's libraries itself."""


class Route(NamedTuple):
    way: Way
    names: list[str]
    is_known: bool = True
    """Whether gpuwrap has seen that this route exists. If not, the launch may fail."""
    adds_others: bool = False
    """Whether the names may attach further cards."""
    folders: Sequence[str] = ()
    """The folders of the CDI specifications in which the names were looked up."""
    runtime: str = ""
    """A --runtime to add to the command."""


def by_uuid(way: Way, cards: Sequence[Device], *, is_known: bool = True) -> Route:
    return Route(way, [card.uuid for card in cards], is_known)


def by_cdi_name(way: Way, cards: Sequence[Device], folders: Sequence[str], kind: str) -> Route:
    entries = cdi.read(folders, kind)
    if names := cdi.names(cards, entries):
        adds_others = names == [cdi.ALL] and not cdi.is_only(cards, entries[cdi.ALL])
        return Route(way, names, adds_others=adds_others, folders=folders)
    if outdated := cdi.outdated(cards, entries):
        raise Refusal(
            f"the CDI specification is out of date: under the UUID of GPU {outdated[0].label},"
            " it has another GPU's device node",
            cdi.remedy(folders, kind, outdated[0].uuid),
        )
    # The runtime may read files that we cannot, as Docker Desktop does. A UUID that it does not
    # know stops the launch, and never attaches another card.
    if cannot_hide(cards):
        return Route(way, [cdi.ALL], is_known=False, adds_others=True, folders=folders)
    return by_uuid(way, cards, is_known=False)._replace(folders=folders)
