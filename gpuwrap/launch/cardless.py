"""The lease of a job that needs no card, but must be seen, counted or held back all the same."""

import os

from gpuwrap.acquire import core
from gpuwrap.acquire.job import Job
from gpuwrap.acquire.waiting import Waiting, new_caller
from gpuwrap.acquire.want import without_cards
from gpuwrap.console import Console
from gpuwrap.runtimes import scripts
from gpuwrap.settings.values import Settings


def hold(job: Job, settings: Settings, words: list[str]) -> bool:
    """Return when this process may start the command, with whether that took a lease.

    A detached job returns in a child.
    """
    if not job.needs_own_lease(settings):
        return False
    name = settings.name or scripts.name(words)
    caller = new_caller(os.path.basename(words[0]), job_id=job.id, name=name)
    waiting = Waiting(caller, settings, Console(settings.verbosity), job=job)
    core.keep(core.acquire(lambda: [without_cards(settings)], waiting), waiting)
    return True
