"""Read how one card is being used, again and again. Only a card's sampler does."""

from typing import NamedTuple


class Reading(NamedTuple):
    """A card at one moment. None means that the driver does not say."""

    processes: dict[int, int | None] | None = None
    """The bytes of each process on the card. PID 0 stands for any that the driver does not show."""
    memory: int | None = None
    """The bytes in use on the whole card."""
    utilization: int | None = None
    """In percent."""
    weights: dict[int, int] = {}  # noqa: RUF012 (it is never changed)
    """How much each busy process has computed, in any unit."""
    watts: float | None = None
    fault: str = ""
    """The driver's error, if the card has failed."""


class Meter:
    """A session with the driver for one card. This one knows nothing."""

    def read(self) -> Reading:
        return Reading()

    def close(self) -> None:
        """Let go of the card."""
