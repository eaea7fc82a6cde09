"""`gpuwrap shim DIR`: write lasting shims, and a config for Nextflow."""

import os
import shlex

from gpuwrap import console
from gpuwrap.cli import settings
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.engines.nextflow.start import write_config
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.gpus import pool, probe
from gpuwrap.runtimes import RUNTIMES
from gpuwrap.settings.values import Settings
from gpuwrap.shims import script
from gpuwrap.system import programs


def run(call: Call) -> None:
    environment = call.environment
    chosen = settings.gather(call.given, environment)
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
            raise Refusal(f"{quoted(path)} exists and is not a shim", "Choose an empty folder.")
    # Shims that store no pool use each caller's own, which includes cards that are added later.
    allowed = pool_to_store(chosen) if chosen.pool or pool.is_restricted(environment) else None
    stored = script.values_to_store(options_to_store(call.given, environment), allowed, environment)
    if not chosen.dry_run:
        script.save(folder, script.texts(names, stored, environment))
        write_config(folder, stored, environment)
    for path in paths:
        console.report(console.printable(path))
    hint = f'to use them: export PATH={shlex.quote(folder)}:"$PATH"'
    console.Console(chosen.verbosity).note(hint)


def options_to_store(given: list[Option], environment: dict[str, str]) -> dict[str, str]:
    """The options of this call, as GPUWRAP_* variables."""
    mentions = settings.strongest(settings.explicit(given, environment)).values()
    return {each.entry.variable: each.text for each in mentions if each.entry.name != "dry-run"}


def pool_to_store(chosen: Settings) -> pool.Pool | None:
    """None on a machine that has no driver and no pool, such as a login node."""
    node = probe.discover()
    allowed = pool.resolve(node, chosen.environment, chosen.pool)
    for warning in allowed.warnings:
        console.Console(chosen.verbosity).note(warning)
    return allowed if node.vendors or allowed.devices else None
