"""What a shim stores, and its form in the script: NAME=VALUE words, which later releases read."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpuwrap.gpus import schedulers
from gpuwrap.settings.values import PoolChoice

JOB_SOCKET = "docker-socket"
"""In place of a program's name, this starts the server of a job's private socket."""

_STATE_DIR = "GPUWRAP_STATE_DIR"
_LIST_PREFIX = "list."


class StoredPool(NamedTuple):
    uuids: str
    source: str = ""
    remedy: str = ""
    """For messages: where the pool came from, and how to widen it."""
    is_from_option: bool = False
    """Whether it was given with --pool, and not by a visibility variable."""
    lists: Mapping[str, str] = MappingProxyType({})
    """The visibility variables that gave it."""


class Shim(NamedTuple):
    options: Mapping[str, str] = MappingProxyType({})
    """The options that it was written with, as GPUWRAP_* variables."""
    state_dir: str = ""
    host_and_job: str = ""
    """Where it was written. Its pool applies only there."""
    pool: StoredPool | None = None
    notices: str = ""
    """Under `pipeline`: the file whose lines appear on the engine's terminal."""
    borrows: bool = False
    """Under `exec`: containers use the cards of the job that starts them."""
    real: str = ""
    """The program's path, for callers whose PATH lacks it."""

    def pool_for(self, environment: dict[str, str]) -> PoolChoice | None:
        """The stored pool, if this call is on its host, in its job and during its run."""
        is_over = self.notices and not os.path.exists(self.notices)
        if not self.pool or self.host_and_job != host_and_job(environment) or is_over:
            return None
        source = self.pool.source
        if source and not self.notices:
            source += ", as it was when `gpuwrap shim` ran"
        text = self.pool.uuids or ","  # A list with no entries.
        return PoolChoice(text, "the shim's GPUWRAP_POOL", source, self.pool.remedy)

    def words(self) -> list[str]:
        values = {
            _STATE_DIR: self.state_dir,
            "place": self.host_and_job,
            "notices": self.notices,
            "borrows": "1" if self.borrows else "",
            "real": self.real,
        }
        if pool := self.pool:
            values |= {"source": pool.source, "remedy": pool.remedy}
            values |= {"pool_option": "1" if pool.is_from_option else ""}
            values |= {_LIST_PREFIX + name: text for name, text in pool.lists.items()}
        words = [f"{name}={text}" for name, text in (dict(self.options) | values).items() if text]
        return [*words, f"pool={pool.uuids}"] if pool else words


def parse(words: list[str]) -> Shim:
    values = {name: text for name, _, text in (word.partition("=") for word in words)}
    pool = None
    if "pool" in values:
        lists = {name: text for name, text in values.items() if name.startswith(_LIST_PREFIX)}
        pool = StoredPool(
            uuids=values["pool"],
            source=values.get("source", ""),
            remedy=values.get("remedy", ""),
            is_from_option="pool_option" in values,
            lists={name.removeprefix(_LIST_PREFIX): text for name, text in lists.items()},
        )
    state_dir = values.pop(_STATE_DIR, "")
    return Shim(
        options={name: text for name, text in values.items() if name.startswith("GPUWRAP_")},
        state_dir=state_dir,
        host_and_job=values.get("place", ""),
        pool=pool,
        notices=values.get("notices", ""),
        borrows="borrows" in values,
        real=values.get("real", ""),
    )


def host_and_job(environment: dict[str, str]) -> str:
    """This host's name, and the scheduler's job if there is one."""
    return f"{os.uname().nodename} {schedulers.job(environment)}".strip()
