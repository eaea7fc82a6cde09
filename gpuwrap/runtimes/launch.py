"""One launch: what it asks for, and how it is rewritten for a grant.

A launch is read from a command line, and is then rewritten to an `Invocation`, or from a body of
Docker's API, and is then rewritten to the bytes of another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.container import Container, Tracker
from gpuwrap.runtimes.spec import GpuSpec
from gpuwrap.settings.request import Share

Rewritten = TypeVar("Rewritten")


class Invocation(NamedTuple):
    words: list[str]
    variables: Mapping[str, str | None]
    """Changes to the runtime's own environment. None removes a variable."""
    copies: Mapping[str, str] = MappingProxyType({})
    """Those of `variables` that copy one of the caller's, and which. They may hold secrets."""


class Implicit(NamedTuple):
    """The cards that a runtime would give a launch that has no GPU flag."""

    cause: str
    spec: GpuSpec
    """The launch's spec, adjusted for what the runtime adds."""


class Box(NamedTuple):
    """A running container that a command enters."""

    name: str
    cards: tuple[str, ...] | None
    """The names of the cards that were attached to it. None stands for all."""
    is_exposed: bool = False
    """Whether it may see others too, so that only a UUID is certain to mean one of them."""
    mark: str = ""
    """Its GPUWRAP_LEASE, if gpuwrap made it."""
    is_monitor: bool = False
    sees_all: bool = False
    """Whether it is certain to see every card of the node, and so to number them as that does."""


class HidingTrial(NamedTuple):
    """A check that the driver copes with the way in which a runtime would hide cards."""

    program: str
    """The runtime's path. The result holds for all its launches, until the driver changes."""
    run: Callable[[], str]
    """Returns what went wrong, which is empty if nothing did."""


class Launch(ABC, Generic[Rewritten]):
    """Callers only read it. The exception is `only_creates`, which a body cannot tell."""

    inherits_variables = False
    """Whether the container gets its client's variables, as under Apptainer."""

    def __init__(self, runtime: str, program: str, environment: dict[str, str]) -> None:
        self.runtime = runtime
        """The runtime's name, as a lease stores it. Empty on the host."""
        self.program = program
        """The client's file name."""
        self.environment = environment
        """The client's variables."""
        self.spec = GpuSpec()
        self.variables: dict[str, str] = {}
        """The variables that the launch sets in the container, with its env files' GPUWRAP_*."""
        self.name = ""
        """The container's name, if the launch gives it one."""
        self.image = ""
        """As the launch names it."""
        self.cidfile = ""
        """Where the runtime is to write the container's id."""
        self.only_help = False
        self.only_creates = False
        """Whether the container is left for a later `start`."""
        self.is_attached = True
        """Whether the command returns only when its work has ended."""
        self.needs_terminal = False
        self.joins = ""
        """The name of the running container that the command enters, if it enters one."""

    @property
    def on_host(self) -> bool:
        return not self.runtime

    @property
    def title(self) -> str:
        """What tells the job from others, if anything does."""
        return self.name

    # Rewriting.

    @abstractmethod
    def rewrite(
        self, grant: GrantedCards, patterns: tuple[str, ...] = (), cdi: bool = False
    ) -> Rewritten:
        """The launch with just the granted cards, and without an enclosing job's share.

        `patterns` are those of --pass-env. `cdi` attaches cards by their CDI names, if possible.
        """

    @abstractmethod
    def unchanged(self) -> Rewritten:
        """The launch as it was given."""

    @abstractmethod
    def with_variables(self, variables: Mapping[str, str]) -> Rewritten:
        """The launch as it was given, but with these variables set for its programs."""

    def masked(self) -> Rewritten:
        """The launch as it was given, but with every card masked from programs that compute."""
        return self.with_variables(vendors.masks())

    def warnings(self, grant: GrantedCards, cdi: bool = False) -> Iterable[str]:
        """A line for each way in which the job will differ from what its user may expect."""
        return ()

    def capabilities(self) -> str:
        """The capabilities of NVIDIA's driver that the launch names, such as `compute,video`."""
        return ""

    def hiding_trial(self, grant: GrantedCards) -> HidingTrial | None:
        """The check that must pass before this launch hides other cards, if it needs one."""
        return None

    # Checking.

    def implicit_request(self) -> Implicit | None:
        """For a launch with no GPU flag: the cards that its runtime would give it, if any."""
        return None

    def check_extras(self) -> None:
        """Refuse a launch, with or without a grant, for which the runtime would use other cards."""

    def check(self) -> None:
        """Refuse a launch that this caller could not follow to its end.

        The constructor cannot do this, since a shim reads commands that it then leaves alone.
        """
        self.check_extras()

    # The container, and its neighbours.

    def container(self) -> Container | None:
        """The container that this launch starts, if it can outlive the runtime's process."""
        return None

    def tracker(self) -> Tracker | None:
        """What the keeper asks about that container."""
        return None

    def replaced(self) -> Container | None:
        """The container that the runtime would remove now, to make way for this one."""
        return None

    def earmarked(self) -> list[dict[str, Share]]:
        """The cards of each container that has been created and not yet started."""
        return []

    def box(self) -> Box | None:
        """The container that the command `joins`, if its runtime tells which cards that has."""
        return None

    def find_joined(self, containers: dict[str, Container]) -> tuple[str, Container] | None:
        """Which of these containers, listed by lease id, is the one that the command `joins`."""
        return None

    def as_seen_inside(self, container: Container, grant: GrantedCards) -> GrantedCards:
        """The cards of the container that it `joins`, numbered as they are in there."""
        return grant
