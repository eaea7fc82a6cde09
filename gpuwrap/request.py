"""What a launch asks for, and how people write it."""

import re
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal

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
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+"


class Request(NamedTuple):
    origin: str
    """The user's own words for it, to quote in messages."""
    size: int | None = 1
    """None asks for the whole pool."""
    named: tuple[str, ...] = ()
    """Particular cards, as the command spelled them. They replace the count."""


DEFAULT = Request("the default of one GPU")


def parse_count(text: str, origin: str) -> Request:
    word = text.strip().lower()
    if word == "all":
        return Request(f"{origin} all", None)
    if re.fullmatch(r"\+?[0-9]{1,9}", word):
        return Request(f"{origin} {word}", int(word))
    hint = "Give a whole number such as 2, or all, or 0 to run without a GPU."
    if "," in word:
        hint += " To choose among particular GPUs, use --pool."
    raise Refusal(f"{origin}: {quoted(text)} is not a number of GPUs", hint)


def parse_duration(text: str, origin: str) -> float:
    """Seconds, from `90`, `1.5h` or `1h 30m`."""
    word = text.strip().lower()
    if re.fullmatch(_NUMBER, word):
        return float(word)
    part = rf"({_NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(part, word) if re.fullmatch(f"(?:{part})+", word) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise Refusal(
            f"{origin}: {quoted(text)} is not a duration",
            "Give seconds, or a number with a unit: 90, 30s, 10m, 1h30m, 2d.",
        )
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)
