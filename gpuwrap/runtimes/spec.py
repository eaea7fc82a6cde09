"""What a command line says about GPUs, whichever runtime's grammar it is in."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors, visibility
from gpuwrap.runtimes import gpu_flags
from gpuwrap.runtimes.gpu_flags import GpuFlag
from gpuwrap.settings.request import Request

LISTS = {*gpu_flags.TOOLKIT_LISTS, *(name for each in vendors.every() for name in each.lists)}
"""Every variable in which a container can be given a list of cards."""
CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"


class GpuSpec(NamedTuple):
    has_gpu_flag: bool = False
    """Whether the command would ask for a GPU without gpuwrap."""
    request: Request | None = None
    """What its GPU flags ask for, where that is more than "a GPU"."""
    for_all: str = ""
    """The GPU flag that asks for every card, if one does."""
    vendor: str = ""
    """The vendor that its flags are meant for, if they show that."""
    nodes: GpuFlag | None = None
    """The cards whose device nodes it lists."""
    lists: Mapping[str, str] = MappingProxyType({})
    """The container's lists of cards, however it is given them."""
    only_driver: bool = False
    """Whether it wants no more than the driver's tools and libraries, as a monitor does."""


def combine(
    given: list[GpuFlag], lists: Sequence[GpuFlag | None], switches: list[GpuFlag]
) -> GpuSpec:
    """Merge the GPU flags into one request. A count or a name overrides the toolkits' `lists`.

    `switches`, such as --nv, only turn a vendor's cards on.
    """
    is_exact = any(flag.names or flag.size for flag in given)
    counting = [*given, *filter(None, () if is_exact else lists), *switches]
    request = _request(counting)
    vendors = {flag.vendor for flag in counting} - {""}
    return GpuSpec(
        has_gpu_flag=bool(counting),
        request=request,
        for_all=counting[0].words if counting and not request else "",
        vendor=vendors.pop() if len(vendors) == 1 else "",
    )


def is_only_utility(capabilities: str) -> bool:
    """`utility` is nvidia-smi and NVML, and `gpu` is Docker's word for any GPU request."""
    return set(re.findall(r"\w+", capabilities)) - {"gpu"} == {"utility"}


def _request(given: list[GpuFlag]) -> Request | None:
    named = [flag for flag in given if flag.names]
    counted = [flag for flag in given if flag.size]
    if named and counted:
        raise Refusal(
            f"{counted[0].words} gives a count, but {named[0].words} names GPUs",
            "Keep one of them.",
        )
    if named:
        listed = (n for flag in named for entry in flag.names for n in gpu_flags.spelled_out(entry))
        names = tuple(islice(listed, visibility.MOST_ENTRIES + 1))  # Enough to be refused.
        return Request(gpu_flags.joined([flag.words for flag in named]), share=None, named=names)
    return Request(counted[-1].words, counted[-1].size) if counted else None
