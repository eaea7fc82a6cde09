"""What `acquire` is asked for: one `Want` for each piece of work that needs a lease of its own."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.container import Container, Tracker
from gpuwrap.settings.request import Criteria, Request, Share
from gpuwrap.settings.values import Settings


class Reach(NamedTuple):
    """The cards of a running container, which are all that a command in there can have."""

    container: str
    cards: tuple[str, ...]


class OldLease(Enum):
    """What becomes of a lease that passes its cards on."""

    ENDS = auto()
    STAYS = auto()
    """Its caller lives and still has a right to the cards, so the new lease goes inside it."""
    IS_WITHDRAWN = auto()
    """It only set the cards aside, so the history counts its time as the new lease's."""


class Takeover(NamedTuple):
    """A lease whose cards go straight to a want, which then does not queue."""

    lease_id: str
    old_lease: OldLease


class Want(NamedTuple):
    request: Request
    criteria: Criteria
    settings: Settings
    """For its pool, and its terms in the queue: time, priority and tolerance of strangers."""

    # Whose cards it may have.
    enclosing: str = ""
    """The GPUWRAP_LEASE of a lease that it divides, if that still lives."""
    borrows: bool = False
    """Whether it is the enclosing job's own work, which uses that job's cards with no wait."""
    reach: Reach | None = None
    replaces: tuple[str, ...] = ()
    """The ids of the leases whose work will end before its own starts."""
    takeover: Takeover | None = None
    project: str = ""
    """Its Compose project, which is one job: a project's containers may share cards."""
    reserves: bool = False
    """As in `Need`."""
    is_wish: bool = False
    """Whether its size comes from a list of cards. If so, a smaller pool reduces it."""

    # What will run.
    container: Container | None = None
    tracker: Tracker | None = None
    name: str = ""
    """What tells it from other jobs, unless the caller has a name."""
    task: str = ""
    precheck: Callable[[GrantedCards], None] | None = None
    """Called with some card before the wait, to refuse work that could not start after it."""
    stop_names: tuple[str, ...] = ()
    """The names by which `docker stop` cancels its wait."""

    # What to tell the user.
    about: str = ""
    """Put before each line, where one call speaks of several containers."""
    note: str = ""
    for_all: str = ""
    """The GPU flag that asks for every card, if that gets the default request."""
    hint: str = ""
    """What else to say, if it has to wait."""

    @property
    def is_cardless(self) -> bool:
        """Whether its lease is only for the job to be seen, counted and awaited."""
        return self.request.size == 0

    @property
    def terms(self) -> tuple[object, ...]:
        """All that bears on which cards it can get."""
        whose = self.enclosing, self.borrows, self.reach, self.replaces, self.project
        return self.request, self.criteria, self.settings, *whose


def from_settings(settings: Settings, request: Request | None = None) -> Want:
    """What gpuwrap's own settings ask for, unless a `request` takes the place of theirs."""
    return Want(
        request=request or settings.request or settings.fallback,
        criteria=settings.criteria,
        settings=settings,
        enclosing=settings.environment.get("GPUWRAP_LEASE", ""),
    )


def without_cards(settings: Settings) -> Want:
    return from_settings(settings, Request("the job itself", size=0))


def for_fixed_cards(cards: dict[str, Share], origin: str, settings: Settings) -> Want:
    """Those very cards, for a container that exists. Any criteria were met when it was made."""
    request = Request(origin, named=tuple(cards), shares=tuple(cards.items()))
    return from_settings(settings, request)._replace(criteria=Criteria())
