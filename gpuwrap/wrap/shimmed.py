"""A call of a shim that `passthrough` could not pass on at once."""

import os
import re
from typing import NoReturn

from gpuwrap import runtimes
from gpuwrap.engines import ENGINES, NEXTFLOW_BY_PATH, nextflow
from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors
from gpuwrap.launch.task import NO_TASK, Task
from gpuwrap.runtimes import Action, Command
from gpuwrap.settings.options import TABLE
from gpuwrap.settings.sources import TASK_VARIABLE, has_request
from gpuwrap.shims import context as shim_context
from gpuwrap.shims.stored import JOB_SOCKET, Shim
from gpuwrap.system import programs
from gpuwrap.wrap import command as wrap

# Parts of words that may ask for a GPU on any runtime. Each runtime adds its own `gpu_words`.
_GPU_WORDS = ".com/gpu", "_VISIBLE_DEVICES", "GPUWRAP_"
_CWLTOOL_CIDFILE = r"--cidfile=.*\d{14}-\d{6}\.cid"  # Named after the time, to the microsecond.


def run(shim: Shim, words: list[str], environment: dict[str, str]) -> NoReturn:
    if words[0] == JOB_SOCKET:
        from gpuwrap.docker_api import server

        server.serve_job(shim_context.of_call(shim, environment), *words[1:])
    if words[0] in (*ENGINES, NEXTFLOW_BY_PATH):
        from gpuwrap.engines import start

        start.from_shim(words, shim, environment)
    if shim.real and not programs.locate(words[0], environment):
        words = [shim.real, *words[1:]]
    try:
        command = _read(words, environment)
    except Refusal:
        if words[0] == "exec" or _may_use_gpus(words, environment, shim):
            raise
        runtimes.on_host(words, environment).execute(words, {})
    if _is_left_alone(command, shim, environment):
        command.execute(command.words, {})
    task = NO_TASK if shim.borrows else _task(command)
    try:
        is_launch = command.action in (Action.LAUNCH, Action.ENTER) and not command.on_host
        launch = command.runtime.launch(command) if is_launch else None
    except Refusal:
        if task != NO_TASK or _may_use_gpus(words, environment, shim):
            raise
        command.execute(command.words, {})
    if any(re.fullmatch(_CWLTOOL_CIDFILE, word) for word in command.words):
        task = task._replace(counts_by_naming=True)
    context = shim_context.of_call(shim, command.environment, task)
    try:
        wrap.run(command, context, launch)
    except Refusal as refusal:
        context.task.relay(*refusal.lines)
        raise


def _read(words: list[str], environment: dict[str, str]) -> Command:
    if words[0] != "exec":
        return runtimes.read(words, environment)
    if len(words) == 1:
        raise Refusal("this shim needs a command to run")
    return runtimes.on_host(words[1:], environment)


def _is_left_alone(command: Command, shim: Shim, environment: dict[str, str]) -> bool:
    if command.action is Action.UNSUPPORTED:
        # A job may itself give its cards to a command that gpuwrap cannot rewrite.
        return shim.borrows or not _has_gpu_word(command.words, environment)
    return shim.borrows and shim_context.is_submitted(environment)


def _may_use_gpus(words: list[str], environment: dict[str, str], shim: Shim) -> bool:
    """Judge a line that cannot be read, by its words. False if it is certain to need no card."""
    if _has_gpu_word(words, environment):
        return True
    # Any runtime's subcommands count, since `docker` may be Podman.
    menus = [runtimes.get(name).menu for name in runtimes.main_names()]
    actions = {action for menu in menus for word, action in menu.actions() if word in words[1:]}
    is_compose = any("compose" in word for word in words)  # Its GPUs are named in its files.
    if Action.START in actions or (is_compose and Action.COMPOSE in actions):
        return True
    if shim.borrows and Action.ENTER in actions:
        return True
    if Action.LAUNCH not in actions:
        return False
    plain = runtimes.read([words[0], "run"], environment)
    return plain.runtime.may_add_gpus(plain)


def _has_gpu_word(words: list[str], environment: dict[str, str]) -> bool:
    runtime = runtimes.get(os.path.basename(words[0]))
    if any(map(environment.get, [TASK_VARIABLE, *runtime.gpu_variables])):
        return True
    if any(part in word for word in words for part in (*_GPU_WORDS, *runtime.gpu_words)):
        return True
    devices = [word[word.index("/dev/") :].partition(":")[0] for word in words if "/dev/" in word]
    paths = list(map(os.path.normpath, devices))
    return any(vendor.cards_among(paths) for vendor in vendors.every())


def _task(command: Command) -> Task:
    """The engine's request for this launch. It is taken out of the variables that the job gets."""
    if command.action not in (Action.LAUNCH, Action.ENTER):
        return NO_TASK
    environment = command.environment
    if name := environment.pop(TASK_VARIABLE, ""):
        variables = [entry.variable for entry in TABLE if entry.variable in environment]
        options = {each: environment.pop(each) for each in variables}
        return Task(name=name, options=options, can_use_cpu=not has_request(options))
    return nextflow.task(command) or NO_TASK
