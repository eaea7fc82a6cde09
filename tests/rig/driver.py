"""Describe a node to the stand-in NVML."""

import hashlib
import shutil
import subprocess
import uuid as uuids
from pathlib import Path

from rig import require

LIBRARY = "libnvidia-ml.so.1"


def uuid(index):
    digest = hashlib.sha256(f"card {index}".encode()).digest()
    return f"GPU-{uuids.UUID(bytes=digest[:16])}"


def card(index, **changes):
    """A healthy card. As on many real machines, its minor number is not its index."""
    facts = {"uuid": uuid(index), "name": "NVIDIA A100-SXM4-40GB", "bus": 16 + index}
    return {**facts, "minor": index ^ 2, **changes}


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
    lines = [f"{key}={value}" for key, value in {"count": len(cards), **facts}.items()]
    for index, each in enumerate(cards):
        lines += [f"{index}.{key}={value}" for key, value in each.items() if value is not None]
    draft = folder / "draft"
    draft.write_text("\n".join(lines) + "\n")
    draft.rename(folder / "node.txt")
