"""A card, and the node with all its cards, whatever the vendor."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuwrap.settings.units import Version

NVIDIA = "NVIDIA"
"""The default vendor: a bare index means its card, and runtimes have flags made for it."""
CUDA_LIST = "CUDA_VISIBLE_DEVICES"
NVIDIA_LIST = "NVIDIA_VISIBLE_DEVICES"
CDI_KIND = "nvidia.com/gpu"

# The distance between two cards. The values from 1 to 6 are levels of the PCIe tree.
LINKED, FAR = 0, 7

Use = tuple[int, int | None]
"""A PID that computes on a card, and its memory if known. PID 0 is memory with no owner shown."""

Activity = tuple[int | None, int | None]
"""The bytes of a card's memory in use, and its utilisation in percent."""


class Device(NamedTuple):
    """A card or a MIG slice. None, or an empty model, means that the driver does not say."""

    uuid: str
    """The card's identity. Empty only for a card too broken to tell it."""
    number: int | None = None
    """Its index in the vendor's tools, such as nvidia-smi. A slice has the index of its card."""
    model: str = ""
    vendor: str = NVIDIA
    memory: int | None = None
    capability: Version | None = None
    shareable: bool = True
    has_display: bool = False
    fault: str = ""
    """Why it cannot be granted."""
    ordinal: int | None = None
    """Its index in CUDA_VISIBLE_DEVICES or its like, for this caller. None if that is uncertain."""
    slot: int | None = None
    """A MIG slice's place in its parent."""
    parent: str = ""
    """The UUID of a slice's card."""
    aliases: tuple[str, ...] = ()
    """Other names that a list may use for it."""
    selector: str = ""
    """What selects it among all the host's cards, if its vendor's lists do not take its UUID."""
    node: str = ""
    """Its device file."""
    is_broken: bool = False
    """Whether its fault is a failure, and not a mode that an administrator has chosen."""
    is_lost: bool = False
    """Whether the driver says that only a reset will end that failure."""
    is_integrated: bool = False
    """Whether it is the graphics part of a processor."""
    persistent: bool | None = None
    """Whether the driver keeps it awake between callers."""

    @property
    def may_recover(self) -> bool:
        return self.is_broken and not self.is_lost

    @property
    def label(self) -> str:
        """What people call it, which --pool also takes."""
        if self.number is None:
            return self.uuid
        slot = "" if self.slot is None else f":{self.slot}"
        return f"{label_prefix(self.vendor)}{self.number}{slot}"


class Node(NamedTuple):
    devices: tuple[Device, ...]
    vendors: tuple[str, ...]
    """The vendors whose driver is loaded. With no driver, any name is taken for a card."""
    cuda: Version | None
    """The newest CUDA that the driver supports."""
    distances: dict[tuple[str, str], int]
    """The known distances, by a pair of UUIDs in either order."""
    uses: dict[str, list[Use]]
    """Who computes on each card that the driver was asked about, by UUID."""
    activity: dict[str, Activity]
    """Empty unless it was asked for."""
    driver: str = ""
    """The version of the first vendor's driver."""
    signature: str = ""
    """Text that changes when the cards do. A node is cached only if a vendor gives it one."""

    def has_same_cards(self, other: "Node") -> bool:
        return self.signature == other.signature and is_same(self.devices, other.devices)

    def of(self, vendor: str) -> "Node":
        return self._replace(devices=tuple(each for each in self.devices if each.vendor == vendor))

    def joined(self, other: "Node") -> "Node":
        return Node(
            self.devices + other.devices,
            self.vendors + other.vendors,
            self.cuda or other.cuda,
            self.distances | other.distances,
            self.uses | other.uses,
            self.activity | other.activity,
            self.driver or other.driver,
            self.signature or other.signature,
        )


NO_DRIVER = Node((), (), None, {}, {}, {})


def is_same(some: Iterable[Device], others: Iterable[Device]) -> bool:
    """Compare cards without their ordinals, which depend on the rest of the node."""
    return [d._replace(ordinal=None) for d in some] == [d._replace(ordinal=None) for d in others]


def label_prefix(vendor: str) -> str:
    return "" if vendor == NVIDIA else f"{vendor.lower()}:"


def labels(devices: tuple[Device, ...]) -> str:
    return ",".join(device.label for device in devices)
