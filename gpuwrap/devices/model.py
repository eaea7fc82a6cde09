"""Cards, whoever made them."""

from typing import NamedTuple


class Device(NamedTuple):
    uuid: str
    """The card's identity. Empty only for a card too broken to tell it."""
    number: int | None = None
    """Its place in nvidia-smi's order, as this caller sees it."""
    model: str = ""
    minor: int | None = None
    """The N of /dev/nvidiaN."""
    fault: str = ""
    """Why it cannot be granted."""
    number_is_certain: bool = False
    """Whether CUDA, in PCI order and seeing what this caller sees, gives it the same index."""

    @property
    def label(self) -> str:
        """What people call it."""
        return self.uuid if self.number is None else str(self.number)


class Node(NamedTuple):
    devices: tuple[Device, ...]
    has_driver: bool = True
    """Without a driver there is nothing to discover, and any name stands for a card."""


def labels(devices: tuple[Device, ...]) -> str:
    return ",".join(device.label for device in devices)
