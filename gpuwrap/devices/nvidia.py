"""Ask NVML for the node's cards. This module is loaded only in the probe's child process."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from gpuwrap.devices.model import Device, Node
from gpuwrap.errors import Refusal

_NO_DRIVER = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)

_PciAddress = tuple[int, int, int]


def discover() -> Node:
    try:
        pynvml.nvmlInit()
        try:
            found = [_examine(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value not in _NO_DRIVER or os.path.exists("/dev/nvidiactl"):
            raise Refusal(
                f"the NVIDIA driver is present but unusable: {error}",
                "Check that `nvidia-smi` works here.",
            ) from None
        if os.path.exists("/dev/kfd"):
            raise Refusal("this machine has AMD's driver, and gpuwrap supports NVIDIA's") from None
        return Node((), has_driver=False)

    # CUDA leaves a failed card out of its numbering, where NVML keeps its place.
    addresses = [address for device, address in found if address and not device.fault]
    certain = len(found) == 1 or (len(addresses) == len(found) and addresses == sorted(addresses))
    return Node(tuple(device._replace(number_is_certain=certain) for device, _ in found))


def _examine(index: int) -> tuple[Device, _PciAddress | None]:
    uuid = ""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        model = _optional(pynvml.nvmlDeviceGetName, handle) or ""
        minor = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
        mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    except pynvml.NVMLError as error:
        return Device(uuid, index, fault=str(error)), None
    fault = "it is in MIG mode, and gpuwrap grants whole GPUs" if mig and mig[0] else ""
    address = (pci.domain, pci.bus, pci.device) if pci else None
    return Device(uuid, index, model, minor, fault), address


def _optional(query: Callable[[Any], Any], handle: Any) -> Any:
    """None where this driver or card has no answer, which does not make the card unusable."""
    try:
        return query(handle)
    except pynvml.NVMLError as error:
        if error.value in _NO_ANSWER:
            return None
        raise
