"""Ask NVML for the node's cards. Only the probe's child and a sampler call this module."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import combinations
from typing import Any, NamedTuple

import pynvml

from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import LINKED, NO_DRIVER, NVIDIA, Activity, Device, Node, Use, is_same
from gpuwrap.gpus.vendor import Progress
from gpuwrap.gpus.vendors.nvidia import kernel
from gpuwrap.settings.units import GIB, MIB, Version

_NO_DRIVER = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
CARD_FAILED = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED
# An idle card shows some hundreds of megabytes in use, depending on the driver.
IDLE_MEMORY = GIB
# Desktop programs, such as terminals and browsers, are listed as both drawing and computing (C+G).
# So are renderers and simulators, but they use more memory than these limits.
_DESKTOP_PROGRAM, _DESKTOP_PROGRAM_BESIDE_A_DISPLAY = 256 * MIB, GIB


class _Found(NamedTuple):
    device: Device
    handle: Any = None
    address: tuple[int, int, int] | None = None
    uses: tuple[Use, ...] = ()
    used: int | None = None


def discover(progress: Progress, *, topology: bool, activity: bool) -> Node:
    signature = kernel.signature()
    with _session() as has_driver:
        if not has_driver:
            return NO_DRIVER
        found = _cards(range(pynvml.nvmlDeviceGetCount()), progress)
        working = [each for each in found if each.handle]
        whole = [each for each in working if not each.device.parent]
        cuda, driver = _versions()
        return Node(
            _with_ordinals(found),
            (NVIDIA,),
            cuda,
            _distances(whole) if topology else {},
            _uses(found),
            {each.device.uuid: _activity(each) for each in working if activity},
            driver,
            signature,
        )


def recheck(progress: Progress, known: Node, numbers: Collection[int]) -> Node | None:
    """Add who computes on the cards with these numbers. None if the node is no longer `known`."""
    if NVIDIA not in known.vendors or kernel.signature() != known.signature:
        return None
    every = {each.number for each in known.devices}
    with _session() as has_driver:
        if not has_driver:
            return None
        if (pynvml.nvmlDeviceGetCount(), *_versions()) != (len(every), known.cuda, known.driver):
            return None
        found = _cards(sorted(number for number in numbers if number in every), progress)
        expected = [each for each in known.devices if each.number in numbers]
        if is_same([each.device for each in found], expected):
            return known._replace(vendors=(NVIDIA,), uses=_uses(found))
    return None


@contextmanager
def _session() -> Iterator[bool]:
    """Keep NVML open for the block, and tell it whether there is a driver."""
    try:
        has_driver = _start()
        try:
            yield has_driver
        finally:
            if has_driver:
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise Refusal(
            f"the NVIDIA driver is present but unusable: {error}",
            "Check that `nvidia-smi` works here.",
        ) from None


def _start() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER and not kernel.has_driver():
            return False
        raise
    return True


def _versions() -> tuple[Version | None, str]:
    """The newest CUDA that the driver supports, and its own."""
    cuda = ask(pynvml.nvmlSystemGetCudaDriverVersion)
    driver = ask(pynvml.nvmlSystemGetDriverVersion)
    return (cuda // 1000, cuda % 1000 // 10) if cuda else None, driver or ""


def _cards(numbers: Iterable[int], progress: Progress) -> list[_Found]:
    found = []
    for number in numbers:
        found += _card(number)
        progress()
    return found


def _uses(found: list[_Found]) -> dict[str, list[Use]]:
    return {each.device.uuid: list(each.uses) for each in found}


def _with_ordinals(found: list[_Found]) -> tuple[Device, ...]:
    """CUDA numbers neither failed cards nor those in MIG mode as NVML does."""
    devices = [each.device for each in found]
    if len(devices) == 1:
        return (devices[0]._replace(ordinal=0),)
    addresses = [each.address for each in found if each.address]
    in_order = len(addresses) == len(found) and addresses == sorted(addresses)
    return tuple(each._replace(ordinal=each.number if in_order else None) for each in devices)


def _card(index: int) -> list[_Found]:
    """The card at `index`, or its slices."""
    card = Device("", index)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card = card._replace(uuid=pynvml.nvmlDeviceGetUUID(handle))
        minor = ask(pynvml.nvmlDeviceGetMinorNumber, handle)
        model = ask(pynvml.nvmlDeviceGetName, handle) or ""
        persistent = ask(pynvml.nvmlDeviceGetPersistenceMode, handle)
        card = card._replace(
            model=model,
            is_integrated="nvgpu" in model,  # As in "Orin (nvgpu)".
            persistent=None if persistent is None else bool(persistent),
            capability=ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
            has_display=bool(ask(pynvml.nvmlDeviceGetDisplayActive, handle)),
            node="" if minor is None else f"/dev/nvidia{minor}",
        )
        if (ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            no_slices = _Found(card._replace(fault="it is in MIG mode and has no slices"))
            return _slices(card, handle) or [no_slices]
        pci = ask(pynvml.nvmlDeviceGetPciInfo, handle)
        address = (pci.domain, pci.bus, pci.device) if pci else None
        return [_measure(card, handle)._replace(address=address)]
    except pynvml.NVMLError as error:
        is_lost = error.value in CARD_FAILED
        return [_Found(card._replace(fault=str(error), is_broken=True, is_lost=is_lost))]


def _slices(parent: Device, handle: Any) -> list[_Found]:
    found = []
    for slot in range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if not (part := ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)):
            continue  # An empty slot, or a slice that is another job's.
        gi = ask(pynvml.nvmlDeviceGetGpuInstanceId, part)
        ci = ask(pynvml.nvmlDeviceGetComputeInstanceId, part)
        device = parent._replace(
            uuid=pynvml.nvmlDeviceGetUUID(part),
            model=_slice_model(parent, part),
            slot=slot,
            parent=parent.uuid,
            aliases=() if gi is None else (f"MIG-{parent.uuid}/{gi}/{ci}",),  # Before driver 470.
        )
        found.append(_measure(device, part))
    return found


def _slice_model(parent: Device, handle: Any) -> str:
    if "MIG" in (name := ask(pynvml.nvmlDeviceGetName, handle) or ""):
        return name
    if not (size := ask(pynvml.nvmlDeviceGetAttributes, handle)):
        return f"{parent.model} MIG"
    return f"{parent.model} MIG {size.gpuInstanceSliceCount}g.{-(-size.memorySizeMB // 1024)}gb"


def _measure(device: Device, handle: Any) -> _Found:
    """Add the facts that a slice has of its own: its memory, its mode and who computes on it."""
    memory = memory_of(handle)
    mode = ask(pynvml.nvmlDeviceGetComputeMode, handle)
    device = device._replace(
        memory=(memory and memory.total) or None,
        shareable=not mode,
        fault="its compute mode is prohibited"
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED
        else "",
    )
    found = _Found(device, handle, used=memory.used if device.memory else None)

    computing = processes("Compute", handle)
    if computing is None:
        return found
    drawers = processes("Graphics", handle) or {}
    uses = {
        pid: size
        for pid, size in (computing | (processes("MPSCompute", handle) or {})).items()
        if not (pid in drawers and _is_desktop_program(size, device))
    }
    # A PID namespace hides other people's processes, so memory with no owner counts as a job. The
    # exceptions are a desktop's memory, and cards whose memory Linux or Windows manages itself.
    if memory and not uses and memory.used > IDLE_MEMORY and not device.has_display:
        drawing = sum(filter(None, drawers.values()))
        is_managed = is_system_memory(handle) or kernel.is_wsl()
        if memory.used - drawing > IDLE_MEMORY and not is_managed:
            uses[0] = memory.used - drawing
    return found._replace(uses=tuple(uses.items()))


def memory_of(handle: Any) -> Any:
    # Only the second version leaves the driver's own reserve out of what is used.
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    # A card that has fallen off the bus often says "unknown error". On WSL that means unsupported.
    fatal = None if kernel.is_wsl() else pynvml.NVML_ERROR_UNKNOWN
    return memory or ask(pynvml.nvmlDeviceGetMemoryInfo, handle, fatal=fatal)


def is_system_memory(handle: Any) -> bool:
    """Whether Linux manages the card's memory, and so uses it for other things too."""
    return _ask_by_name("nvmlDeviceGetNumaNodeId", handle) is not None


