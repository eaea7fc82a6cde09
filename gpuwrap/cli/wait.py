"""`gpuwrap wait`: return when the selected jobs have ended, with the first failure's status."""

import math
import time

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.jobs import following
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import folder
from gpuwrap.system.ending import FINISHED, STOPPED, UNKNOWN


def run(call: Call) -> None:
    chosen = call.sources.lenient_settings()
    selection = Selection.of(call.operands, call.options.get("name")).require("wait")
    # A config file's timeout is meant for the queue, and must not cut this wait short.
    is_limited = any(option.name in ("no-wait", "timeout") for option in call.given)
    deadline = time.monotonic() + (chosen.timeout if is_limited else math.inf)
    ended = following.wait(folder.locate(call.environment), selection, deadline, call.environment)

    failed = [job for job in ended if job.ending.outcome not in (FINISHED, STOPPED, UNKNOWN)]
    for job in failed:
        console.Console(chosen.verbosity).note(f"{job.id} {job.ending}{job.packing_note}")
    if failed:
        raise SystemExit(failed[0].ending.status or 1)
    if unknown := [job.id for job in ended if job.ending.outcome == UNKNOWN]:
        raise Refusal(f"{', '.join(unknown)} ended, with a status that is unknown")
