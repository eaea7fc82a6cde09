"""A request worked out against a pool, in a form that any other process can place."""

from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, NamedTuple

from gpuwrap.phrases import gpus
from gpuwrap.settings.request import NORMAL_PRIORITY, PRIORITIES, WHOLE, Part, Share, show_share

MOST_CARDS = 256
"""The limit for one need or lease. Every caller places every waiter, in cubic time."""
MOST_PARTS = 256


class Candidate(NamedTuple):
    uuid: str
    share: Share = WHOLE
    """How much of this card the request would take."""
    model: str = ""
    has_display: bool = False
    distances: str = ""
    """A digit for each of the need's candidates, in order. Empty where none is known."""
    preferred: bool = False
    """Whether the command names it without demanding it, or the waiter is about to take it."""
    is_minor: bool = False
    """Whether it is an integrated GPU, or a small card beside much larger ones."""
    is_busy: bool = False
    """Whether the waiter has found a stranger on it."""
    ties: int = 0
    """As in `Plan`, which fills this in."""
    has_others: bool = False
    """Whether another user holds a part of it. `Plan` fills this in too."""
    memory: int = 0
    """Its bytes, if it can be shared."""


class Need(NamedTuple):
    least: int
    most: int
    candidates: tuple[Candidate, ...]
    """In the pool's order, which settles ties."""
    within: tuple[str, ...] = ()
    """The leases that enclose the caller, outermost first."""
    tolerance: int | None = None
    """The bytes that strangers may use on a card before it counts as busy. None ignores them."""
    quota: int | None = None
    """The most cards that its user may hold, if the administrator has set a limit."""
    replaces: tuple[str, ...] = ()
    """The user's leases whose cards it can have: their work ends first, or is its own project's."""
    borrows: bool = False
    """Whether this is the enclosing job's own work, which uses that job's cards with no wait."""
    job: str = ""
    """The scheduler's job, if its cards are shared with other jobs. Only its own leases block."""
    time: int | None = None
    """How long the job expects to run, in nanoseconds."""
    priority: Annotated[int, range(len(PRIORITIES))] = NORMAL_PRIORITY
    parts: tuple[Part, ...] = ()
    """If there are any, each must fit. `least` and the candidates' shares are then lower bounds."""
    never_busy: tuple[str, ...] = ()
    """The cards of those parts that ignore strangers, as a container that already runs does."""
    limit: int = 0
    """The most jobs of its user and name that may run at once, or 0 for any number."""
    reserves: bool = False
    """Whether it is for a reservation, which cannot have the cards of another."""

    @property
    def uuids(self) -> list[str]:
        return [candidate.uuid for candidate in self.candidates]

    @property
    def smallest(self) -> Share:
        """The smallest total share that is enough, whichever candidates are chosen."""
        if self.parts:
            return sum(part.least * max(part.shares.values()) for part in self.parts)
        return self.least * max((candidate.share for candidate in self.candidates), default=0)

    def as_part(self) -> Part:
        shares = {card.uuid: card.share for card in self.candidates}
        preferred = tuple(card.uuid for card in self.candidates if card.preferred)
        return Part(self.least, self.most, shares, preferred)

    def minimums(self) -> Iterator[tuple[int, dict[str, Share]]]:
        """For the whole and for each part: how many of which cards must have room for it."""
        yield self.least, {card.uuid: card.share for card in self.candidates}
        yield from ((part.least, part.shares) for part in self.parts)

    def marked(self, busy: Collection[str], offered: Collection[str]) -> "Need":
        """Add what only the waiter knows, so that every caller plans the same cards for it."""
        candidates = (
            card._replace(
                is_busy=card.uuid in busy,
                preferred=card.uuid in offered if offered else card.preferred,
            )
            for card in self.candidates
        )
        return self._replace(candidates=tuple(candidates))

    def merit(self, cards: Collection[str]) -> tuple[int, int, int]:
        """Higher for a grant that its user would clearly rather have."""
        chosen = [card for card in self.candidates if card.uuid in cards]
        major = sum(not card.is_minor for card in chosen)
        return sum(card.preferred for card in chosen), major, len(chosen)

    @property
    def better_cards(self) -> set[str]:
        """The cards whose being free would raise the `merit` of a grant. Usually there are none."""
        if self.most > self.least:
            return set(self.uuids)
        has_minor = any(card.is_minor for card in self.candidates)
        return {c.uuid for c in self.candidates if c.preferred or (has_minor and not c.is_minor)}

    def ignores(self, job: str) -> bool:
        """Whether a lease of this scheduler job (or, if empty, of none) is no obstacle."""
        return bool(self.job) and not self.within and job != self.job

    def competes_for(self, cards: Iterable[str]) -> bool:
        return not set(self.uuids).isdisjoint(cards)

    def shares_queue_with(self, other: "Need") -> bool:
        """Each enclosing lease or sharing job has its own queue, and so has each card."""
        is_same_scope = (self.within or self.job) == (other.within or other.job)
        need_no_cards = not (self.candidates or other.candidates)
        return is_same_scope and (need_no_cards or self.competes_for(other.uuids))

    def describe(self) -> str:
        if not self.candidates:
            return "its turn"
        if len(self.parts) > 1:
            return f"{gpus(self.least)} for {len(self.parts)} containers"
        share = min(candidate.share for candidate in self.candidates)
        count = gpus(self.least) if self.most == self.least else f"{self.least}-{self.most} GPUs"
        return count if share == WHOLE else f"{show_share(share)} of {count}"

    def is_too_busy(self, card: str, load: float) -> bool:
        """Whether a card is busy if strangers use this many bytes on it."""
        return self.tolerance is not None and load > self.tolerance and card not in self.never_busy


NO_CARDS = Need(0, 0, ())
"""For a job that waits only for its --limit or its --after."""


class LeaseSummary(NamedTuple):
    """What placement knows of a lease."""

    id: str
    cards: dict[str, Share]
    within: tuple[str, ...] = ()
    user: int = 0
    reserved: bool = False
    borrows: bool = False
    job: str = ""
    since: int = 0
    """When it was granted. Every moment is in nanoseconds, on the clock that placement is given."""
    due: int | None = None
    """When it is expected to end."""
    passed: dict[str, int] = {}  # noqa: RUF012 (it is never changed)
    """The waiters that it went ahead of, each with the round in which it did: see `backfill`."""
    parts: tuple[dict[str, Share], ...] = ()
    """In a new grant, the cards of each part of the need."""
    is_of_project: bool = False
    is_packed: bool = False
    name: str = ""
    call: str = ""
    """What the leases of one call have in common, so that a --limit counts them once."""
    part_of: str = ""
    groups: tuple[int, ...] = ()
    """Its user's."""
    for_group: int | None = None
    """The group whose members may use this reservation, in place of its user."""
    is_out_of_turn: bool = False
    """Whether it went ahead of an earlier waiter of its own user's."""

    def admits(self, user: int, groups: Collection[int]) -> bool:
        """Whether this reservation is kept for that user."""
        return user == self.user if self.for_group is None else self.for_group in groups


class WaiterSummary(NamedTuple):
    """What placement knows of a waiter."""

    id: str
    need: Need
    user: int = 0
    since: int = 0
    name: str = ""
    part_of: str = ""
    groups: tuple[int, ...] = ()
    is_packed: bool = False
    """Whether `--memory auto` has made shares of its need. It then shares only with its user."""
