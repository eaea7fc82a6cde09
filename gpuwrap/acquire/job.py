"""The job that one call launches: its id, and the moments that matter if it is detached."""

import os

from gpuwrap.settings.values import Settings
from gpuwrap.system.ending import Ending


class Job:
    """A job in the foreground, for which there is nothing to do. `launch.detach` has the other."""

    is_detached = False

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        """That of its place in the queue, of its first lease, and of its line in the history."""

    def needs_own_lease(self, settings: Settings) -> bool:
        """Whether it must have a lease under its id even if it has no card."""
        return not settings.dry_run and (self.is_detached or settings.has_conditions)

    def queued(self) -> None:
        """It has had to wait. This is called again after each further try."""

    def gave_up(self, ending: Ending) -> None:
        """It has left the queue without its cards."""

    def granted(self, labels: str) -> None:
        """It has been given the cards with these labels."""

    def fork_if_detached(self) -> None:
        """Call this once, when the work is about to start. A detached job returns in a child."""
