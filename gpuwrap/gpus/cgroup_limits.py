"""Ask NVIDIA's driver whether it can limit the memory that a cgroup has on a card."""

from collections.abc import Sequence
from contextlib import suppress

from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe
from gpuwrap.gpus.device import NO_DRIVER, Device, Node
from gpuwrap.gpus.vendor import Progress

CGROUPS = "/sys/fs/cgroup"
# The calls came with CUDA 13.4, so a driver from before CUDA 13 is not even asked.
_FIRST_FOR_CUDA_13 = 580


def are_supported(cards: Sequence[Device], driver: str) -> bool:
    """Whether the driver, of this version, says so for every card. No answer counts as no."""
    major = driver.partition(".")[0]
    if not major.isdecimal() or int(major) < _FIRST_FOR_CUDA_13:
        return False
    with suppress(Refusal):
        return bool(probe.ask(lambda progress: _if_supported(cards, progress)).devices)
    return False


def _if_supported(cards: Sequence[Device], progress: Progress) -> Node:
    """In the probe's child: a node of these cards, or else an empty one."""
    import pynvml

    # Setting a limit needs root, but anyone may read one. An old pynvml has neither call.
    with suppress(pynvml.NVMLError, AttributeError):
        limits = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=CGROUPS.encode())
        pynvml.nvmlInit()
        for card in cards:
            handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
            with suppress(pynvml.NVMLError_NotFound):  # This cgroup has no limit.
                pynvml.nvmlDeviceGetMemoryLimits_v1(handle, limits)
            progress()
        return NO_DRIVER._replace(devices=tuple(cards))
    return NO_DRIVER
