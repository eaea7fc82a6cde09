"""Describe a node to the stand-in NVML."""

import hashlib
import re
import shutil
import subprocess
import uuid as uuids
from pathlib import Path

from rig import require

LIBRARY = "libnvidia-ml.so.1"
VERSION = "535.161.08"
MIB, GIB = 1 << 20, 1 << 30


def uuid(index):
    digest = hashlib.sha256(f"card {index}".encode()).digest()
    return f"GPU-{uuids.UUID(bytes=digest[:16])}"


def card(index, **changes):
    """A healthy, idle A100. A fact given as None is "not supported", and "!999" is that error.

    Other facts are `numa`, `error`, `graphics` and `mps` (the last two are like `processes`), and
    `nvlink`, `switch` and `socket`. Cards with the same number for one of those three share it.
    """
    return {
        "uuid": uuid(index),
        "name": "NVIDIA A100-SXM4-40GB",
        "bus": 16 + index,
        "minor": index ^ 2,  # As on many real machines, it is not the index.
        "capability": "8.0",
        "memory": 40 * GIB,
        "used": 0,
        "reserved": 600 * MIB,
        "utilisation": 0,
        "process_utilisation": 1,
        "idle_watts": 50,
        "full_watts": 300,
        "energy": 1,
        "mode": 0,
        "display": 0,
        "persistent": 1,
        "processes": [],  # Of (PID, bytes), with None for a size that is not known.
        **changes,
    }


def node(index):
    return f"/dev/nvidia{card(index)['minor']}"


def k80(index, **changes):
    return card(index, **{"name": "Tesla K80", "capability": "3.7", "memory": 12 * GIB, **changes})


def p100(index, **changes):
    facts = {"name": "Tesla P100-PCIE-16GB", "capability": "6.0", "memory": 16 * GIB}
    return card(index, **facts | changes)


def slice_uuid(index, slot):
    return uuid(f"{index}:{slot}").replace("GPU", "MIG")


def sliced(index, slices, **changes):
    """A card in MIG mode. `slices` maps slots to a profile ("3g.20gb") or (profile, changes)."""
    parent = card(index, mig=1, slots=7, utilisation=None, slices={}, **changes)
    for slot, described in slices.items():
        profile, more = (described, {}) if isinstance(described, str) else described
        sevenths, gigabytes = map(int, re.findall("[0-9]+", profile))
        parent["slices"][slot] = {
            "uuid": slice_uuid(index, slot),
            "name": f"{parent['name']} MIG {profile}",
            "memory": gigabytes * GIB - 256 * MIB,
            "sevenths": sevenths,
            "gi": slot + 1,
            "ci": 0,
            "processes": [],
            **more,
        }
    return parent


def build(folder, *options):
    require(shutil.which("cc"), "the stand-in GPU driver needs a C compiler")
    source = Path(__file__).with_name("nvml.c")
    library = folder / LIBRARY
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", *options, source, "-ldl"]
    subprocess.run([*command, "-o", library], check=True)
    return library


def install(library, folder, cards, **facts):
    folder.mkdir(exist_ok=True)
    if not (folder / LIBRARY).exists():
        shutil.copy(library, folder)
        (folder / "touched.txt").touch()
        (folder / "touched.txt").chmod(0o666)
    whole = {"count": len(cards), "cuda": 12020, "driver": VERSION, **facts}
    draft = folder / "draft"
    draft.write_text("".join(_lines("", whole | dict(enumerate(cards)))))
    draft.rename(folder / "node.txt")


def touched(folder):
    """The indices of the cards woken since the last call. Only a driver with a `cost` logs them."""
    log = folder / "touched.txt"
    indices = list(map(int, log.read_text().split()))
    log.write_text("")
    return indices


def sampled(folder):
    """The samplers' calls since the last call of this, which starts the log: (index, its kind)."""
    log = folder / "sampled.txt"
    log.touch()
    log.chmod(0o666)
    calls = [(int(index), kind) for index, kind in map(str.split, log.read_text().splitlines())]
    log.write_text("")
    return calls


def _lines(prefix, facts):
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from _lines(f"{prefix}{key}.", value)
        elif isinstance(value, list):
            listed = ",".join(f"{pid}:{-1 if size is None else size}" for pid, size in value)
            yield f"{prefix}{key}={listed or 'none'}\n"
        elif value is not None:
            yield f"{prefix}{key}={value}\n"
