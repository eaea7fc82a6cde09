"""`gpuwrap wait ID...`: return when those jobs have ended, with the first failure's status."""

import math
import time

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.ledger import folder, jobs
from gpuwrap.system.ending import FINISHED, UNKNOWN


def run(call: Call) -> None:
    chosen = call.sources.settings()
    # A config file's timeout is meant for the queue, and must not cut this wait short.
    is_limited = any(option.name in ("no-wait", "timeout") for option in call.given)
    deadline = time.monotonic() + (chosen.timeout if is_limited else math.inf)
    endings = jobs.wait(folder.locate(call.environment), call.operands, deadline, call.environment)

    failed = [each for each in endings if endings[each].outcome not in (FINISHED, UNKNOWN)]
    for job_id in failed:
        console.Console(chosen.verbosity).note(f"{job_id} {endings[job_id]}")
    if failed:
        raise SystemExit(endings[failed[0]].status or 1)
    if unknown := [each for each in endings if endings[each].outcome == UNKNOWN]:
        raise Refusal(f"{', '.join(unknown)} ended, with a status that is unknown")
