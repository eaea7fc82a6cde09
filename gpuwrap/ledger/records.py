"""The ledger's records, and their form on disk.

They hold no arguments but a script's name, and no variable's value: those may be secrets, and
everyone reads these.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.ledger import codec, files, work
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.folder import LARGEST_RECORD
from gpuwrap.ledger.work import Reservation, Work
from gpuwrap.placement.need import (
    MOST_CARDS,
    MOST_PARTS,
    Candidate,
    LeaseSummary,
    Need,
    WaiterSummary,
)
from gpuwrap.placement.reservations import NOBODY
from gpuwrap.runtimes.container import Container
from gpuwrap.settings.request import WHOLE, Share
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import Process

__all__ = ["Caller", "Dependency", "Drain", "Lease", "Waiter"]

FORMAT = 1

# The options whose values can be too large for a record, by the field that they go into.
_OPTIONS = {"tolerance": "--busy-above", "time": "--time", "due": "--time", "until": "--for"}


class Dependency(NamedTuple):
    """The jobs that one `--after` or `--after-any` names."""

    job: str
    """A full id or, with `is_name`, the name of all the user's jobs that are meant."""
    is_name: bool
    needs_success: bool


class Waiter(NamedTuple):
    caller: Caller
    need: Need
    turn: int
    since: int
    """Nanoseconds since the epoch."""
    moved: int = 0
    """Earlier releases order the queue by `turn`, and then by this. See `order`."""
    after: tuple[Dependency, ...] = ()
    """The jobs that must end first. Until they have, it does not compete for cards."""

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
    def summary(self) -> WaiterSummary:
        caller = self.caller
        return WaiterSummary(
            id=caller.id,
            need=self.need,
            user=caller.user,
            since=self.since,
            name=caller.title(),
            part_of=caller.part_of,
            groups=caller.groups,
        )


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
    follows: str = ""
    """The lease from which it took its container over, as in a `restart`."""
    project: str = ""
    """The Compose project of its container, whose leases may share a card."""
    is_cardless: bool = False
    """Whether its job needs no card, and has a lease only to be seen, counted and awaited."""
    memory: int = 0
    """The bytes that it was granted of its smallest card, if the driver says."""
    is_packed: bool = False
    """Whether `--memory auto` has given it less than a card."""
    labels: dict[str, str] = {}  # noqa: RUF012 (it is never changed)
    """What each card was called at the grant. One that fails may no longer tell its UUID."""
    group: int | None = None
    """The group for which a reservation was made."""
    is_killed: bool = False
    """Whether `gpuwrap kill` has begun to end it. It then counts as killed, however it exits."""
    is_out_of_turn: bool = False
    """As in `LeaseSummary`."""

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
    def is_withdrawn(self) -> bool:
        """Whether this is the last record of a lease whose work never began."""
        return not (self.cards or self.is_cardless)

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
            id=self.id,
            cards=self.cards,
            within=self.within,
            user=self.caller.user,
            reserved=self.is_reservation,
            borrows=self.borrows,
            job=self.job,
            since=self.since,
            due=self.until or self.due,
            passed=self.passed,
            is_of_project=bool(self.project),
            is_packed=self.is_packed,
            is_out_of_turn=self.is_out_of_turn,
            name=self.name,
            call=self.project or f"{self.caller.process.pid} {self.caller.process.start}",
            part_of=self.caller.part_of,
            groups=self.caller.groups,
            for_group=self.group,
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
    until: int | None = None
    is_planned: bool = False
    """Whether it was made for a later time. A card can have several such, and one other."""
    label: str = ""
    """What the card was called then, as in `Lease.labels`."""

    @property
    def file(self) -> str:
        return files.drain(self.card, self.since if self.is_planned else None)

    @property
    def summary(self) -> LeaseSummary:
        """A planned drain, as placement knows it: a reservation for nobody."""
        cards = {self.card: WHOLE}
        return LeaseSummary(
            id=self.file, cards=cards, user=NOBODY, reserved=True, since=self.since, due=self.until
        )


class NewerFormat(ValueError):
    pass


# Every release has written these, though they have defaults. A record without one is damaged.
_REQUIRED: dict[type, tuple[str, ...]] = {
    Caller: ("task", "folder"),
    Lease: ("waited", "until"),
    Container: ("restarts", "process", "id", "mark", "not_before"),
    Ending: ("outcome", "status"),
    Need: ("within", "tolerance", "quota"),
    Candidate: ("share", "model", "has_display", "distances"),
}
_NEED_DECODER = codec.Decoder(_REQUIRED)


class _Header(NamedTuple):
    format: int


def encode(record: Waiter | Lease | Drain) -> bytes:
    """A record's form on disk. A record that no reader would accept is refused."""
    fields = codec.to_json(record)
    for name in "id", "uid":  # The file's name and owner say these.
        fields.get("caller", fields).pop(name, None)
    data = json.dumps({"format": FORMAT, **fields}).encode() + b"\n"
    try:
        _check_readable(record, data)
    except ValueError as error:
        option = _OPTIONS.get(error.field) if isinstance(error, codec.Malformed) else None
        if option:
            raise Refusal(f"{option} is too large to be recorded", "Give a smaller one.") from None
        raise Refusal(f"this request cannot be recorded: {error}", "Ask for less.") from None
    return data


def _check_readable(record: Waiter | Lease | Drain, data: bytes) -> None:
    if len(data) > LARGEST_RECORD:
        raise ValueError(f"its record would be larger than {LARGEST_RECORD >> 20} MiB")
    if isinstance(record, Waiter):
        decode_waiter(data, record.id, record.caller.uid)
    elif isinstance(record, Lease):
        decode_lease(data, record.id, record.caller.uid)
    else:
        decode_drain(data, record.uid)


def decode_waiter(data: bytes, waiter_id: str, uid: int) -> Waiter:
    return _DECODER.decode(Waiter, _load(data, waiter_id, uid))


def _convert_need(fields: object) -> Need:
    return _decode_need(json.dumps(fields))


_DECODER = codec.Decoder(_REQUIRED, {Need: _convert_need})


@lru_cache(maxsize=16)
def _decode_need(text: str) -> Need:
    """Decode a need once: it is most of a waiter's record, and a long queue has few kinds."""
    need = _NEED_DECODER.decode(Need, json.loads(text))
    size = len(need.candidates)
    if (
        not bool(size) <= need.least <= need.most <= size == len(set(need.uuids)) <= MOST_CARDS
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


def decode_lease(data: bytes, lease_id: str, uid: int) -> Lease:
    lease = _DECODER.decode(Lease, _load(data, lease_id, uid))
    if len(lease.cards) > MOST_CARDS:
        raise ValueError(f"it has more than {MOST_CARDS} GPUs")
    if lease.container and lease.container.id.strip("0123456789abcdef"):
        raise ValueError("its container's id is malformed")
    return lease


def decode_drain(data: bytes, uid: int) -> Drain:
    return _DECODER.decode(Drain, _load(data, "", uid))


def _load(data: bytes, file_id: str, uid: int) -> dict[str, Any]:
    """Parse a record, and add what its file's name and owner say."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    version = _DECODER.decode(_Header, fields).format
    if version > FORMAT:
        raise NewerFormat(f"it has format {version}, and this gpuwrap reads format {FORMAT}")
    from_file = {"id": file_id, "uid": uid}
    if isinstance(fields.get("caller"), dict):
        fields["caller"] |= from_file
    return fields | from_file
