"""What every runtime's module provides: read a launch, and rewrite it for a grant."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gpuwrap.containers.model import Container, Store
from gpuwrap.devices.model import Device
from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option, operands, switched_on
from gpuwrap.request import Request
from gpuwrap.runtimes import Command

CUDA = "CUDA_VISIBLE_DEVICES"
NVIDIA = "NVIDIA_VISIBLE_DEVICES"


class Grant(NamedTuple):
    cards: tuple[Device, ...]
    lease: str = ""
    """Empty where nothing is held: in a dry run, or with no cards."""

    @property
    def uuids(self) -> str:
        return ",".join(card.uuid for card in self.cards)

    def variables(self) -> dict[str, str]:
        """What every job is told."""
        lease = {"GPUWRAP_LEASE": self.lease} if self.lease else {}
        return {"GPUWRAP_GRANTED": self.uuids, "GPUWRAP_COUNT": str(len(self.cards)), **lease}

    def masking(self, *, same_view: bool) -> dict[str, str]:
        """Select our cards for a job that can see others too.

        Many programs call int() on the entries, so indices are better wherever they are certain:
        the job must have the `same_view` of the node as this process.
        """
        indices = same_view and all(card.number_is_certain for card in self.cards)
        return {
            CUDA: ",".join(str(card.number) if indices else card.uuid for card in self.cards),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            NVIDIA: self.uuids or "void",
        }


class Invocation(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    """Changes to the runtime's own environment."""


class Job(ABC):
    """A launch, as its runtime reads it."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.only_help = False
        self.variables: dict[str, str] = {}
        """Those that the command's own options set in the container."""
        self.request: Request | None = None
        """What its GPU flags ask for, where that is more than "a GPU"."""
        self.asks_for_all = ""
        """The GPU flag that says `all`, if one does."""
        self.warning = ""

    @abstractmethod
    def rewrite(self, grant: Grant, patterns: tuple[str, ...]) -> Invocation:
        """The launch with just the granted cards. `patterns` add to the variables that enter it."""

    def container(self) -> Container | None:
        """The container that can outlive the runtime's process, if there is one."""
        return None

    def store(self) -> Store | None:
        return None

    def check(self) -> None:  # noqa: B027 (most runtimes have nothing to check)
        """Refuse a launch that this caller could not follow to its end."""

    def _scan(self, grammar: Grammar) -> tuple[list[Option], list[str]]:
        """The subcommand's options, and the words from the image on, which are never touched."""
        name = self.command.name
        options, payload = grammar.scan(self.command.rest, name)
        self.only_help = switched_on(options, "help")
        if not operands(payload) and not self.only_help:
            raise Refusal(f"`{name}` needs an image", f"See `{name} --help`.")
        return options, payload


def amd_refusal(flag: str) -> Refusal:
    return Refusal(f"{flag} asks for AMD GPUs, and gpuwrap supports NVIDIA's")
