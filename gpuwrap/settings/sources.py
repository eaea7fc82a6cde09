"""Where a call's settings come from: config files, a shim, variables and options.

Each value is parsed once, into a `Choice`. docs/usage.md gives the precedence.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gpuwrap.console import quoted, say
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option, last
from gpuwrap.settings import config, request, units
from gpuwrap.settings.options import CONDITIONS, OFF, REQUESTING, TABLE, Entry, is_true
from gpuwrap.settings.values import PoolChoice, Settings

TASK_VARIABLE = "GPUWRAP_TASK"
PIPELINE_LIST = "GPUWRAP_PIPELINE_LIST"
"""A copy of the list of cards that `pipeline` has put in CUDA_VISIBLE_DEVICES or its like."""

_ENTRIES = {entry.name: entry for entry in TABLE if entry.variable}
_MOST_JOBS = 1000
_LISTS = "patterns", "after", "after_any"
"""The settings whose values add up."""
_NOT_PASSED_ON = "dry-run", *CONDITIONS
# A container may be given these, though they set no option: a gpuwrap inside it reads them.
OTHER_VARIABLES = (
    *(
        "GPUWRAP_COUNT",
        "GPUWRAP_GRANTED",
        "GPUWRAP_JOB",
        "GPUWRAP_LEASE",
        "GPUWRAP_LIMITS",
        "GPUWRAP_SHARE",
    ),
    *("GPUWRAP_OUTER", "GPUWRAP_STATE_DIR", "GPUWRAP_WAITS", PIPELINE_LIST, TASK_VARIABLE),
)


class Choice(NamedTuple):
    """The value that one source gives one option."""

    entry: Entry
    value: object
    """For a switch, whether it is on."""
    text: str
    """As it was written, for a shim to store and for `doctor` to show."""
    origin: str
    """Where it was given: `-n`, or `gpus in FILE`."""


class Sources:
    """Nothing is read before its first use: a typo must not stop a launch that needs no card."""

    def __init__(
        self,
        environment: dict[str, str],
        options: Sequence[Option] = (),
        *,
        shim_options: Mapping[str, str] | None = None,
        shim_pool: PoolChoice | None = None,
    ) -> None:
        self.environment = environment
        self._options = options
        self._shim_options = shim_options or {}
        self._shim_pool = shim_pool

    @cached_property
    def system(self) -> dict[str, str]:
        """The administrator's config file."""
        return config.read(config.SYSTEM)

    @cached_property
    def defaults(self) -> list[Choice]:
        """What the config files and the shim choose. A command's own GPU flags override it."""
        return self._defaults(self.system, config.read(config.user_file(self.environment)))

    def _defaults(self, system: dict[str, str], own: dict[str, str]) -> list[Choice]:
        choices = [
            *_from_file(config.SYSTEM, system),
            *_from_file(config.user_file(self.environment), own),
            *from_variables(self._shim_options, "the shim's "),
        ]
        if pool := self._shim_pool:
            choices.append(Choice(_ENTRIES["pool"], pool, pool.text, pool.origin))
        return choices

    @cached_property
    def explicit(self) -> list[Choice]:
        """What the caller's variables choose, and then its options."""
        choices = from_variables(self.environment, "")
        if is_true(last(list(self._options), "detach") or "0", "--detach"):
            # A config file's timeout is for someone who watches, and can try again.
            choices.insert(0, _parse(_ENTRIES["timeout"], "never", "--detach"))
        for option in self._options:
            if entry := _ENTRIES.get(option.name):
                flag = f"-{entry.letter}" if entry.letter else f"--{entry.name}"
                choices.append(_parse(entry, option.value, flag))
        return choices

    @property
    def has_request(self) -> bool:
        """Whether the caller's own options or variables ask for cards."""
        return self.is_typed(*REQUESTING) or has_request(self.environment)

    def is_typed(self, *names: str) -> bool:
        """Whether one of these options is on the command line."""
        return any(option.name in names for option in self._options)

    @property
    def is_dry_run(self) -> bool:
        """For a command that no mistake in another setting may hold up, such as `docker stop`."""
        try:
            return self.lenient_settings().dry_run
        except Refusal:
            if self.is_typed("dry-run") or self.environment.get(_ENTRIES["dry-run"].variable):
                raise
            return False

    def with_variables(self, variables: Mapping[str, str]) -> "Sources":
        """These sources for a caller that has further variables."""
        other = Sources(self.environment | dict(variables), self._options)
        other.system, other.defaults = self.system, self.defaults
        return other

    def for_services(self, *, as_defaults: bool) -> "Sources":
        """These sources for each container of a project, whose dry run is the project's own affair.

        With `as_defaults`, the explicit choices give way to a container's own GPU flags.
        """
        moved = {each.entry.variable for each in self.explicit} if as_defaults else set()
        moved.update(_ENTRIES[name].variable for name in _NOT_PASSED_ON)
        other = Sources(
            {name: text for name, text in self.environment.items() if name not in moved}
        )
        choices = [*self.defaults, *self.explicit] if as_defaults else self.defaults
        other.system = self.system
        other.defaults = [each for each in choices if each.entry.name not in _NOT_PASSED_ON]
        return other

    def to_store(self) -> dict[str, str]:
        """The explicit choices as GPUWRAP_* variables, which is how a shim stores them."""
        return {
            each.entry.variable: each.text
            for each in strongest(self.explicit).values()
            if each.entry.name not in _NOT_PASSED_ON
        }

    def settings(self, task: Iterable[Choice] = (), container: Iterable[Choice] = ()) -> Settings:
        """Apply each source in turn, the weakest first.

        `task` is an engine's request for one task, and `container` the container's own `-e`.
        """
        fields: dict[str, Any] = {}
        if "SLURM_SHARDS_ON_NODE" in self.environment:  # Other jobs are expected on a shard's card.
            fields["tolerance"] = None
        _apply(self.defaults, fields)
        fields["fallback"] = fields.pop("request", request.DEFAULT)
        _apply(self.explicit, fields)
        if fields.get("ignore_type"):
            task = [choice for choice in task if choice.entry.name != "model"]
        _apply([*task, *container], fields)
        return Settings(self.environment, config.policy(self.system), **fields)

    def lenient_settings(self) -> Settings:
        """The settings without the mistakes in config files, of which one line names the first.

        This is for commands that launch nothing, and that are needed most when something is wrong.
        """
        own_file = config.user_file(self.environment)
        system, system_faults = _sound_values(config.SYSTEM)
        own, own_faults = _sound_values(own_file)
        if faults := [*system_faults, *own_faults]:
            say(f"launches are refused until this is corrected: {faults[0].fault}")
        other = Sources(self.environment, self._options)
        other.system = system
        other.defaults = self._defaults(system, own)
        return other.settings()


