"""`gpuwrap pipeline ENGINE...`."""

import os
from importlib import import_module

from gpuwrap.cli import settings, shim
from gpuwrap.cli.commands import Call
from gpuwrap.console import Console
from gpuwrap.engines import ENGINES
from gpuwrap.engines.run import Run
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import RUNTIMES
from gpuwrap.system import handover


def run(call: Call) -> None:
    words, environment = call.operands, call.environment
    chosen = settings.gather(call.given, environment)
    program = os.path.basename(words[0])
    if chosen.dry_run:
        raise Refusal(
            "a pipeline has no dry run, since its commands do not exist until it runs",
            "Leave --dry-run out, or use the engine's own.",
        )
    if program in RUNTIMES:
        raise Refusal(f"`{program}` is not a workflow engine", f"Write: gpuwrap {program} ...")
    handover.require(words[0], environment)

    allowed = shim.pool_to_carry(chosen)
    pipeline = Run(words, environment, shim.carried(call), allowed, Console(chosen.verbosity))
    try:
        pipeline.furnish()
        if program in ENGINES:
            import_module(f"gpuwrap.engines.{ENGINES[program]}").prepare(pipeline)
        pipeline.start()
    except (Refusal, OSError):
        pipeline.discard()
        raise
