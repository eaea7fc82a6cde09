"""The config files: the administrator's, and each user's own."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.settings.units import parse_duration

SYSTEM = "/etc/gpuwrap.toml"
POLICY_KEYS = "policy.max_gpus_per_user", "policy.max_reservation", "policy.drainers"
SYSTEM_ONLY = "state_dir", *POLICY_KEYS
_LARGEST = 1 << 16
_MOST_DOTS = 200  # A dotted key costs tomllib the square of its length in memory.


class Policy(NamedTuple):
    """The administrator's limits. None is no limit."""

    max_gpus_per_user: int | None = None
    max_reservation: float | None = None
    drainers: tuple[str, ...] | None = None
    """Who may drain and resume cards, beside root: users, and groups with an @ in front."""


def user_file(environment: dict[str, str]) -> str:
    folder = environment.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.join(environment.get("HOME") or os.path.expanduser("~"), ".config")
    return os.path.join(folder, "gpuwrap", "config.toml")


def read(path: str) -> dict[str, str]:
    """A file's values by key, as they would be typed in an option. A missing file is empty."""
    if not os.path.exists(path):
        return {}
    import tomllib

    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST:
            raise ValueError(f"it is not a file of at most {_LARGEST >> 10} KiB")
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
        if any(line.count(".") > _MOST_DOTS for line in text.split("\n")):
            raise ValueError(f"a line has more than {_MOST_DOTS} dots")
        # Floats are kept as text, or CUDA 12.10 would become 12.1.
        entries = list(_flatten(tomllib.loads(text, parse_float=str), ""))
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise Refusal(f"cannot read {path}: it is not UTF-8 text", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        example = 'It is TOML, with lines such as: timeout = "10m"'
        raise Refusal(f"cannot read {path}: {error}", example) from None

    values: dict[str, str] = {}
    for key, value in entries:
        if key in values:
            raise Refusal(f"{path} sets {quoted(key)} twice", "Keep one.")
        values[key] = _text(value, origin(key, path))
    return values


def state_dir() -> str | None:
    """The system file's state_dir, if it has one, even where a typo makes the file invalid.

    No launch gets past such a typo, but `status` and `docker stop` must still find the jobs.
    """
    try:
        return read(SYSTEM).get("state_dir")
    except Refusal:
        if not os.path.isfile(SYSTEM) or not os.access(SYSTEM, os.R_OK):
            raise
        with open(SYSTEM, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LARGEST).replace("\0", "")  # UTF-16 has those between the letters.
        lines = re.findall(r"(?im)^[^#\n]*state[-_]dir(.*)", text)
        if not lines:
            return None
        path = re.fullmatch(r"""["'\s:=]*(/[^"'#]*)["']?\s*(#.*)?""", lines[0])
        if not path or len(set(lines)) > 1:  # Another folder would show the wrong jobs.
            raise
        return path[1]


def origin(key: str, path: str) -> str:
    return f"{key} in {path}"


def policy(system: dict[str, str]) -> Policy:
    """Read the [policy] table from the values of the system's file."""
    quota, longest, drainers = POLICY_KEYS
    return Policy(
        _parse_quota(system[quota], origin(quota, SYSTEM)) if quota in system else None,
        parse_duration(system[longest], origin(longest, SYSTEM)) if longest in system else None,
        tuple(system[drainers].replace(",", " ").split()) if drainers in system else None,
    )


def _flatten(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        key = prefix + name.strip().lower().replace("-", "_")
        if isinstance(value, dict):
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


def _text(value: object, origin: str) -> str:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int) for item in items):
        raise Refusal(f"{origin} is not a string, a number, true, false or a list of those")
    text = ",".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items)
    # A list of one keeps a comma: for compute_capability, `8.0,` is exact and `8.0` a minimum.
    return f"{text}," if isinstance(value, list) and len(value) == 1 else text


def _parse_quota(text: str, origin: str) -> int:
    word = text.strip()
    if not (word.isascii() and word.isdigit() and len(word) < 7 and int(word)):
        raise Refusal(f"{origin}: {quoted(text)} is not a number of GPUs", "Give one such as 4.")
    return int(word)
