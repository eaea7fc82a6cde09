"""Which names may mean the same card.

A caller with no driver cannot turn `0` or `GPU-8932` into a UUID, and so leases the name itself.
"""

import re
from collections.abc import Collection

from gpuwrap.console import quoted
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import label_prefix
from gpuwrap.gpus.table import VENDORS

_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_FROM_A_DRIVER = re.compile("|".join(vendor.uuid_pattern for vendor in vendors.every()))
# What drivers before 470 call a MIG slice, and later ones still accept.
_OLD_SLICE = re.compile(rf"MIG-GPU-{_UUID}/[0-9]+/[0-9]+")
_POSITION = re.compile(f"(?:cuda|{'|'.join(map(label_prefix, VENDORS))})([0-9]+(?::[0-9]+)?)")


def confusable(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """Those of `names` that may be one of the `taken` cards by another name, with that name."""
    vague = [other for other in taken if not _FROM_A_DRIVER.fullmatch(other)]
    return {
        name: other
        for name in names
        for other in (vague if _FROM_A_DRIVER.fullmatch(name) else taken)
        if name != other and _may_be_same(name, other)
    }


def explain(pairs: dict[str, str]) -> str:
    """The cause and the cure, for what `confusable` has found."""
    name, other = next(iter(pairs.items()))
    vague, exact = (other, name) if _FROM_A_DRIVER.fullmatch(name) else (name, other)
    return (
        f"{quoted(vague)} may be the same GPU as {exact}, since it was named without a GPU driver"
        " (there, give the full UUID)"
    )


def _may_be_same(one: str, other: str) -> bool:
    if _OLD_SLICE.fullmatch(one) and _OLD_SLICE.fullmatch(other):
        return False
    short, long = sorted([one.lower(), other.lower()], key=len)
    positions = [found[1] + ":" for found in map(_POSITION.fullmatch, (short, long)) if found]
    uuids = [name for name in (short, long) if name.startswith(("gpu-", "mig-"))]
    if len(positions) == 2:
        return max(positions).startswith(min(positions))
    if len(uuids) == 2:
        is_slice = short.startswith("mig-") and long.startswith("mig-")
        return long.startswith(short) or (is_slice and "mig-gpu-" in (short[:8], long[:8]))
    # Each container numbers its cards from 0, so an index can be any UUID. Other names match none.
    return bool(positions and uuids)
