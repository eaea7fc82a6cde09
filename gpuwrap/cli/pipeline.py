"""`gpuwrap pipeline ENGINE...` and `gpuwrap pipeline SCRIPT...`."""

import os

from gpuwrap.cli.commands import Call
from gpuwrap.engines import start
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import RUNTIMES


def run(call: Call) -> None:
    settings, program = call.sources.settings(), os.path.basename(call.operands[0])
    if settings.dry_run:
        raise Refusal(
            "a pipeline has no dry run, since its commands do not exist until it runs",
            "Leave --dry-run out, or use the engine's own.",
        )
    if program in RUNTIMES:
        raise Refusal(f"`{program}` is not a workflow engine", f"Write: gpuwrap {program} ...")
    start.run(call.operands, call.environment, call.sources.to_store(), settings, call.job)
