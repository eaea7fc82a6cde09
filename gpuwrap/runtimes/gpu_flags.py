"""The values with which a command line asks for GPUs: --gpus, CDI names and lists of cards."""

import csv
import re
from itertools import islice
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.devices import visibility
from gpuwrap.devices.model import AMD, NVIDIA
from gpuwrap.errors import Refusal
from gpuwrap.request import Request

CDI_KIND = "nvidia.com/gpu"
_AMD_KIND = "amd.com/gpu"
_EXAMPLES = "Write --gpus all, --gpus 2 for a count, or --gpus '\"device=0,2\"' for those GPUs."


class Wish(NamedTuple):
    """What one flag asks for. With neither a count nor names, it asks for all."""

    flag: str
    size: int | None = None
    names: tuple[str, ...] = ()
    vendor: str = ""
    cdi_kind: str = ""
    settings: tuple[str, ...] = ()
    """Fields of --gpus that choose no card, such as its capabilities."""


def from_gpus(value: str, *, bare_list_names_cards: bool = False) -> Wish:
    """Read --gpus, which is one CSV record. Podman also takes a plain list of cards there."""
    flag = f"--gpus {value if value.isalnum() and len(value) < 10 else quoted(value)}"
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

    count, names = keyed.pop("count", None), keyed.pop("device", None)
    if names is None:
        wish = _counted(flag, "1" if count is None else count)
    elif count is None and (listed := names.replace('"', "").strip(" ,")):
        wish = from_cdi(flag, listed.split(",")) or from_list(flag, listed)
    else:
        raise Refusal(f"{flag} is malformed", _EXAMPLES)
    if keyed.get("driver") == "amd":
        return wish if wish.vendor else _for_amd(wish)
    return wish._replace(settings=tuple(f"{key}={text}" for key, text in keyed.items()))


def from_list(flag: str, text: str) -> Wish:
    names = visibility.entries(text)
    return Wish(flag, names=() if "all" in map(str.lower, names) else tuple(names))


def from_variable(name: str, text: str) -> Wish | None:
    """Read the list of NVIDIA's or of AMD's container toolkit."""
    if text.strip().lower() in ("", "none", "void"):
        return None
    wish = from_list(f"{name}={quoted(text)}", text)
    return _for_amd(wish) if name.startswith(AMD) else wish._replace(vendor=NVIDIA)


def from_cdi(flag: str, devices: list[str]) -> Wish | None:
    """Read devices of which some may be CDI names of GPUs. None if there are no such names."""
    pairs = [device.strip().partition("=") for device in devices if is_cdi_gpu(device)]
    if not pairs:
        return None
    wish = from_list(flag, ",".join(name for _, _, name in pairs))._replace(cdi_kind=pairs[0][0])
    return _for_amd(wish) if wish.cdi_kind == _AMD_KIND else wish._replace(vendor=NVIDIA)


def is_cdi_gpu(device: str) -> bool:
    kind, equals, _ = device.strip().partition("=")
    return bool(equals) and (kind in (CDI_KIND, _AMD_KIND) or kind.endswith(f".{CDI_KIND}"))


def combine(wishes: list[Wish]) -> tuple[Request | None, str]:
    """The request that a command's flags make together, or else the flag that asks for all."""
    named = [wish for wish in wishes if wish.names]
    counted = [wish for wish in wishes if wish.size]
    if named and counted:
        raise Refusal(
            f"{counted[0].flag} gives a count, but {named[0].flag} names GPUs", "Keep one of them."
        )
    if named:
        listed = (name for wish in named for entry in wish.names for name in _spelled_out(entry))
        names = tuple(islice(listed, visibility.MOST_ENTRIES + 1))  # Enough to be refused.
        origin = " ".join(wish.flag for wish in named[:4]) + " ..." * (len(named) > 4)
        return Request(origin, share=None, named=names), ""
    if counted:
        return Request(counted[-1].flag, counted[-1].size), ""
    return None, wishes[0].flag if wishes else ""


def csv_record(fields: list[str]) -> str:
    return ",".join(csv_field(field) if re.search('[,"]', field) else field for field in fields)


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _for_amd(wish: Wish) -> Wish:
    """AMD's toolkit numbers cards in an order of its own, which discovery knows by CDI name."""
    return wish._replace(names=tuple(f"{_AMD_KIND}={name}" for name in wish.names), vendor=AMD)


def _spelled_out(entry: str) -> list[str]:
    """That toolkit also takes ranges."""
    found = re.fullmatch(f"{_AMD_KIND}=([0-9]{{1,3}})-([0-9]{{1,3}})", entry)
    indices = range(int(found[1]), int(found[2]) + 1) if found else ()
    return [f"{_AMD_KIND}={index}" for index in indices] or [entry]


def _is_count(text: str) -> bool:
    return bool(re.fullmatch("all|[+-]?[0-9]{1,9}", text.lower()))


def _counted(flag: str, text: str) -> Wish:
    if not _is_count(text):
        raise Refusal(f"{flag} is malformed", _EXAMPLES)
    if text.lower() == "all" or int(text) < 0:
        return Wish(flag)
    if int(text) == 0:
        raise Refusal(
            f"{flag} is a count of none, not the first GPU",
            "Write --gpus device=0 for that GPU, or --gpus 1 for any one.",
            "For none, leave this flag out and give gpuwrap -n 0.",
        )
    return Wish(flag, int(text))
