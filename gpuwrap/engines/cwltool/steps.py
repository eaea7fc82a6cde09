"""Read the line that cwltool writes for a step's container."""

import re

from gpuwrap.request import Request
from gpuwrap.runtimes.asked import Asked
from gpuwrap.runtimes.job import Job

_CIDFILE = r"\d{14}-\d{6}\.cid$"  # cwltool names it after the time, to the microsecond.


def as_meant(job: Job) -> Asked:
    """For any N GPUs, newer releases of cwltool name the cards 0 to N-1. That is only a count."""
    request = job.asked.request
    if not (request and request.named and re.search(_CIDFILE, job.cidfile)):
        return job.asked
    if request.named != tuple(map(str, range(count := len(request.named)))):
        return job.asked
    return job.asked._replace(request=Request("the step's CUDARequirement", count))
