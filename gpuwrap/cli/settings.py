"""Gather the settings of one call from config files, variables and options."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.gpus import pool
from gpuwrap.gpus.pool import PoolChoice
from gpuwrap.ledger import folder
from gpuwrap.runtimes import pass_env
from gpuwrap.runtimes.pass_env import OURS
from gpuwrap.settings import config, request, units
from gpuwrap.settings.options import OFF, TABLE, Entry, is_true
from gpuwrap.settings.values import Settings


class Mention(NamedTuple):
    """A value for one option. `origin` says where it was given: `-n`, or `gpus in FILE`."""

    entry: Entry
    text: str
    origin: str


def _parse_tolerance(text: str, origin: str) -> int | None:
    if (word := text.strip().lower()) == "0":
        return 0
    return None if word in OFF else units.parse_size(text, origin)


def _parse_status(text: str, origin: str) -> int:
    if text.strip() not in map(str, range(1, 256)):
        raise Refusal(f"{origin}: {quoted(text)} is not an exit status from 1 to 255")
    return int(text)


_PARSERS: dict[str, Callable[[str, str], object]] = {
    "request": request.parse_count,
    "pool": PoolChoice,
    "memory": units.parse_size,
    "models": request.parse_models,
    "capability": request.parse_capability,
    "cuda": request.parse_cuda_version,
    "tolerance": _parse_tolerance,
    "timeout": units.parse_duration,
    "timeout_status": _parse_status,
    "time": request.parse_time,
    "name": request.parse_name,
    "priority": request.parse_priority,
}
_SETTINGS = [entry for entry in TABLE if entry.variable]
# Variables that a container may be given, though they set no option: a gpuwrap inside reads them.
_NOT_OPTIONS = *OURS, "GPUWRAP_STATE_DIR", "GPUWRAP_TASK"


def gather(
    given: list[Option],
    environment: dict[str, str],
    carried: Mapping[str, str] | None = None,
    *,
    shim: Mapping[str, str] | None = None,
    task: Mapping[str, str] | None = None,
) -> Settings:
    """Each source is applied in turn, the weakest first. docs/usage.md gives the precedence.

    `shim` has the options that a shim was written with, `task` an engine's request for one task,
    and `carried` the container's own `-e` options. All three are in the form of variables.
    """
    _refuse_unknown(carried or {})
    system = config.read(config.SYSTEM)
    # Where Slurm has given this job a shard, other jobs' processes on its card are expected.
    found: dict[str, Any] = {"tolerance": None} if "SLURM_SHARDS_ON_NODE" in environment else {}
    _apply([*_configured(system, environment), *_variables(shim or {}, "the shim's ")], found)
    found["fallback"] = found.pop("request", request.DEFAULT)
    _apply(explicit(given, environment), found)
    asked = _variables(task or {}, "the task's ")
    _apply([m for m in asked if not (found.get("ignore_type") and m.entry.name == "model")], found)
    _apply(_variables(carried or {}, "-e "), found)
    return Settings(environment, config.policy(system), **found)


def explicit(given: list[Option], environment: dict[str, str]) -> list[Mention]:
    """The caller's variables, and then its options, which override them."""
    entries = {entry.name: entry for entry in TABLE}
    options = [(entries[option.name], option.value) for option in given]
    return [
        *_variables(environment, ""),
        *(Mention(e, text, f"-{e.letter}" if e.letter else f"--{e.name}") for e, text in options),
    ]


def strongest(mentions: list[Mention]) -> dict[str, Mention]:
    """The mentions that no later one overrides, by their option's name."""
    counting: dict[str, Mention] = {}
    for entry, text, origin in mentions:
        old = counting.get(entry.name)
        if entry.setting == "patterns" and old:
            counting[entry.name] = Mention(entry, f"{old.text},{text}", f"{old.origin}, {origin}")
            continue
        if entry.value or is_true(text, origin):  # So --timeout also overrides --no-wait.
            counting = {k: m for k, m in counting.items() if m.entry.setting != entry.setting}
        counting[entry.name] = Mention(entry, text, origin)
    return counting


def effective(given: list[Option], environment: dict[str, str]) -> list[tuple[str, str, str]]:
    """Each setting's key, value and origin. One that nothing sets has an empty value."""
    system = config.read(config.SYSTEM)
    counting = strongest([*_configured(system, environment), *explicit(given, environment)])
    rows = [
        (entry.key, mention.text.strip(), mention.origin)
        if (mention := counting.get(entry.name))
        else (entry.key, "", "default")
        for entry in _SETTINGS
    ]
    policy = [
        (key, system.get(key, "").rstrip(","), config.SYSTEM if key in system else "default")
        for key in config.POLICY_KEYS
    ]
    return [*rows, ("state_dir", *folder.chosen(environment)), *policy]


def _apply(mentions: Iterable[Mention], found: dict[str, Any]) -> None:
    for entry, text, origin in mentions:
        if entry.setting == "patterns":
            found["patterns"] = found.get("patterns", ()) + pass_env.parse(text, origin)
        elif entry.value:
            found[entry.setting] = _PARSERS[entry.setting](text, origin)
        elif is_true(text, origin):
            found[entry.setting] = entry.means
        elif found.get(entry.setting) == entry.means:
            del found[entry.setting]


def _configured(system: dict[str, str], environment: dict[str, str]) -> Iterator[Mention]:
    entries = {entry.key: entry for entry in _SETTINGS}
    own = config.user_file(environment)
    for path, values in (config.SYSTEM, system), (own, config.read(own)):
        for key, text in values.items():
            if key not in entries and not (path == config.SYSTEM and key in config.SYSTEM_ONLY):
                raise _unknown_key(key, path)
            # A file's pool only replaces the default. It must not widen what the parent allows.
            overruled = key == "pool" and pool.is_restricted(environment)
            if key in entries and text.strip() and not overruled:
                yield Mention(entries[key], text, config.origin(key, path))


def _variables(variables: Mapping[str, str], prefix: str) -> Iterator[Mention]:
    for entry in _SETTINGS:
        if (text := variables.get(entry.variable, "")).strip():
            yield Mention(entry, text, prefix + entry.variable)


def _unknown_key(key: str, path: str) -> Refusal:
    from difflib import get_close_matches

    if key in config.SYSTEM_ONLY:
        return Refusal(f"{path} cannot set {key}", f"It is for all users, in {config.SYSTEM}.")
    keys = [*(entry.key for entry in _SETTINGS), *config.SYSTEM_ONLY]
    close = get_close_matches(key[:60], keys, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"There are {', '.join(keys)}."
    return Refusal(f"unknown key {quoted(key)} in {path}", hint)


def _refuse_unknown(carried: Mapping[str, str]) -> None:
    """Otherwise a mistyped `-e GPUWRAP_GPU=2` would silently get the default request."""
    known = [entry.variable for entry in _SETTINGS]
    for name in carried:
        if name.startswith("GPUWRAP_") and name not in (*known, *_NOT_OPTIONS):
            raise Refusal(f"unknown setting -e {quoted(name)}", f"There are {', '.join(known)}.")
