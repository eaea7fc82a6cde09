"""The words in which both reports name what went wrong under a job."""

from collections.abc import Iterable

from gpuwrap import phrases
from gpuwrap.console import fit
from gpuwrap.gpus.device import Device
from gpuwrap.reports import figures, user_name
from gpuwrap.reports.history_rows import PastLease

_LONGEST_NAME = 40


def describe(job: PastLease, devices: Iterable[Device]) -> list[str]:
    """What the job did beyond its grant, and whether a card failed. Each text follows its name."""
    use, found = job.use, []
    if use.is_above_share:
        sizes = ""
        if use.peak_memory and job.requested_memory:
            sizes = f": {figures.memory(use.peak_memory)} of {figures.memory(job.requested_memory)}"
        found.append(f"went above its share{sizes}")
    if use.other_cards:
        others = figures.card_list(use.other_cards, devices)
        found.append(f"computed on GPU {others}, which it was not granted")
    if use.card_fault:
        found.append(f"had a GPU fail under it: {use.card_fault}")
    return found


def sentence(job: PastLease, texts: list[str]) -> str:
    """Name the job, and say of it what `describe` gave."""
    name = fit(phrases.short_name(job.name), _LONGEST_NAME)
    return f"{job.id} ({name}, of {user_name(job.uid)}) {'; '.join(texts)}."
