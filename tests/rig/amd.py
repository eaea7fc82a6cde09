"""A node with AMD's cards: a mount namespace with its own /dev and parts of /sys."""

import shutil
from itertools import takewhile

from rig import namespace
from rig.driver import GIB

KFD_GROUP, RENDER_GROUP = 4044, 4109
_PCIE, _XGMI = 2, 11
_SOCKETS = 2


def uuid(index):
    return f"GPU-{card(index)['unique_id']:016x}"


def render_node(index):
    return f"/dev/dri/renderD{card(index)['minor']}"


def card(index, **changes):
    """An idle MI210. `hive` joins cards by XGMI, and a `withheld` card is outside the cgroup."""
    return {
        "unique_id": 0x0A1B2C3D4E5F6000 + (index << 48),
        "name": "AMD Instinct MI210",
        "gfx": 90010,
        "minor": 128 + (index ^ 1),  # Render nodes, KFD and PCI each have an order of their own.
        "bus": 0xC0 - index,
        "partition": 0,
        "old_kernel": False,  # An old kernel leaves the partition out of `location_id`.
        "memory": 64 * GIB,
        "used": 0,
        "utilisation": 0,
        "watts": 100,
        "display": False,
        "processes": [],
        "occupancy": [],  # Of (PID, compute units).
        "socket": 0,
        "hive": None,
        "withheld": False,
        **changes,
    }


def selected(cards, variables, program="HIP"):
    """The cards that a program of "HIP", "OpenCL" or "OpenMP" computes on."""
    first = variables.get("ROCR_VISIBLE_DEVICES")
    second = {
        # An empty list of CUDA's hides every card, as in newer versions.
        "HIP": variables.get("HIP_VISIBLE_DEVICES") or variables.get("CUDA_VISIBLE_DEVICES"),
        "OpenCL": variables.get("GPU_DEVICE_ORDINAL") or None,
        "OpenMP": variables.get("OMP_DEFAULT_DEVICE", "0"),
    }[program]
    for text in first, second:
        if text is not None:
            known = {**{str(i): c for i, c in enumerate(cards)}, **{c: c for c in cards}}
            cards = [known[name] for name in takewhile(known.__contains__, text.split(","))]
    return cards


def refusers(variables):
    """The frameworks that refuse these variables. Ray gives a worker one entry of HIP's list."""
    rocr, hip, cuda = (variables.get(f"{n}_VISIBLE_DEVICES") for n in ("ROCR", "HIP", "CUDA"))
    differs = bool(hip and cuda and cuda != hip.split(",")[-1])
    refuses = {
        "Ray": rocr is not None,
        "verl": differs or bool(rocr and (hip or cuda)),
        "vLLM": differs or not (hip or cuda or "0").replace(",", "").isdigit(),
    }
    return {name for name in refuses if refuses[name]}


class Namespace(namespace.Namespace):
    def __init__(self, folder):
        super().__init__(folder)
        for path in "/sys/class", "/sys/bus":
            self.mount("-t", "tmpfs", "-o", "mode=755", "none", path)
        self._device("/dev/kfd", KFD_GROUP)

    def cards(self, cards):
        """Show a number of healthy cards, or a list of cards."""
        cards = list(map(card, range(cards))) if isinstance(cards, int) else cards
        for old in "dev/dri", "sys/class/kfd", "sys/class/drm", "sys/bus/pci", "sys/bus/platform":
            shutil.rmtree(self.root / old, ignore_errors=True)
        for socket in range(_SOCKETS):
            facts = {"gpu_id": 0, "properties": {"cpu_cores_count": 64, "drm_render_minor": 0}}
            self._write(f"kfd/kfd/topology/nodes/{socket}", facts)
        numbered = dict(enumerate(cards, _SOCKETS))
        for key, each in numbered.items():
            hive = [
                n for n, other in numbered.items() if other["hive"] == each["hive"] and n != key
            ]
            self._card(key, each, hive if each["hive"] else [])

    def use(self, index, **changes):
        """Change what is on one of the healthy cards, which never vanishes meanwhile."""
        self._files(_SOCKETS + index, card(index, **changes), [])

    def _card(self, key, card, hive):
        self._device(f"/dev/dri/renderD{card['minor']}", RENDER_GROUP)
        self._device(f"/dev/dri/card{card['minor'] - 128}", KFD_GROUP)
        self._files(key, card, hive)

    def _files(self, key, card, hive):
        render, gpu_id = f"renderD{card['minor']}", 50000 + key
        if card["withheld"]:
            # The kernel refuses to read its files. Root could read a stand-in's, so leave them out.
            self._write(f"kfd/kfd/topology/nodes/{key}", {"caches/0": ""})
            return

        links = [(card["socket"], _PCIE), *((other, _XGMI) for other in hive)]
        topology = {
            "gpu_id": gpu_id,
            "name": "ip discovery",
            "properties": {
                "gfx_target_version": card["gfx"],
                "location_id": card["bus"] << 8 | (0 if card["old_kernel"] else card["partition"]),
                "domain": 0,
                "drm_render_minor": card["minor"],
                "unique_id": card["unique_id"],
            },
            "mem_banks/0/properties": {"heap_type": 1, "size_in_bytes": card["memory"]},
            **{
                f"io_links/{i}/properties": {"type": kind, "node_from": key, "node_to": other}
                for i, (other, kind) in enumerate(links)
            },
        }
        drm = {
            "product_name": card["name"],
            "mem_info_vram_used": card["used"],
            "gpu_busy_percent": card["utilisation"],
            "hwmon/hwmon3/power1_average": card["watts"] * 10**6,
            "drm/card0/card0-DP-1/enabled": "enabled" if card["display"] else "disabled",
        }
        self._write(f"kfd/kfd/topology/nodes/{key}", topology)
        if card["partition"]:
            device, drm = f"platform/devices/amdgpu_xcp_{card['minor']}", {"modalias": "platform"}
        else:
            device = f"pci/devices/0000:{card['bus']:02x}:00.0"
        self._write(f"../bus/{device}", drm)
        link = self.root / f"sys/class/drm/{render}/device"
        if not link.parent.exists():
            link.parent.mkdir(parents=True)
            link.symlink_to(f"../../../bus/{device}")
        self._write("kfd/kfd/proc", {f"{pid}/vram_{gpu_id}": n for pid, n in card["processes"]})
        units = {f"{pid}/stats_{gpu_id}/cu_occupancy": n for pid, n in card["occupancy"]}
        self._write("kfd/kfd/proc", units)

    def _write(self, folder, files):
        for name, content in files.items():
            if content is None:
                continue
            path = self.root / "sys/class" / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            pairs = content.items() if isinstance(content, dict) else None
            draft = path.with_name("draft")  # A sampler may be reading the file.
            draft.write_text("".join(f"{k} {v}\n" for k, v in pairs) if pairs else f"{content}\n")
            draft.rename(path)

    def _device(self, name, group):
        self.add_device(name, group, 0o660)
