"""The ledger's records, and their form on disk.

They hold no arguments but a script's name, and no variable's value: those may be secrets, and
everyone reads these.
"""

import json
from functools import lru_cache
from types import UnionType
from typing import Any, NamedTuple, get_origin

from gpuwrap.ledger import files, work
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.work import Reservation, Work
from gpuwrap.placement.need import MOST_CARDS, MOST_PARTS, LeaseSummary, Need, WaiterSummary
from gpuwrap.runtimes.container import Container
from gpuwrap.settings.request import PRIORITIES, WHOLE, Share
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import Process

__all__ = ["Caller", "Drain", "Lease", "Place", "Waiter"]

FORMAT = 1

_NUMBERS, _SHARES = range(2**63), range(1, WHOLE + 1)
_RANGES = {
    "cards": _SHARES,
    "share": _SHARES,
    "shares": _SHARES,
    "pid": range(1, 2**31),
    "priority": range(len(PRIORITIES)),
}
# The fields that the first release did not write. Any other must be there, even if it is null.
_OPTIONAL = {
    *("borrows", "by_variable", "is_busy", "is_minor", "job", "preferred", "replaces", "survivor"),
    *("due", "may_start_later", "moved", "parts", "passed", "priority", "time"),
    *("ending", "is_attached", "is_entered", "keeper_records", "name", "ties", "wanted"),
    *("has_left", "has_long_variables", "shares_label"),
}

Place = tuple[int, int, str]
"""A waiter's turn, when it entered that turn, and its id. The queue is sorted by these."""


class Waiter(NamedTuple):
    caller: Caller
    need: Need
    turn: int
    since: int
    """Nanoseconds since the epoch."""
    moved: int = 0
    """When a job of its user's with a higher priority last moved it back a turn."""

    @property
    def id(self) -> str:
        return self.caller.id

    @property
    def file(self) -> str:
        return files.name(self.id, Kind.WAITER)

    @property
    def fifo(self) -> str:
        return files.name(self.id, Kind.WAITER_FIFO)

    @property
    def place(self) -> Place:
        return self.turn, self.moved or self.since, self.caller.id

    @property
    def summary(self) -> WaiterSummary:
        return WaiterSummary(self.caller.id, self.need, self.caller.uid, self.since)


class Lease(NamedTuple):
    caller: Caller
    cards: dict[str, Share]
    within: tuple[str, ...]
    turn: int
    since: int
    container: Container | None
    waited: int = 0
    """Nanoseconds in the queue."""
    until: int | None = None
    """The end of a reservation, which no process keeps alive."""
    survivor: Process | None = None
    """A descendant that has outlived the caller, as the keeper last saw."""
    borrows: bool = False
    """Whether it shares the enclosing lease's cards, and itself holds them once that ends."""
    job: str = ""
    """The scheduler's job, as in `Need.job`."""
    due: int | None = None
    """When its job expects to end."""
    passed: dict[str, int] = {}  # noqa: RUF012 (it is never changed)
    """As in `LeaseSummary`."""
    wanted: str = ""
    """What it asked for, in words."""
    ending: Ending | None = None
    """How the caller's own process ended, or its `with` block, if the caller itself has said."""
    keeper_records: bool = False
    """Whether its line of the history is left to its keeper, who knows how the work ended."""
    shares_label: bool = False
    """Whether its caller may put its label on several containers. `container` is one of them."""

    @property
    def id(self) -> str:
        return self.caller.id

    @property
    def file(self) -> str:
        return files.name(self.id, Kind.LEASE)

    @property
    def fifo(self) -> str:
        return files.name(self.id, Kind.KEEPER_FIFO)

    @property
    def work(self) -> Work:
        if self.until is not None:
            return Reservation(self.until)
        return work.of(self.caller, self.container, self.survivor)

    @property
    def is_reservation(self) -> bool:
        return isinstance(self.work, Reservation)

    @property
    def name(self) -> str:
        return self.caller.title(self.container.name if self.container else "")

    @property
    def mark(self) -> str:
        """The GPUWRAP_LEASE that its work has."""
        return (self.container and self.container.mark) or self.caller.id

    @property
    def summary(self) -> LeaseSummary:
        return LeaseSummary(
            self.id,
            self.cards,
            self.within,
            self.caller.uid,
            self.is_reservation,
            self.borrows,
            self.job,
            since=self.since,
            due=self.until or self.due,
            passed=self.passed,
        )

    def with_container(self, container: Container) -> "Lease":
        """This lease, with its container as the runtime has shown it."""
        if self.shares_label:  # Any of the others may restart, whatever the policy of this one.
            container = container._replace(restarts=True)
        return self._replace(container=container)

    def overdue_by(self, now: int) -> int:
        """The nanoseconds for which its job has run past its time, or 0."""
        return max(now - self.due, 0) if self.due and not self.is_reservation else 0


