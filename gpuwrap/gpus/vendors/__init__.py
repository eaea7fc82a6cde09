"""The table of GPU vendors. To add one, subclass `gpus.vendor.Vendor`, and add a line here."""

from importlib import import_module
from typing import TYPE_CHECKING

from gpuwrap.gpus.device import NVIDIA

if TYPE_CHECKING:
    from gpuwrap.gpus.vendor import Vendor

# Each vendor's name, and the module that has its `VENDOR`. Earlier vendors are granted first.
VENDORS = {NVIDIA: "gpuwrap.gpus.vendors.nvidia", "AMD": "gpuwrap.gpus.vendors.amd"}


def get(name: str) -> "Vendor":
    """With no name, as for a job without cards, the vendor is NVIDIA."""
    vendor: Vendor = import_module(VENDORS[name or NVIDIA]).VENDOR
    return vendor


def every() -> "list[Vendor]":
    return list(map(get, VENDORS))


def possible() -> tuple[str, ...]:
    """The vendors whose cards this machine may have, found without asking a driver."""
    return tuple(vendor.name for vendor in every() if vendor.may_be_present())


def no_cards() -> dict[str, str]:
    """The variables that mask every card."""
    return {vendor.mask: vendor.no_cards for vendor in every()}


def device_files() -> dict[str, bool]:
    return {path: is_open for each in every() for path, is_open in each.device_files().items()}


def masks() -> dict[str, str]:
    """The variables that mask every card that this machine may have."""
    return {vendor.mask: vendor.no_cards for vendor in every() if vendor.may_be_present()}
