"""Where a shim script enters gpuwrap, with the arguments `NAME=VALUE... -- PROGRAM ARGS...`.

Shims outlast releases, so that form and this module's name must stay. Most calls pass straight
through, and for those nothing is imported that a bare interpreter has not loaded. A call that may
need cards goes on to `cli.shim_launch`.
"""

import os
import sys

from gpuwrap import console, runtimes
from gpuwrap.engines import ENGINES, NEXTFLOW_BY_PATH, nextflow
from gpuwrap.errors import Refusal
from gpuwrap.launch.task import Task
from gpuwrap.runtimes import Action, Command
from gpuwrap.system import programs

TASK = "GPUWRAP_TASK"
# Parts of words that may ask for a GPU on any runtime. Each runtime adds its own `gpu_words`.
_GPU_WORDS = ".com/gpu", "_VISIBLE_DEVICES", "GPUWRAP_"
# A line that cannot be read is passed through, unless it has one of these words.
_STARTS = "start", "restart", "restore", "clone"
_LAUNCHES = "create", "exec", "run", "shell", "test"


def main() -> int:
    programs.prepare()
    split = sys.argv.index("--")
    stored = {name: text for name, _, text in (word.partition("=") for word in sys.argv[1:split])}
    environment = programs.original_environment()
    if stored.get("lent"):  # The shim has set LD_LIBRARY_PATH only for this Python.
        del environment["LD_LIBRARY_PATH"]
    words = sys.argv[split + 1 :]
    try:
        if words[0] in (*ENGINES, NEXTFLOW_BY_PATH):
            from gpuwrap.cli import pipeline

            pipeline.run_from_shim(words, stored, environment)
        if "real" in stored and not programs.locate(words[0], environment):
            words[0] = stored["real"]
        command = _read(words, environment)
        if command.action == Action.COMPOSE_STOP:
            command.action = Action.PASS
        if command.action == Action.ENTER:
            asks = command.runtime.asks_on_entering(command)
            command.action = Action.LAUNCH if asks else Action.PASS
        is_launch = command.action == Action.LAUNCH
        task = _task(command) if is_launch and "borrows" not in stored else None
        if not _is_for_gpuwrap(command, words, task):
            command.execute(command.words, {})
        programs.collect_less_often()
        from gpuwrap.cli import shim_launch

        shim_launch.run(command, task or Task({}), stored)
    except (Refusal, OSError, MemoryError) as error:
        return console.fail(error)
    return 0


def _read(words: list[str], environment: dict[str, str]) -> Command:
    """A line that cannot be read is run as it is, if it is certain to need no card."""
    if words[0] == "exec":
        if len(words) == 1:
            raise Refusal("this shim needs a command to run")
        return runtimes.on_host(words[1:], environment)
    try:
        return runtimes.read(words, environment)
    except Refusal:
        if _may_ask(words, environment) or any(word in _STARTS for word in words):
            raise
        if any(word in _LAUNCHES for word in words):
            plain = runtimes.read([words[0], "run"], environment)
            if plain.runtime.may_add_gpus(plain):
                raise
    return runtimes.on_host(words, environment).execute(words, {})


def _is_for_gpuwrap(command: Command, typed: list[str], task: Task | None) -> bool:
    if command.on_host:
        # An engine's task with no request is left to its GPU flags, and on the host it has none.
        return not (task and task.folder and not task.settings)
    if command.action not in (Action.LAUNCH, Action.UNSUPPORTED):
        return command.action != Action.PASS
    # Reading a line can add the GPU options that its program stands for, as with nvidia-docker.
    if task or _may_ask(typed, command.environment) or len(command.words) > len(typed):
        return True
    return command.action == Action.LAUNCH and command.runtime.may_add_gpus(command)


def _may_ask(words: list[str], environment: dict[str, str]) -> bool:
    """A quick test, without parsing. False means that the line asks for no GPU."""
    runtime = runtimes.get(os.path.basename(words[0]))
    if any(map(environment.get, [TASK, *runtime.gpu_variables])):
        return True
    if any(part in word for word in words for part in (*_GPU_WORDS, *runtime.gpu_words)):
        return True
    paths = [word[word.index("/dev/") :].partition(":")[0] for word in words if "/dev/" in word]
    if not paths:
        return False
    from gpuwrap.gpus import vendors

    return any(each.cards_among(list(map(os.path.normpath, paths))) for each in vendors.every())


def _task(command: Command) -> Task | None:
    """The engine's request for this launch. It is taken out of the variables that the job gets."""
    environment = command.environment
    if name := environment.pop(TASK, ""):
        from gpuwrap.settings.options import TABLE

        asked = [entry.variable for entry in TABLE if entry.variable in environment]
        return Task({each: environment.pop(each) for each in asked}, name)
    return nextflow.task(command)
