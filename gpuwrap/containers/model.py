"""What gpuwrap knows about a container, whichever runtime made it."""

import math
import time
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import NamedTuple

from gpuwrap.system.processes import Process

LABEL = "gpuwrap.lease"


class Container(NamedTuple):
    """The part of a lease record that describes its container."""

    runtime: str
    place: str
    """Docker's socket, or a digest of the settings that select Podman's store."""
    restarts: bool = False
    process: Process | None = None
    """Its first process on the host, once the keeper has seen it."""
    id: str = ""
    """Until this is known, the container is found by its label."""
    name: str = ""


class Phase(Enum):
    UNSTARTED = auto()
    """Created, with neither a start nor an error to show."""
    ACTIVE = auto()
    """It runs, or will run again with nobody's help."""
    STRANDED = auto()
    """Its policy is to restart always, but nothing is restarting it."""
    OVER = auto()


class Sighting(NamedTuple):
    """A container as its runtime has just shown it."""

    container: Container
    phase: Phase
    made_for: str = ""
    """The lease whose launch created it."""


class Unreachable(Exception):
    """The runtime gave no answer."""


class Store(ABC):
    """A runtime's collection of containers."""

    deadline = math.inf
    """On the monotonic clock. No answer is awaited beyond it."""

    @abstractmethod
    def find(self, lease: str, container: Container) -> Sighting | None:
        """A lease's container, in any state. None if there is no such container."""

    @abstractmethod
    def remove(self, container_id: str) -> None:
        """Remove a container without force, so that one that has started stays."""

    def check(self) -> None:  # noqa: B027 (only a daemon can be absent)
        """Refuse a launch whose container this store could not be asked about."""

    def _patience(self, most: float) -> float:
        """How long the next answer may take."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Unreachable("its runtime does not answer in time")
        return min(left, most)


def label(lease: str) -> str:
    return f"{LABEL}={lease}"


def is_restart_policy(policy: str) -> bool:
    return policy.lower() not in ("", "no", "never")
