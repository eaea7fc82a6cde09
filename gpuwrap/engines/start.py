"""Start an engine or a script as a pipeline: with shims, and a socket for Docker's API."""

import os
from importlib import import_module
from typing import NoReturn

from gpuwrap.acquire.job import Job
from gpuwrap.docker_api import server
from gpuwrap.docker_api.handler import SocketConfig
from gpuwrap.engines import ENGINES, NEXTFLOW_BY_PATH
from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.launch import cardless
from gpuwrap.launch.task import NO_TASK
from gpuwrap.runtimes.docker.settings import local_daemon
from gpuwrap.settings import intervals
from gpuwrap.settings.sources import Sources
from gpuwrap.settings.values import Settings
from gpuwrap.shims import context
from gpuwrap.shims.stored import Shim
from gpuwrap.system import private_socket, programs


def run(
    words: list[str],
    environment: dict[str, str],
    options: dict[str, str],
    settings: Settings,
    job: Job,
    program: str = "",
) -> NoReturn:
    """Become the engine. `options` are those for its shims to store, as GPUWRAP_* variables.

    `program` names the engine, if its file has another name.
    """
    program = program or os.path.basename(words[0])
    programs.require(words[0], environment)
    with Pipeline(words, environment, options, settings, job.id) as pipeline:
        pipeline.install_shims(for_script=program not in ENGINES)
        if program in ENGINES:
            import_module(f"gpuwrap.engines.{ENGINES[program]}").prepare(pipeline)
        cardless.hold(job, settings, words)
        _serve_dockers_api(pipeline)
        pipeline.start()


def from_shim(words: list[str], shim: Shim, environment: dict[str, str]) -> NoReturn:
    """Under `pipeline SCRIPT`, start an engine as `pipeline ENGINE` would, with its options."""
    program = os.path.basename(words[0])
    if program == NEXTFLOW_BY_PATH:
        program, words = "nextflow", words[1:]
    variables = context.restored_variables(shim, environment)
    # Without --pool, the script may have narrowed the pool.
    pool = shim.pool_for(variables) if shim.pool and shim.pool.is_from_option else None
    settings = Sources(variables, shim_options=shim.options, shim_pool=pool).settings()
    options = dict(shim.options)
    options |= {"GPUWRAP_POOL": pool.text} if pool else {}
    options |= Sources(environment).to_store()
    run(words, environment, options, settings, Job(), program)


def _serve_dockers_api(pipeline: Pipeline) -> None:
    """If there is a local daemon, have DOCKER_HOST name a private socket in front of it."""
    variables = private_socket.bypass(pipeline.environment)
    if daemon := local_daemon(variables):
        # The clients are no tasks of the engine's: they have their own way to be told and to leave.
        shared = context.of_call(pipeline.shim, variables)._replace(task=NO_TASK)
        socket = SocketConfig(daemon, shared, start_within=intervals.START_WITHIN)
        is_default = not variables.get("DOCKER_HOST")
        pipeline.environment["DOCKER_HOST"] = server.start(socket, is_default=is_default)
