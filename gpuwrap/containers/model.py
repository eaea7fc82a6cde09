"""What gpuwrap knows about a container, whichever runtime made it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from gpuwrap.system.processes import Process

LABEL = "gpuwrap.lease"

Inspection = dict[str, Any]
"""One container, as `docker inspect` and `podman inspect` give it."""


class Container(NamedTuple):
    """The part of a lease record that describes its container."""

    runtime: str
    place: str
    """Docker's socket, or a digest of the settings that select Podman's store."""
    restarts: bool = False
    process: Process | None = None
    """Its first process on the host, once the keeper has seen it."""
    daemon_was_down: bool = False


class Unreachable(Exception):
    """The runtime gave no answer."""


class Store(ABC):
    """A runtime's collection of containers."""

    @abstractmethod
    def inspect(self, label: str) -> list[Inspection]:
        """Every container with this `key=value` label, in any state."""

    @abstractmethod
    def remove(self, container_id: str) -> None:
        """Remove a container without force, so that one that has started stays."""

    @abstractmethod
    def is_active(self, found: Inspection) -> bool:
        """Whether it runs, or will run again with nobody's help."""

    @abstractmethod
    def process(self, found: Inspection) -> Process | None:
        """Its first process, if it has one that this process can see."""


def label(lease: str) -> str:
    return f"{LABEL}={lease}"


def is_restart_policy(policy: str) -> bool:
    return policy.lower() not in ("", "no", "never")


def restart_policy(found: Inspection) -> str:
    return str((found["HostConfig"].get("RestartPolicy") or {}).get("Name", ""))


def never_started(found: Inspection) -> bool:
    """Created, with neither a start nor an error to show."""
    state = found["State"]
    return state["StartedAt"].startswith("0001-") and not state.get("Error")