def _is_desktop_program(size: int | None, card: Device) -> bool:
    """Judge a process that both draws and computes by its memory, if the driver reports that."""
    if card.has_display or kernel.is_wsl():
        return (size or 0) <= _DESKTOP_PROGRAM_BESIDE_A_DISPLAY
    return size is not None and size <= _DESKTOP_PROGRAM


def _activity(card: _Found) -> Activity:
    try:
        return card.used, pynvml.nvmlDeviceGetUtilizationRates(card.handle).gpu
    except pynvml.NVMLError:  # The driver has no such figure for a MIG slice.
        return card.used, None


def processes(kind: str, handle: Any) -> dict[int, int | None] | None:
    for version in "_v3", "_v2":
        listed = _ask_by_name(f"nvmlDeviceGet{kind}RunningProcesses{version}", handle)
        if listed is not None:
            return {each.pid: each.usedGpuMemory for each in listed}
    return None


def _distances(cards: list[_Found]) -> dict[tuple[str, str], int]:
    distances = {}
    for one, other in combinations(cards, 2):
        pair, handles = (one.device.uuid, other.device.uuid), (one.handle, other.handle)
        with suppress(pynvml.NVMLError):
            distances[pair] = 1 + pynvml.nvmlDeviceGetTopologyCommonAncestor(*handles) // 10
        with suppress(pynvml.NVMLError):
            nvlink = pynvml.nvmlDeviceGetP2PStatus(*handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            if nvlink == pynvml.NVML_P2P_STATUS_OK:
                distances[pair] = LINKED
    return distances


def ask(query: Callable[..., Any], *arguments: Any, fatal: int | None = None) -> Any:
    """None where this driver or card has no answer, which does not make the card unusable."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (*CARD_FAILED, fatal):
            raise
        return None


def _ask_by_name(name: str, handle: Any) -> Any:
    """For calls that not every version of the binding has."""
    return ask(getattr(pynvml, name), handle) if hasattr(pynvml, name) else None
