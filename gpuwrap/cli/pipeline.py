"""`gpuwrap pipeline ENGINE...` and `gpuwrap pipeline SCRIPT...`."""

import os
from importlib import import_module

from gpuwrap import this_job
from gpuwrap.cli import settings, shim
from gpuwrap.cli.commands import Call
from gpuwrap.console import Console
from gpuwrap.engines import ENGINES, NEXTFLOW_BY_PATH
from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import RUNTIMES
from gpuwrap.runtimes.docker import private
from gpuwrap.runtimes.docker.settings import find_socket
from gpuwrap.settings import intervals
from gpuwrap.settings.values import Settings
from gpuwrap.shims import call
from gpuwrap.system import programs


def run(call: Call) -> None:
    words, environment = call.operands, call.environment
    chosen = settings.gather(call.given, environment)
    if chosen.dry_run:
        raise Refusal(
            "a pipeline has no dry run, since its commands do not exist until it runs",
            "Leave --dry-run out, or use the engine's own.",
        )
    if (program := os.path.basename(words[0])) in RUNTIMES:
        raise Refusal(f"`{program}` is not a workflow engine", f"Write: gpuwrap {program} ...")
    _start(program, words, environment, shim.options_to_store(call.given, environment), chosen)


def run_from_shim(words: list[str], stored: dict[str, str], environment: dict[str, str]) -> None:
    """Under `pipeline SCRIPT`, start an engine as `pipeline ENGINE` would, with its options."""
    if (program := os.path.basename(words[0])) == NEXTFLOW_BY_PATH:
        program, words = "nextflow", words[1:]
    variables = call.context(stored, environment)
    inherited = call.options(stored, variables)
    if "pool_option" not in stored:  # Without --pool, the script may have narrowed the pool.
        inherited.pop("GPUWRAP_POOL", None)
    chosen = call.explain_pool(settings.gather([], variables, shim=inherited), stored)
    _start(program, words, environment, inherited | shim.options_to_store([], environment), chosen)


def _start(
    program: str,
    words: list[str],
    environment: dict[str, str],
    options: dict[str, str],
    chosen: Settings,
) -> None:
    programs.require(words[0], environment)
    allowed = shim.pool_to_store(chosen)
    pipeline = Pipeline(words, environment, options, allowed, Console(chosen.verbosity))
    try:
        pipeline.install_shims(for_script=program not in ENGINES)
        if program in ENGINES:
            import_module(f"gpuwrap.engines.{ENGINES[program]}").prepare(pipeline)
        this_job.current.about_to_start()
        _serve_dockers_api(pipeline)
        pipeline.start()
    except (Refusal, OSError):
        pipeline.delete_folder()
        raise


def _serve_dockers_api(pipeline: Pipeline) -> None:
    """If there is a local daemon, have DOCKER_HOST name a private socket in front of it."""
    variables = private.bypass(pipeline.environment)
    try:
        daemon = find_socket([], variables)
    except Refusal:
        return
    if (is_named := bool(variables.get("DOCKER_HOST"))) or os.path.exists(daemon):
        from gpuwrap.docker_api import server
        from gpuwrap.docker_api.agent import Context

        variables = call.context(pipeline.stored, variables)
        context = Context(daemon, pipeline.stored, variables, is_pipeline=True)
        context = context._replace(start_within=intervals.START_WITHIN)
        pipeline.environment["DOCKER_HOST"] = server.start(context, is_default=not is_named)