class Drain(NamedTuple):
    """A card that is out of service."""

    card: str
    reason: str
    since: int
    uid: int


class NewerFormat(ValueError):
    pass


def encode(record: Waiter | Lease | Drain) -> bytes:
    fields = _plain(record)
    for key in "id", "uid":  # The file's name and owner say these.
        fields.get("caller", fields).pop(key, None)
    return json.dumps({"format": FORMAT, **fields}).encode() + b"\n"


def decode_waiter(data: bytes, name: str, uid: int) -> Waiter:
    fields = _load(data, name, uid)
    fields["need"] = _decode_need(json.dumps(fields.get("need")))
    waiter: Waiter = _build(Waiter, fields, "record")
    return waiter


@lru_cache(maxsize=16)
def _decode_need(text: str) -> Need:
    """The need is most of a waiter's record, and most waiters of a long queue have the same."""
    need: Need = _build(Need, json.loads(text), "need")
    size = len(need.candidates)
    if (
        not 1 <= need.least <= need.most <= size == len(set(need.uuids)) <= MOST_CARDS
        or len(need.parts) > MOST_PARTS
    ):
        raise ValueError("its candidates are too many, too few, or not distinct")
    for card in need.candidates:
        if card.distances.strip("0123456789") or len(card.distances) not in (0, size):
            raise ValueError("a candidate's distances are malformed")
    for part in need.parts:
        if not (1 <= part.least <= len(part.shares) and part.shares.keys() <= set(need.uuids)):
            raise ValueError("one of its parts is malformed")
    return need


def decode_lease(data: bytes, name: str, uid: int) -> Lease:
    lease: Lease = _build(Lease, _load(data, name, uid), "record")
    if len(lease.cards) > MOST_CARDS:
        raise ValueError(f"it has more than {MOST_CARDS} GPUs")
    if lease.container and lease.container.id.strip("0123456789abcdef"):
        raise ValueError("its container's id is malformed")
    return lease


def decode_drain(data: bytes, uid: int) -> Drain:
    drain: Drain = _build(Drain, _load(data, "", uid), "record")
    return drain


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {key: _plain(field) for key, field in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _load(data: bytes, name: str, uid: int) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    if (version := _build(int, fields.get("format"), "format")) > FORMAT:
        raise NewerFormat(f"it has format {version}, and this gpuwrap reads format {FORMAT}")
    from_file = {"id": name, "uid": uid}
    if isinstance(fields.get("caller"), dict):
        fields["caller"] |= from_file
    return fields | from_file


def _build(kind: Any, value: Any, name: str) -> Any:
    """Check untrusted JSON against the annotation of the field `name`, and convert it."""
    if type(value) is kind:
        if kind is not int or value in _RANGES.get(name, _NUMBERS):
            return value
    elif isinstance(kind, UnionType):  # X | None
        return None if value is None else _build(kind.__args__[0], value, name)
    elif isinstance(value, dict) and hasattr(kind, "_fields"):
        present = (item for item in kind.__annotations__.items() if item[0] in value)
        fields = {key: _build(its_kind, value[key], key) for key, its_kind in present}
        if not (missing := kind.__annotations__.keys() - fields.keys() - _OPTIONAL):
            return kind(**fields)
        name = min(missing)
    elif isinstance(value, dict) and get_origin(kind) is dict:
        return {key: _build(kind.__args__[1], each, name) for key, each in value.items()}
    elif isinstance(value, list) and get_origin(kind) is tuple:
        return tuple(_build(kind.__args__[0], each, name) for each in value)
    raise ValueError(f"its {name} is missing, out of range or of the wrong type")
