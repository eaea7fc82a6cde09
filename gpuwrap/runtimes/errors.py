"""The two ways in which a runtime can be out of gpuwrap's reach."""

from gpuwrap.errors import Refusal


class Unreachable(Refusal):
    """The runtime gave no answer, which is neither yes nor no. Uncaught, it refuses the command."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault, "gpuwrap cannot go on without that answer. Fix it, and try again.")

    def __str__(self) -> str:
        return self.fault


class Remote(Refusal):
    """The runtime's containers are on another machine, whose cards are not this one's."""
