"""What a way in tells the core about one call."""

from typing import NamedTuple

from gpuwrap.acquire.job import Job
from gpuwrap.console import Console
from gpuwrap.launch.task import NO_TASK, Task
from gpuwrap.settings.sources import Sources
from gpuwrap.settings.values import Settings


class Context(NamedTuple):
    sources: Sources
    job: Job
    is_prefix: bool = False
    """Whether gpuwrap was typed before the line. If so, even one with no GPU flag gets a card."""
    wants_cards: bool = False
    """Whether the caller has made the line a job, as --detach does, whatever it asks for."""
    task: Task = NO_TASK
    borrows: bool = False
    """Whether the call comes from a job under `gpuwrap exec`, whose cards it uses."""
    pool_copies: tuple[str, ...] = ()
    """Lists of cards that only repeat a shim's pool, and so are no wish for all of them."""
    pipeline: str = ""
    """See `Caller.pipeline`."""
    loses_tag: bool = False
    """Whether the work starts a new session, as `su` does, and must be found by its variables."""
    hang_up: int | None = None
    """A descriptor that becomes readable when whoever has asked no longer waits."""

    def console(self, settings: Settings) -> Console:
        return Console(settings.verbosity, self.task.relay, live=self.is_prefix)
