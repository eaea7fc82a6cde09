"""Read AMD's cards from the kernel's KFD topology."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import LINKED, NO_DRIVER, Activity, Device, Node, Use

AMD = "AMD"
KFD = "/dev/kfd"
CDI_KIND = "amd.com/gpu"
_NODES = "/sys/class/kfd/kfd/topology/nodes"
_PROCESSES = "/sys/class/kfd/kfd/proc"
_XGMI = 11
_CARD_MEMORY = 1, 2  # The kinds of heap that are not the system's memory.
_SAME_SOCKET, _OTHER_SOCKET = 5, 6
# The graphics parts of Ryzen processors. They can report half of the system's memory.
_INTEGRATED = re.compile(r"gfx(90[29c]|1013|103[3567]|1103|115.)$")


class Gpu(NamedTuple):
    key: str
    """Its folder under the topology's nodes."""
    on_host: int
    """Its number for a process that can open every card."""
    facts: dict[str, int]

    @property
    def render_node(self) -> str:
        return f"/dev/dri/renderD{self.facts['drm_render_minor']}"

    @property
    def location(self) -> tuple[int, int, int]:
        """PCI domain, bus and device, and which partition of that GPU this is."""
        location = self.facts.get("location_id", 0)
        return self.facts.get("domain", 0), location & 0xFFF8, location & 7 | location >> 28

    @property
    def address(self) -> str:
        domain, address, _ = self.location
        return f"{domain:04x}:{address >> 8:02x}:{address >> 3 & 31:02x}"

    @property
    def is_later_partition(self) -> bool:
        """Older kernels give all partitions one location, but only the first a PCI device."""
        return bool(self.location[2]) or "/amdgpu_xcp" in os.path.realpath(_drm(self))


def discover(*, topology: bool, activity: bool) -> Node:
    if not os.path.exists(KFD):
        return NO_DRIVER
    if not _numbered(_NODES):
        raise Refusal(f"AMD's driver is present, but {_NODES} cannot be read")
    readable = readable_gpus()
    gpus = [gpu for gpu in readable if os.path.exists(gpu.render_node)]

    devices = {gpu.key: _device(gpu, number, readable) for number, gpu in enumerate(gpus)}
    uses = {device.uuid: uses_of(key) for key, device in devices.items()}
    distances = _distances(devices) if topology else {}
    busy = {devices[gpu.key].uuid: activity_of(gpu) for gpu in gpus if activity}
    driver = _read("/sys/module/amdgpu/version")  # The kernel's own module has none.
    return Node(tuple(devices.values()), (AMD,), None, distances, uses, busy, driver)


def readable_gpus() -> list[Gpu]:
    # The nodes of cards that a device cgroup withholds are there, but cannot be read.
    keys = [key for key in _numbered(_NODES) if _read(f"{_NODES}/{key}/gpu_id") != "0"]
    every = [Gpu(key, i, _facts(f"{_NODES}/{key}")) for i, key in enumerate(keys)]
    return [gpu for gpu in every if "drm_render_minor" in gpu.facts]


def sees_every_card() -> bool:
    nodes = [_facts(f"{_NODES}/{key}").get("drm_render_minor") for key in _numbered(_NODES)]
    # A processor has minor 0. The facts of a card that a device cgroup withholds cannot be read.
    return bool(nodes) and all(
        minor == 0 or os.path.exists(f"/dev/dri/renderD{minor}") for minor in nodes
    )


def _device(gpu: Gpu, number: int, every: list[Gpu]) -> Device:
    serial = gpu.facts.get("unique_id", 0)
    twins = [each for each in every if each.facts.get("unique_id", 0) == serial]
    name = f"GPU-{serial:016x}"
    uuid = name if serial else f"GPU-{gpu.address}"
    if partition := gpu.is_later_partition:  # A GPU's partitions can share its serial number.
        uuid += f"-{os.path.basename(gpu.render_node)}"

    by_address = sorted(every, key=lambda each: each.location)  # As AMD's toolkit numbers them.
    banks = map(_facts, _children(gpu.key, "mem_banks"))
    memory = sum(bank["size_in_bytes"] for bank in banks if bank.get("heap_type") in _CARD_MEMORY)
    model = _model(gpu)
    return Device(
        uuid,
        number,
        model,
        AMD,
        memory or None,
        has_display=_has_display(gpu),
        ordinal=number,
        aliases=(gpu.render_node, f"{CDI_KIND}={by_address.index(gpu)}", f"{CDI_KIND}={serial:#x}"),
        selector=name if serial and len(twins) == 1 and not partition else str(gpu.on_host),
        node=gpu.render_node,
        is_integrated=bool(_INTEGRATED.search(model)),
    )


