"""Recognise the container of a cwltool step that has not come through the hooks."""

import re

from gpuwrap.runtimes.job import Job

_CIDFILE = r"\d{14}-\d{6}\.cid$"  # cwltool names it after the time, to the microsecond.


def request(job: Job) -> dict[str, str]:
    """The step's count as a GPUWRAP_* variable, if its line hides the count in a list of cards.

    For N GPUs, newer releases of cwltool name the cards 0 to N-1, whichever are in use.
    """
    named = job.asked.request.named if job.asked.request else ()
    if named and named == tuple(map(str, range(len(named)))) and re.search(_CIDFILE, job.cidfile):
        return {"GPUWRAP_GPUS": str(len(named))}
    return {}
