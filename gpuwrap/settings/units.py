"""Durations, sizes and versions, as people write them and as messages show them."""

import re

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal

MIB, GIB = 1 << 20, 1 << 30

YEAR = 366 * 86400
Version = tuple[int, int]

NUMBER = r"[0-9]{1,9}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}"

_SECONDS = {
    unit: seconds
    for seconds, units in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for unit in units.split()
}


def scale(number: str, unit: int) -> int:
    """A decimal `number` times `unit`, rounded down. With floats, 0.1 would not be exact."""
    whole, _, decimals = number.partition(".")
    return int(whole + decimals) * unit // int(10 ** len(decimals))


def parse_duration(text: str, origin: str) -> float:
    """Seconds, from `90`, `1.5h`, `1h 30m`, or Slurm's `1:30:00` and `2-12:00:00`."""
    word = text.strip().lower()
    if re.fullmatch(NUMBER, word):
        return float(word)
    if clock := re.fullmatch("(?:([0-9]{1,4})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", word):
        word = "{}d{}h{}m{}s".format(*clock.groups("0"))
    part = rf"({NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(part, word) if re.fullmatch(f"(?:{part})+", word) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise Refusal(
            f"{origin}: {quoted(text)} is not a duration",
            "Give seconds, or a number with a unit: 90, 30s, 10m, 1h30m, 2d, 1:30:00.",
        )
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_size(text: str, origin: str) -> int:
    """Bytes. Every unit is binary, as in Docker, Slurm, Nextflow and the names of cards."""
    found = re.fullmatch(rf"({NUMBER})[\s.]*([kmgt])i?b?", text.strip().lower())
    if not found or (size := scale(found[1], 1024 << 10 * "kmgt".index(found[2]))) < MIB:
        raise Refusal(
            f"{origin}: {quoted(text)} is not a size of 1M or more",
            "Give a number with a unit: 20G, 20GiB, 1.5 GB, 512m.",
        )
    return size


def parse_version(text: str) -> Version | None:
    """Read `12`, `12.2` or `12.2.1`. A third number is dropped."""
    found = re.fullmatch(r"[vV]?([0-9]{1,2})(?:\.([0-9]{1,2})(?:\.[0-9]{1,4})?)?", text.strip())
    return (int(found[1]), int(found[2] or 0)) if found else None


def show_size(size: int) -> str:
    return f"{round(size / GIB, 1):g} GiB" if size >= GIB else f"{size // MIB} MiB"


def show_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