def from_variables(variables: Mapping[str, str], origin_prefix: str) -> list[Choice]:
    return [
        _parse(entry, variables[entry.variable], origin_prefix + entry.variable)
        for entry in _ENTRIES.values()
        if variables.get(entry.variable, "").strip()
    ]


def from_container(variables: Mapping[str, str]) -> list[Choice]:
    """Read a container's own variables. A typo such as `-e GPUWRAP_GPU=2` is refused."""
    known = [entry.variable for entry in _ENTRIES.values()]
    for name in variables:
        if name.startswith("GPUWRAP_") and name not in (*known, *OTHER_VARIABLES):
            raise Refusal(f"unknown setting -e {quoted(name)}", f"There are {', '.join(known)}.")
    return from_variables(variables, "-e ")


def has_request(variables: Mapping[str, str]) -> bool:
    """Whether one of these variables asks for cards, as GPUWRAP_GPUS and GPUWRAP_MODEL do."""
    return any(variables.get(_ENTRIES[name].variable, "").strip() for name in REQUESTING)


def strongest(choices: Iterable[Choice]) -> dict[str, Choice]:
    """The choices that no later one overrides, by their option's name."""
    found: dict[str, Choice] = {}
    for choice in choices:
        entry = choice.entry
        if entry.setting in _LISTS and (earlier := found.get(entry.name)):
            text, origin = f"{earlier.text},{choice.text}", f"{earlier.origin}, {choice.origin}"
            choice = _parse(entry, text, origin)  # noqa: PLW2901 (the values add up)
        elif entry.value or choice.value:  # So --timeout also overrides --no-wait.
            found = {name: c for name, c in found.items() if c.entry.setting != entry.setting}
        found[entry.name] = choice
    return found


def _apply(choices: Iterable[Choice], fields: dict[str, Any]) -> None:
    for entry, value, _, _ in choices:
        if entry.setting in _LISTS:
            fields[entry.setting] = fields.get(entry.setting, ()) + value
        elif entry.value:
            fields[entry.setting] = value
        elif value:
            fields[entry.setting] = entry.means
        elif fields.get(entry.setting) == entry.means:
            del fields[entry.setting]


