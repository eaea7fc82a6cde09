"""Find the vendors that `gpus.table` lists. A vendor's own modules never import this one."""

from importlib import import_module

from gpuwrap.gpus.device import NVIDIA
from gpuwrap.gpus.table import VENDORS
from gpuwrap.gpus.vendor import Vendor


def get(name: str) -> Vendor:
    """The vendor of that name. With none, as for a job without cards, it is NVIDIA."""
    vendor: Vendor = import_module(VENDORS[name or NVIDIA]).VENDOR
    return vendor


def every() -> list[Vendor]:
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
