"""`gpuwrap shim DIR`: write lasting shims, and a config for Nextflow."""

import os
import shlex

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.engines.nextflow.start import write_config
from gpuwrap.errors import Refusal
from gpuwrap.gpus import pool
from gpuwrap.runtimes import RUNTIMES
from gpuwrap.shims import script
from gpuwrap.system import programs


def run(call: Call) -> None:
    environment, settings = call.environment, call.sources.settings()
    if not call.operands[0].strip():
        raise Refusal("`shim` needs a folder", "For example: gpuwrap shim ~/gpuwrap-shims")
    if not (names := script.installed_runtimes(environment)):
        raise Refusal(
            f"none of {', '.join(RUNTIMES)} is on PATH",
            "Install one, or load its module, and then write the shims.",
        )
    folder = os.path.abspath(call.operands[0])
    script.check_for_path(folder)
    paths = [os.path.join(folder, name) for name in names]
    for path in filter(os.path.lexists, paths):
        if os.path.islink(path) or not programs.is_shim(path):
            raise Refusal(
                f"{quoted(path)} exists and is not a shim",
                "Choose an empty folder, or move that program to one that comes later on PATH.",
            )
    # Shims that store no pool use each caller's own, which includes cards that are added later.
    has_pool = settings.pool or pool.is_restricted(environment)
    allowed = script.pool_to_store(settings) if has_pool else None
    shim = script.for_caller(call.sources.to_store(), allowed, environment)
    if not settings.dry_run:
        if os.geteuid() == 0:  # Users' shells would silently skip a shim that only root can run.
            os.umask(0o022)
        script.save(folder, script.texts(names, shim, environment))
        write_config(folder, shim, environment)
    for path in paths:
        console.report(console.printable(path))
    if folder not in map(os.path.normpath, environment.get("PATH", "").split(":")):
        hint = f'to use them: export PATH={shlex.quote(folder)}:"$PATH"'
        console.Console(settings.verbosity).note(hint)
