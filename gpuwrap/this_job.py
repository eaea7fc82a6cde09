"""The job that this process launches: its id, and the moments that matter if it is detached."""

import os

from gpuwrap.system.ending import Ending


class Job:
    """A job in the foreground, for which there is nothing to do. See `cli.detach` for the other."""

    has_forked = False

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        """That of its place in the queue, of its lease, and of its line in the history."""

    def queued(self) -> None:
        """It has joined the queue."""

    def gave_up(self, ending: Ending) -> None:
        """It has left the queue without its cards."""

    def granted(self, cards: str) -> None:
        """It has been given the cards with these labels."""

    def about_to_start(self) -> None:
        """Call this before anything relies on this PID as the job's. It may return in a fork."""


current = Job()