def _model(gpu: Gpu) -> str:
    name = _read(f"/sys/bus/pci/devices/{gpu.address}.0/product_name")
    name = name or _read(f"{_NODES}/{gpu.key}/name")
    version = gpu.facts.get("gfx_target_version", 0)
    target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else ""
    return " ".join(dict.fromkeys(filter(None, [name.replace("ip discovery", ""), target])))


def _has_display(gpu: Gpu) -> bool:
    folder = f"{_drm(gpu)}/drm"
    return any(
        _read(f"{folder}/{card}/{connector}/enabled") == "enabled"
        for card in _list(folder)
        for connector in _list(f"{folder}/{card}")
        if connector.startswith(f"{card}-")
    )


def uses_of(key: str) -> list[Use]:
    """A process that opens KFD has a file for every card, with 0 for a card it does not use."""
    name = "vram_" + _read(f"{_NODES}/{key}/gpu_id")
    sizes = {int(pid): _read(f"{_PROCESSES}/{pid}/{name}") for pid in _numbered(_PROCESSES)}
    return [(pid, int(size)) for pid, size in sizes.items() if size.isdigit() and int(size)]


def activity_of(gpu: Gpu) -> Activity:
    used, busy = _read(f"{_drm(gpu)}/mem_info_vram_used"), _read(f"{_drm(gpu)}/gpu_busy_percent")
    return int(used) if used.isdigit() else None, int(busy) if busy.isdigit() else None


def occupancy(key: str, pids: Iterable[int]) -> dict[int, int]:
    """The compute units that each of these processes has at this instant, if it has any."""
    name = "stats_" + _read(f"{_NODES}/{key}/gpu_id")
    units = {pid: _read(f"{_PROCESSES}/{pid}/{name}/cu_occupancy") for pid in pids}
    return {pid: int(count) for pid, count in units.items() if count.isdigit() and int(count)}


def watts(gpu: Gpu) -> float | None:
    for monitor in _list(f"{_drm(gpu)}/hwmon"):
        for name in "power1_average", "power1_input":  # A model has one or the other.
            if (microwatts := _read(f"{_drm(gpu)}/hwmon/{monitor}/{name}")).isdigit():
                return int(microwatts) / 10**6 or None
    return None


def is_present(gpu: Gpu) -> bool:
    return os.path.exists(_drm(gpu))


def _distances(devices: dict[str, Device]) -> dict[tuple[str, str], int]:
    """KFD shows direct XGMI links, and of PCIe only the processor that each card hangs from."""
    links = {
        key: {
            str(link.get("node_to")): link.get("type")
            for link in map(_facts, _children(key, "io_links"))
        }
        for key in devices
    }
    distances = {}
    for one, device in devices.items():
        for other in devices.keys() - {one}:
            shared = (links[one].keys() & links[other].keys()) - devices.keys()
            by_pcie = _SAME_SOCKET if shared else _OTHER_SOCKET
            distance = LINKED if links[one].get(other) == _XGMI else by_pcie
            distances[device.uuid, devices[other].uuid] = distance
    return distances


def _drm(gpu: Gpu) -> str:
    return f"/sys/class/drm/{os.path.basename(gpu.render_node)}/device"


def _children(key: str, kind: str) -> list[str]:
    return [f"{_NODES}/{key}/{kind}/{name}" for name in _numbered(f"{_NODES}/{key}/{kind}")]


def _facts(folder: str) -> dict[str, int]:
    lines = (line.partition(" ") for line in _read(f"{folder}/properties").splitlines())
    return {name: int(value) for name, _, value in lines if value.isdigit()}


def _numbered(folder: str) -> list[str]:
    return sorted(filter(str.isdigit, _list(folder)), key=int)


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
