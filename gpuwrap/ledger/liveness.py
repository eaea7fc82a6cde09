"""The answer to whether a lease's work has ended. Unless that is proved, its cards stay held."""

from enum import Enum, auto
from typing import NamedTuple

from gpuwrap.runtimes.container import Container
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import Process


class State(Enum):
    BUSY = auto()
    ENDED = auto()
    UNSURE = auto()


class Verdict(NamedTuple):
    state: State
    why: str = ""
    container: Container | None = None
    """The container as the runtime has just shown it."""
    survivor: Process | None = None
    """The descendant that holds the cards, now that the job's own process has ended."""
    ending: Ending | None = None
    """How its container ended, if that has ended and its runtime still has it."""


BUSY = Verdict(State.BUSY)
ENDED = Verdict(State.ENDED)
