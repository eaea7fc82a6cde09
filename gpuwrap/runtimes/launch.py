"""One launch, as its runtime reads it, and how it is rewritten for a grant.

A runtime's subclass must write `rewrite`. Every other method has a default.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuwrap import runtimes
from gpuwrap.errors import Refusal
from gpuwrap.finding import Finding
from gpuwrap.flags import Grammar, Option, operands, switched_on
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import Device
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes import Command, scripts
from gpuwrap.runtimes.container import Container, Tracker
from gpuwrap.runtimes.spec import GpuSpec
from gpuwrap.settings.request import Share


class Invocation(NamedTuple):
    words: list[str]
    variables: Mapping[str, str | None]
    """Changes to the runtime's own environment. None removes a variable."""


class Box(NamedTuple):
    """A running container that a command enters."""

    name: str
    cards: tuple[str, ...] | None
    """The names of the cards that were attached to it. None stands for all."""
    is_exposed: bool = False
    """Whether it may see others too, so that only a UUID is certain to mean one of them."""
    mark: str = ""
    """Its GPUWRAP_LEASE, if gpuwrap made it."""


class Launch(ABC):
    def __init__(self, command: Command) -> None:
        self.command = command
        self.only_help = False
        self.name = ""
        """The container's name, if the command gives it one."""
        self.cidfile = ""
        """Where the runtime is to write the container's id."""
        self.only_creates = False
        """Whether the container is left for a later `start`."""
        self.is_attached = True
        """Whether the command returns only when its work has ended."""
        self.needs_terminal = False
        self.joins = ""
        """The name of the running container that the command enters, if it enters one."""
        self.payload: list[str] = []
        """The words from the image on."""
        self.prefers_cdi = False
        """Set by the caller: attach cards by their CDI names where there is a choice."""
        self.variables: dict[str, str] = {}
        """The variables that the command's own options set in the container."""
        self.spec = GpuSpec()
        self.tail: list[str] = []
        """The words after the options, with any `--`. They are never changed."""

    @property
    def title(self) -> str:
        """What tells the job from others, if anything does."""
        return self.name or scripts.name(self.payload[1:] if self.payload else self.command.words)

    def scan(self, grammar: Grammar) -> list[Option]:
        """Read the subcommand's options, and note the words after them."""
        name = self.command.name
        options, self.tail = self.command.scan(grammar, self.command.rest)
        self.only_help = switched_on(options, "help")
        self.payload = operands(self.tail)
        if not self.payload and not self.only_help:
            raise Refusal(f"`{name}` needs an image", f"See `{name} --help`.")
        return options

    # Rewriting.

    @abstractmethod
    def rewrite(self, grant: GrantedCards, patterns: tuple[str, ...]) -> Invocation:
        """The launch with just the granted cards. `patterns` are those of --pass-env."""

    def masked(self) -> list[str]:
        """The launch as it is, but with every card masked from programs that compute."""
        masks = [f"--env={v.mask}={v.no_cards}" for v in map(vendors.get, vendors.possible())]
        return [*self.command.words[: -len(self.tail)], *masks, *self.tail]

    def unset(self, names: Iterable[str]) -> dict[str, None]:
        """Remove variables from the runtime's environment, also under any runtime's prefix."""
        spelled = [prefix + name for name in names for prefix in ("", *runtimes.env_prefixes())]
        return dict.fromkeys(name for name in spelled if name in self.command.environment)

    def warnings(self, grant: GrantedCards) -> Iterable[str]:
        """A line for each way in which the job will differ from what its user may expect."""
        return ()

    # Checking.

    def implicit_request(self) -> str:
        """For a launch with no GPU flag: why its runtime would give it cards, if it would."""
        return ""

    def check_extras(self) -> None:  # noqa: B027 (most runtimes have nothing to check)
        """Refuse a launch, with or without a grant, for which the runtime would use other cards."""

    def check(self) -> None:
        """Refuse a launch that this caller could not follow to its end.

        The constructor cannot do this, since a shim reads commands that it then leaves alone.
        """
        self.check_extras()

    def diagnose(self, cards: list[Device]) -> Iterable[Finding]:
        """What `gpuwrap doctor` says of the runtime. `cards` are the pool's that need a toolkit."""
        return ()

    # Following the container.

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
