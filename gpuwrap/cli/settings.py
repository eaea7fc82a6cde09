"""Gather the settings of one call from the places that can give them."""

from collections.abc import Callable, Iterator
from typing import Any

from gpuwrap import request, units
from gpuwrap.cli.options import TABLE, Entry
from gpuwrap.console import quoted
from gpuwrap.devices.pool import PoolChoice
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.launch import Settings
from gpuwrap.runtimes import whitelist
from gpuwrap.runtimes.grant import OURS


def _parse_tolerance(text: str, origin: str) -> int | None:
    word = text.strip().lower()
    if word == "0":
        return 0
    return None if _TRUTH.get(word) is False else units.parse_size(text, origin)


_PARSERS: dict[str, Callable[[str, str], object]] = {
    "request": request.parse_count,
    "pool": PoolChoice,
    "memory": units.parse_size,
    "models": request.parse_models,
    "capability": request.parse_capability,
    "cuda": request.parse_cuda_version,
    "tolerance": _parse_tolerance,
    "timeout": units.parse_duration,
}
_TRUTH = {
    **dict.fromkeys(["1", "on", "t", "true", "y", "yes"], True),
    **dict.fromkeys(["0", "off", "f", "false", "n", "no"], False),
}
# Meant for a gpuwrap inside the container.
_NOT_OPTIONS = *OURS, "GPUWRAP_STATE_DIR"

_Mention = tuple[Entry, str, str]
"""An option, its text, and how the user wrote its name."""


def gather(
    given: list[Option], environment: dict[str, str], carried: dict[str, str] | None = None
) -> Settings:
    """Weakest first: variables, gpuwrap's options, and variables `carried` by the container's."""
    carried = carried or {}
    _refuse_unknown(carried)
    # Where Slurm has given this job a shard, other jobs' processes on its card are in order.
    found: dict[str, Any] = {"tolerance": None} if "SLURM_SHARDS_ON_NODE" in environment else {}
    mentions = [*_variables(environment, ""), *_options(given), *_variables(carried, "-e ")]
    for entry, text, origin in mentions:
        if entry.setting == "patterns":
            found["patterns"] = found.get("patterns", ()) + whitelist.parse(text, origin)
        elif entry.value:
            found[entry.setting] = _PARSERS[entry.setting](text, origin)
        elif _is_true(text, origin):
            found[entry.setting] = entry.means
        elif found.get(entry.setting) == entry.means:
            del found[entry.setting]
    return Settings(**found)


def _options(given: list[Option]) -> Iterator[_Mention]:
    entries = {entry.name: entry for entry in TABLE}
    for option in given:
        entry = entries[option.name]
        yield entry, option.value, f"-{entry.letter}" if entry.letter else f"--{entry.name}"


def _variables(variables: dict[str, str], prefix: str) -> Iterator[_Mention]:
    for entry in TABLE:
        if entry.variable and (text := variables.get(entry.variable, "")).strip():
            yield entry, text, prefix + entry.variable


def _is_true(text: str, origin: str) -> bool:
    if (truth := _TRUTH.get(text.strip().lower())) is None:
        raise Refusal(f"{origin}: {quoted(text)} is neither true nor false", "Give 1 or 0.")
    return truth


def _refuse_unknown(carried: dict[str, str]) -> None:
    """A mistyped request would otherwise get the default one in silence."""
    known = [entry.variable for entry in TABLE if entry.variable]
    for name in carried:
        if name.startswith("GPUWRAP_") and name not in (*known, *_NOT_OPTIONS):
            raise Refusal(f"unknown setting -e {quoted(name)}", f"There are {', '.join(known)}.")
