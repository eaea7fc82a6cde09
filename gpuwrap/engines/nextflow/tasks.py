"""In a shim: recognise the launch of a Nextflow task, and find its request and its shell."""

import os
import re
from contextlib import suppress

from gpuwrap import console
from gpuwrap.engines.nextflow import wishes
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import Command
from gpuwrap.system import processes
from gpuwrap.task import Task

# Within a `bash -c` string, where Nextflow escapes a path with backslashes.
_SCRIPT = re.compile(r"(?<!\S)(/(?:\\.|[^\s\\])*)/\.command\.(?:sh|run)\b")
_EXPORT = re.compile(rf"""(\beval |\n)export (?:{wishes.VISIBILITY})=(?:"[^"\n]*"|'')(?=\n|;)""")
_FORKED_WITHOUT_EXEC = 0x40


def recognise(command: Command) -> Task | None:
    folder = _work_folder(command.words[-2:])
    if not folder:
        return None
    shell = _shell()
    facts = wishes.read(folder)
    if facts:
        # Someone may run another user's .command.run by hand.
        with suppress(OSError):
            os.close(os.open(os.path.join(folder, wishes.RECEIPT), os.O_CREAT | os.O_WRONLY, 0o666))
    _keep_visibility(command)
    if command.module == "host":
        facts.pop("container_options", None)
    settings = wishes.settings(facts)
    if command.module == "host" and settings == wishes.NO_CARD and _calls_gpuwrap(folder):
        settings = {}
    return Task(settings, facts.get("name", ""), folder, shell)


def _work_folder(words: list[str]) -> str:
    """From the script's path: `env -` strips the variables, and `scratch` moves elsewhere."""
    for word in words:
        embedded = [re.sub(r"\\(.)", r"\1", path) for path in _SCRIPT.findall(word)]
        for folder in os.path.dirname(word), *embedded:
            if os.path.isabs(folder) and os.path.isfile(os.path.join(folder, ".command.run")):
                return folder
    return ""


def _shell() -> int:
    """The process that runs .command.run. Its subshells, our parent among them, outlive it."""
    pid = os.getppid()
    words = processes.read(pid, "cmdline")
    while _is_subshell(pid) and (found := processes.stat(pid)):
        pid = found.parent
        if processes.read(pid, "cmdline") != words:
            raise Refusal("the task's shell has ended, so it will not run")
    return pid


def _is_subshell(pid: int) -> bool:
    fields = processes.read(pid, "stat").rpartition(b") ")[2].split()
    forked = bool(fields) and int(fields[6]) & _FORKED_WITHOUT_EXEC
    return bool(forked) and processes.read(pid, "cmdline").partition(b"\0")[0].endswith(b"bash")


def _keep_visibility(command: Command) -> None:
    """The `env` scope is exported inside the container, where it would overrule the grant."""
    word, dropped = _EXPORT.subn(r"\1true", command.words[-1])
    if dropped:
        command.words[-1] = command.rest[-1] = word
        console.say("ignoring the choice of GPUs in the pipeline's `env` scope")


def _calls_gpuwrap(folder: str) -> bool:
    """Such a script asks for its own cards, and needs to see the pool."""
    with open(os.path.join(folder, ".command.sh"), "rb") as file:
        return bool(re.search(rb"(?m)^[^#\n]*(?<![\w.-])gpuwrap[\"']?\s", file.read()))
