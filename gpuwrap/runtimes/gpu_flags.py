"""The values with which a command line asks for GPUs: --gpus, CDI names and lists of cards."""

import csv
import re
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors, visibility
from gpuwrap.gpus.device import CDI_KIND, NVIDIA

TOOLKIT_LISTS = {each.toolkit_list: each.name for each in vendors.every() if each.toolkit_list}
"""The variable that each vendor's container runtime reads, and that vendor."""
_CDI_KINDS = {each.cdi_kind: each.name for each in vendors.every() if each.cdi_kind}
_EXAMPLES = "Write --gpus all, --gpus 2 for a count, or --gpus '\"device=0,2\"' for those GPUs."


class GpuFlag(NamedTuple):
    """What one flag asks for. With neither a count nor names, it asks for all."""

    words: str
    """As the user wrote it, to quote in messages."""
    size: int | None = None
    names: tuple[str, ...] = ()
    vendor: str = ""
    cdi_kind: str = ""
    settings: tuple[tuple[str, str], ...] = ()
    """Fields of --gpus that choose no card, such as its capabilities."""


def from_gpus(value: str, *, bare_list_names_cards: bool = False) -> GpuFlag:
    """Read --gpus, which is one CSV record. Podman also takes a plain list of cards there."""
    flag = spelled_gpus(value)
    try:
        fields = [field.strip() for field in next(csv.reader([value], skipinitialspace=True), [])]
    except csv.Error:
        fields = []
    if not fields or not all(fields):
        raise Refusal(f"{flag} is malformed", _EXAMPLES)
    if bare_list_names_cards and "=" not in value and not _is_count(",".join(fields)):
        return from_list(flag, ",".join(fields))

    keyed: dict[str, str] = {}
    key = ""
    for field in fields:
        if "=" not in field and key == "device":
            # Without its inner quotes Docker rejects or misreads a list, but the meaning is plain.
            keyed[key] += f",{field}"
            continue
        key, _, text = field.partition("=") if "=" in field else ("count", "", field)
        key = key.strip().lower()
        if key in keyed or key not in ("capabilities", "count", "device", "driver", "options"):
            raise Refusal(f"{flag} is malformed", _EXAMPLES)
        keyed[key] = text.strip()
    return from_fields(flag, keyed)


def spelled_gpus(value: str) -> str:
    """A --gpus as a message quotes it."""
    return f"--gpus {value if value.isalnum() and len(value) < 10 else quoted(value)}"


def from_fields(flag: str, fields: dict[str, str]) -> GpuFlag:
    """Read the fields of a --gpus, or of a DeviceRequest in Docker's API."""
    keyed = dict(fields)
    count, names = keyed.pop("count", None), keyed.pop("device", None)
    if names is None:
        read = _counted(flag, "1" if count is None else count)
    elif count is None and (listed := names.replace('"', "").strip(" ,")):
        read = from_cdi(flag, listed.split(",")) or from_list(flag, listed)
    else:
        raise Refusal(f"{flag} is malformed", _EXAMPLES)
    for vendor in vendors.every():
        if vendor.attaches_by_nodes and vendor.is_runtime(keyed.get("driver", "")):
            return read if read.vendor else _for_vendor(vendor.name, read)
    return read._replace(settings=tuple(keyed.items()))


def from_list(flag: str, text: str) -> GpuFlag:
    """Read a list of cards, of which any may be a CDI name."""
    names = [n.partition("=")[2] if is_cdi_gpu(n) else n for n in visibility.entries(text)]
    if others := [name for name in names if re.match(r"[\w.-]+/[\w.-]+=", name)]:
        raise Refusal(
            f"{flag} lists {quoted(others[0])}, which gpuwrap does not know as a GPU",
            "Attach that device with a --device of its own.",
        )
    return GpuFlag(flag, names=() if "all" in map(str.lower, names) else tuple(names))


def from_variable(name: str, text: str) -> GpuFlag | None:
    """Read one of the `TOOLKIT_LISTS`."""
    if is_no_card(text):
        return None
    return _for_vendor(TOOLKIT_LISTS[name], from_list(f"{name}={quoted(text)}", text))


def is_no_card(text: str) -> bool:
    """Whether a toolkit's list attaches none."""
    return text.strip().lower() in ("", "none", "void")


def from_cdi(flag: str, devices: list[str]) -> GpuFlag | None:
    """Read devices of which some may be CDI names of GPUs. None if there are no such names."""
    pairs = [device.strip().partition("=") for device in devices if is_cdi_gpu(device)]
    if not pairs:
        return None
    read = from_list(flag, ",".join(name for _, _, name in pairs))._replace(cdi_kind=pairs[0][0])
    return _for_vendor(_CDI_KINDS.get(read.cdi_kind, NVIDIA), read)


def from_device(value: str) -> GpuFlag | None:
    """Read one --device. None unless it is the CDI name of a GPU."""
    return from_cdi(f"--device {quoted(value)}", [value])


def is_cdi_gpu(device: str) -> bool:
    kind, equals, _ = device.strip().partition("=")
    return bool(equals) and (kind in _CDI_KINDS or kind.endswith(f".{CDI_KIND}"))


def joined(words: list[str]) -> str:
    """Several flags as a message quotes them."""
    return " ".join(words[:4]) + " ..." * (len(words) > 4)


def csv_record(fields: list[str]) -> str:
    return ",".join(csv_field(field) if re.search('[,"]', field) else field for field in fields)


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _for_vendor(vendor: str, read: GpuFlag) -> GpuFlag:
    """Other toolkits than NVIDIA's number cards in their own order, so use the cards' CDI names."""
    prefix = "" if vendor == NVIDIA else f"{vendors.get(vendor).cdi_kind}="
    return read._replace(names=tuple(prefix + name for name in read.names), vendor=vendor)


def spelled_out(entry: str) -> list[str]:
    """Expand a range such as amd.com/gpu=0-3, which AMD's toolkit takes."""
    if not (found := re.fullmatch("(.+=)([0-9]{1,3})-([0-9]{1,3})", entry)):
        return [entry]
    return [f"{found[1]}{index}" for index in range(int(found[2]), int(found[3]) + 1)] or [entry]


def _is_count(text: str) -> bool:
    return bool(re.fullmatch("all|[+-]?[0-9]{1,9}", text.lower()))


def _counted(flag: str, text: str) -> GpuFlag:
    if not _is_count(text):
        raise Refusal(f"{flag} is malformed", _EXAMPLES)
    if text.lower() == "all" or int(text) < 0:
        return GpuFlag(flag)
    if int(text) == 0:
        raise Refusal(
            f"{flag} is a count of none, not the first GPU",
            "Write --gpus device=0 for that GPU, or --gpus 1 for any one.\n"
            "For none, leave this flag out and give gpuwrap -n 0.",
        )
    return GpuFlag(flag, int(text))