def _from_file(path: str, values: dict[str, str]) -> list[Choice]:
    entries = {entry.key: entry for entry in _ENTRIES.values()}
    choices = []
    for key, text in values.items():
        if key not in entries and not (path == config.SYSTEM and key in config.SYSTEM_ONLY):
            raise _unknown_key(key, path)
        if key in entries and text.strip():
            choice = _parse(entries[key], text, config.origin(key, path))
            if key == "pool":
                choice = choice._replace(value=PoolChoice(text, choice.origin, from_config=True))
            choices.append(choice)
    return choices


def _sound_values(path: str) -> tuple[dict[str, str], list[Refusal]]:
    """The values in a config file that can be used, and what is wrong with the rest."""
    try:
        values = config.read(path)
    except Refusal as fault:
        return {}, [fault]
    sound, faults = {}, []
    for key, text in values.items():
        try:
            _from_file(path, {key: text})
            config.policy({key: text})
            sound[key] = text
        except Refusal as fault:
            faults.append(fault)
    return sound, faults


def _unknown_key(key: str, path: str) -> Refusal:
    from difflib import get_close_matches

    if key in config.SYSTEM_ONLY:
        return Refusal(f"{path} cannot set {key}", f"It is for all users, in {config.SYSTEM}.")
    keys = [*(entry.key for entry in _ENTRIES.values()), *config.SYSTEM_ONLY]
    close = get_close_matches(key[:60], keys, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"There are {', '.join(keys)}."
    return Refusal(f"unknown key {quoted(key)} in {path}", hint)


def _parse(entry: Entry, text: str, origin: str) -> Choice:
    parse = _PARSERS[entry.setting] if entry.value else is_true
    return Choice(entry, parse(text, origin), text, origin)


def _parse_tolerance(text: str, origin: str) -> int | None:
    word = text.strip().lower()
    if word == "0":
        return 0
    return None if word in OFF else units.parse_size(text, origin)


def _parse_memory(text: str, origin: str) -> int | str:
    if text.strip().lower() == "auto":
        return "auto"
    try:
        return units.parse_size(text, origin)
    except Refusal as refusal:
        refusal.suggest("Or give auto, for what earlier jobs of the same name have used.")
        raise


def _parse_limit(text: str, origin: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,5}", text.strip()):
        raise Refusal(f"{origin}: {quoted(text)} is not a number of jobs", "Give one such as 4.")
    return int(text)


def _parse_jobs(text: str, origin: str) -> tuple[str, ...]:
    jobs = tuple(request.parse_name(each, origin) for each in text.split(",") if each.strip())
    if not 0 < len(jobs) <= _MOST_JOBS:
        raise Refusal(
            f"{origin} takes from 1 to {_MOST_JOBS:,} jobs",
            "Give IDs or names, with commas between them. One name can stand for any number.",
        )
    return jobs


def _parse_timeout(text: str, origin: str) -> float:
    if text.strip().lower() == "never":
        return math.inf
    try:
        return units.parse_duration(text, origin)
    except Refusal as refusal:
        refusal.suggest("Or give never.")
        raise


def _parse_status(text: str, origin: str) -> int:
    if text.strip() not in map(str, range(1, 256)):
        raise Refusal(f"{origin}: {quoted(text)} is not an exit status from 1 to 255")
    return int(text)


def _parse_patterns(text: str, origin: str) -> tuple[str, ...]:
    patterns = tuple(text.replace(",", " ").split())
    if not patterns or not all(re.fullmatch(r"[\w*?!\[\]-]+", each) for each in patterns):
        # The text is not quoted back: NAME=secret is the likely mistake.
        raise Refusal(
            f"{origin} takes the names of variables, without values",
            "Give a name such as HF_TOKEN, or a pattern such as 'WANDB_*'.",
        )
    return patterns


_PARSERS: dict[str, Callable[[str, str], object]] = {
    "request": request.parse_count,
    "pool": PoolChoice,
    "memory": _parse_memory,
    "models": request.parse_models,
    "capability": request.parse_capability,
    "cuda": request.parse_cuda_version,
    "tolerance": _parse_tolerance,
    "timeout": _parse_timeout,
    "timeout_status": _parse_status,
    "time": request.parse_time,
    "name": request.parse_name,
    "priority": request.parse_priority,
    "patterns": _parse_patterns,
    "limit": _parse_limit,
    "after": _parse_jobs,
    "after_any": _parse_jobs,
}
