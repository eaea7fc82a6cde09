"""Read the line that cwltool writes for a step's container."""

import re
from typing import Any

from gpuwrap.runtimes.launch import Launch
from gpuwrap.runtimes.spec import GpuSpec
from gpuwrap.settings.request import Request

_CIDFILE = r"\d{14}-\d{6}\.cid$"  # cwltool names it after the time, to the microsecond.


def as_meant(job: Launch[Any]) -> GpuSpec:
    """For any N GPUs, newer releases of cwltool name the cards 0 to N-1. That is only a count."""
    request = job.spec.request
    if not (request and request.named and re.search(_CIDFILE, job.cidfile)):
        return job.spec
    if request.named != tuple(map(str, range(count := len(request.named)))):
        return job.spec
    return job.spec._replace(request=Request("the step's CUDARequirement", count))
