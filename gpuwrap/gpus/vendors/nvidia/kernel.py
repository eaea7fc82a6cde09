"""What the kernel shows of NVIDIA's cards. Reading it is quick, and does not call the driver."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from glob import glob

from gpuwrap.gpus.device import Device
from gpuwrap.system.processes import this_boot


def device_files() -> dict[str, bool]:
    """The device files of cards and MIG slices, and whether this process may open each.

    A scheduler's device cgroup leaves other jobs' files in place, but forbids opening them.
    """
    paths = sorted([*glob("/dev/nvidia[0-9]*"), *glob("/dev/nvidia-caps/*")])
    return {path: os.access(path, os.R_OK) for path in paths}


def sees_every_card() -> bool:
    """Whether nothing keeps a card from this process, as a device cgroup or a container would."""
    files = device_files()
    nodes = [path for path in files if re.fullmatch("/dev/nvidia[0-9]+", path)]
    # In a container, /dev and /proc show only its own cards. Sysfs lists them all.
    on_bus = glob("/sys/bus/pci/drivers/nvidia/*:*")
    are_open = all(files[path] and not os.path.isfile(path) for path in nodes)  # Or else covered.
    return are_open and len(nodes) >= len(on_bus)


def has_driver() -> bool:
    """Whether the control node exists, and may have a driver behind it.

    The node alone proves nothing: NVML makes it whenever root starts it, even with no GPU.
    """
    try:
        node = os.stat("/dev/nvidiactl")
    except OSError:
        return False
    majors = _majors_with_a_driver()
    if majors and stat.S_ISCHR(node.st_mode):
        return str(os.major(node.st_rdev)) in majors
    return True


def signature() -> str:
    """Text that changes with a reboot, a reload of the driver, a lost card or a MIG slice."""
    module = [os.stat(path).st_ino for path in glob("/sys/module/nvidia")]
    addresses = sorted(map(os.path.basename, glob("/proc/driver/nvidia/gpus/*")))
    slices = sorted(glob("/proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*"))
    present = [address for address in addresses if _is_on_the_bus(address)]
    return ascii([this_boot().id, module, present, slices])


def is_wsl() -> bool:
    return os.path.exists("/dev/dxg")


def is_jetson(cards: Iterable[Device]) -> bool:
    """The same signs that NVIDIA's toolkit goes by. Before JetPack 6, no NVML gives a model."""
    return any(
        "(nvgpu)" in card.model
        or "NVIDIA Thor" in card.model
        or (not card.model and os.path.exists("/etc/nv_tegra_release"))
        for card in cards
    )


def _majors_with_a_driver() -> set[str]:
    """The major numbers of the kernel's character devices. Empty where a sandbox has no list."""
    with suppress(OSError), open("/proc/devices") as file:
        return set(re.findall(r"(?m)^ *([0-9]+) ", file.read().partition("Block devices:")[0]))
    return set()


def _is_on_the_bus(address: str) -> bool:
    """The driver goes on listing a card that has fallen off, but its PCI registers read 0xFF."""
    with suppress(OSError), open(f"/sys/bus/pci/devices/{address}/config", "rb", 0) as config:
        return config.read(2) != b"\xff\xff"
    return True
