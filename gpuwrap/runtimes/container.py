"""A lease's container, whichever runtime made it, and the `Tracker` that finds it again."""

import math
import re
import time
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import NamedTuple

from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.settings.request import WHOLE, Share
from gpuwrap.system.processes import Process

LABEL = "gpuwrap.lease"
CARDS_LABEL = "gpuwrap.gpus"


class Container(NamedTuple):
    """The part of a lease record that describes its container."""

    runtime: str
    place: str
    """Which of the runtime's daemons or stores has it, such as the path of a socket."""
    restarts: bool = False
    process: Process | None = None
    """Its first process on the host, once the keeper has seen it."""
    id: str = ""
    """Until this is known, the container is found by its label."""
    name: str = ""
    mark: str = ""
    """The value of its label and of its GPUWRAP_LEASE, if it was made under an earlier lease."""
    not_before: int = 0
    """In clock ticks since boot. A container of this name that started earlier is another one."""
    may_start_later: bool = False
    """Whether its creator is a client of the API, which may want it even if it is not started."""
    is_attached: bool = False
    """Whether the client exits with the container's own status."""
    is_entered: bool = False
    """Whether the lease is for one command that `exec` runs in it. `process` is that command's."""
    has_long_variables: bool = False
    """Whether that command's words and variables are so long that `ps` may cut off its mark."""


class Phase(Enum):
    UNSTARTED = auto()
    """It was created, and has neither started nor failed to."""
    ACTIVE = auto()
    """It runs, or its runtime is about to restart it."""
    STRANDED = auto()
    """Its policy is to restart always, but nothing is restarting it."""
    OVER = auto()


class ContainerStatus(NamedTuple):
    """A container as its runtime has just shown it."""

    container: Container
    phase: Phase
    made_for: str = ""
    """The lease whose launch created it."""
    safe_policy: str = ""
    """The restart policy that it needs, if its own would start it again after a reboot."""
    exit_code: int | None = None


class Made(NamedTuple):
    """A container that gpuwrap once gave cards."""

    name: str
    mark: str
    cards: dict[str, Share]
    is_running: bool


class Tracker(ABC):
    """Asks one daemon or store of a runtime about a lease's container."""

    deadline = math.inf
    """On the monotonic clock. No answer is awaited beyond it."""

    @abstractmethod
    def find(self, lease: str, container: Container) -> ContainerStatus | None:
        """A lease's container, in any state. None if there is no such container."""

    def remove(self, container_id: str) -> None:
        """Remove an UNSTARTED container, without force, so that it stays if it has started."""
        raise Unreachable("its runtime cannot remove containers")

    def stop(self, container_id: str, grace: int) -> None:
        """Stop a container as `stop --time` does, so that no restart policy brings it back."""
        raise Unreachable("its runtime cannot stop containers")

    def execute(self, container_id: str, words: list[str]) -> None:
        """Start a command as root in a running container."""
        raise Unreachable("its runtime cannot enter containers")

    def set_policy(self, container_id: str, policy: str) -> None:
        """Change a restart policy. `policy` is as --restart takes it, such as on-failure:3."""
        raise Unreachable("it has no restart policies")

    def made(self) -> list[Made]:
        """Those that can be started again, if they do not run."""
        return []

    def last_exit_code(self, lease: str) -> int | None:
        """That of a lease's container which has been removed, if the runtime remembers it."""
        return None

    def was_stopped(self, lease: str, container: Container) -> bool:
        """Whether the runtime remembers that `stop` or `restart` ended the container's last run."""
        return False

    def is_being_stopped(self, container: Container) -> bool:
        """Whether a `stop` is at work on a container whose process has ended this instant.

        This is for a runtime that will not remember it.
        """
        return False

    def at(self, container: Container) -> "Tracker":
        """The tracker for `container.place`. A launch can be sent elsewhere while it waits."""
        return self

    def check(self) -> None:  # noqa: B027 (only a daemon can be absent)
        """Refuse a launch whose container this tracker could not be asked about."""

    def _timeout(self, most: float) -> float:
        """How long the next answer may take."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Unreachable("its runtime does not answer in time")
        return min(left, most)


class Target(NamedTuple):
    """An existing container that gpuwrap gave cards, and that a command is about to start."""

    container: Container
    phase: Phase
    cards: dict[str, Share]
    tracker: Tracker
    project: str = ""
    """See `Want.project`."""
    policy: str = ""
    """The restart policy that gpuwrap took from it, to be put back once its lease is held."""


class Targets(NamedTuple):
    """The containers with cards that a command would start."""

    ours: list[Target]
    foreign: list[str]
    """The names of the stopped ones that gpuwrap did not make, and that could compute on a GPU."""


def label(lease: str) -> str:
    return f"{LABEL}={lease}"


def labels_for(grant: GrantedCards) -> dict[str, str]:
    """The labels by which gpuwrap finds a container, and starts it again on the same cards."""
    shares = grant.shares or (grant.share,) * len(grant.cards)
    cards = ",".join(  # As in GPU-a,GPU-b=0.25
        card.uuid if share == WHOLE else f"{card.uuid}=0.{share:015}".rstrip("0")
        for card, share in zip(grant.cards, shares, strict=True)
    )
    return {LABEL: grant.lease, CARDS_LABEL: cards} if grant.lease else {}


def labelled_cards(value: str) -> dict[str, Share]:
    """Empty if the value is not one that `labels_for` writes."""
    cards = {}
    for entry in value.split(","):
        if not (found := re.fullmatch(r"([^=]+)(?:=0\.([0-9]{0,14}[1-9]))?", entry)):
            return {}
        cards[found[1]] = int(found[2].ljust(15, "0")) if found[2] else WHOLE
    return cards
