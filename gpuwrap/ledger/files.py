"""The names of the files in the state folder. No other module builds or takes apart one."""

import os
import re
from enum import StrEnum
from typing import NamedTuple
from zlib import crc32

LOCK = "lock"
HISTORY = "history.jsonl"
TIES = "ties.json"
CRASH = "keeper.crash"
ESTIMATES = "estimates.json"
STANDINGS = "standings.json"


class Kind(StrEnum):
    """The part of a file's name after its id. docs/development.md says what each holds."""

    LEASE = "lease"
    ENDED = "ended"
    WAITER = "wait"
    CANCELLED = "cancel"
    DRAIN = "drain"
    DRAFT = "draft"
    STRAY = "stray"
    KEEPER_FIFO = "keeper"
    WAITER_FIFO = "bell"
    PARENT_FIFO = "job"
    NAME_FIFO = "name"


class File(NamedTuple):
    name: str
    id: str
    kind: Kind
    digest: str
    """For a NAME_FIFO, the digest of the name by which its launch can be cancelled."""


_KINDS = {kind.value: kind for kind in Kind}
_WITH_ID = re.compile(r"([0-9a-f]{16})\.([a-z]+)(?:-([0-9a-f]{16}))?")
_OLD_HISTORY = re.compile(r"history\.([0-9]{1,18})\.jsonl")
_MEASUREMENTS = re.compile(r"[0-9a-f]{8}\.use")
_CARD_CACHE = re.compile(r"[0-9a-f]{8}\.cards")


def name(job_id: str, kind: Kind) -> str:
    return f"{job_id}.{kind}"


def parse(names: list[str]) -> list[File]:
    """Take apart the names that have an id. Names that gpuwrap never gives are left out."""
    found = []
    for match in filter(None, map(_WITH_ID.fullmatch, names)):
        file_id, ending, digest = match.groups("")
        kind = _KINDS.get(ending)
        if kind and bool(digest) == (kind is Kind.NAME_FIFO):
            found.append(File(match.string, file_id, kind, digest))
    return found


def ids(names: list[str], *kinds: Kind) -> set[str]:
    """The ids that have a file of one of these kinds."""
    return {file.id for file in parse(names) if file.kind in kinds}


def name_fifo(job_id: str, container_name: str) -> str:
    return f"{name(job_id, Kind.NAME_FIFO)}-{name_digest(container_name)}"


def name_digest(container_name: str) -> str:
    """Hash a name, since a command's arguments may be secret and everyone can list the folder."""
    return _digest(os.fsencode(f"{os.geteuid()} {container_name.lstrip('/')}"))


def drain(card: str, planned_for: int | None = None) -> str:
    """The UUID is hashed, since that of a MIG slice may have slashes in it."""
    key = card if planned_for is None else [card, planned_for]
    return name(_digest(ascii(key).encode()), Kind.DRAIN)


def old_history(number: int) -> str:
    return f"history.{number}.jsonl"


def old_histories(names: list[str]) -> list[tuple[int, str]]:
    """The number and name of each history file but the current one, oldest first."""
    matches = filter(None, map(_OLD_HISTORY.fullmatch, names))
    return sorted((int(match[1]), match.string) for match in matches)


def card_cache(checksum: int) -> str:
    return f"{checksum:08x}.cards"


def card_caches(names: list[str]) -> list[str]:
    return list(filter(_CARD_CACHE.fullmatch, names))


def measurements(card: str) -> str:
    return f"{_checksum(card)}.use"


def all_measurements(names: list[str]) -> list[str]:
    return list(filter(_MEASUREMENTS.fullmatch, names))


def sampler_fifo(card: str) -> str:
    return f"{_checksum(card)}.sampler"


def trial(checksum: int) -> str:
    return f"{checksum:08x}.trial"


def long_lived(names: list[str]) -> list[str]:
    """The files that may go unchanged for weeks, and must not be cleaned away."""
    fixed = [each for each in names if each in (LOCK, HISTORY) or _OLD_HISTORY.fullmatch(each)]
    return fixed + [file.name for file in parse(names) if file.kind in (Kind.LEASE, Kind.DRAIN)]


def _checksum(card: str) -> str:
    return f"{crc32(ascii(card).encode()):08x}"


def _digest(data: bytes) -> str:
    from hashlib import sha256  # Slow to import, and most launches have no use for it.

    return sha256(data).hexdigest()[:16]
