"""In a shim: recognise the launch of a Nextflow task, and find its request and its shell."""

import os
import re

from gpuwrap import console
from gpuwrap.engines.gpu_options import GPU_FLAG, GPU_OPTION
from gpuwrap.engines.nextflow import request
from gpuwrap.errors import Cancelled, Refusal
from gpuwrap.gpus import vendors
from gpuwrap.launch.task import Task
from gpuwrap.runtimes import Command
from gpuwrap.settings.request import Request
from gpuwrap.system import processes

# The task's script within a `bash -c` string, where Nextflow escapes a path with backslashes.
_SCRIPT = re.compile(r"(?<!\S)(/(?:\\.|[^\s\\])*)/\.command\.(?:sh|run)\b")
_LISTS = "|".join(name for vendor in vendors.every() for name in vendor.all_lists)
_EXPORT = re.compile(
    rf"""(\beval |\n)export (?:{_LISTS}|CUDA_DEVICE_ORDER)=(?:"[^"\n]*"|'')(?=\n|;)"""
)
# Matches `CUDA_VISIBLE_DEVICES=0,1`, but not an empty value or one taken from a variable.
_FIXED_CARDS = re.compile(
    rf"""(?m)^[^#\n]*?\b((?:{"|".join(vendors.no_cards())})(?:=|["']\] *= *)["']?(\d[\d,]*))"""
)
_NO_HOOK = (
    "Nextflow runs without this gpuwrap's hook, so a CPU task with a GPU flag takes a GPU."
    " Put `gpuwrap pipeline` right before `nextflow`, or run `gpuwrap shim` again."
)


def recognise(command: Command) -> Task | None:
    if not (folder := _work_folder(command.words[-2:])):
        return None
    info, on_host = request.read_info(folder), command.on_host
    settings = request.settings(info, on_host=on_host)
    task = Task(
        name=info.get("name", ""),
        folder=folder,
        options=settings,
        time=info.get("time", ""),
        can_use_cpu=not request.needs_gpu(info, on_host=on_host),
        is_retry_alone=info.get("had_spare_attempt") == "true",
        refusal=request.refusal(info),
        waits_folder=os.path.join(folder, ".command.gpuwrap.waits"),
        parents=(_shell(),),
    )
    if "marked" not in info and not settings and GPU_FLAG.search(" ".join(command.words)):
        task = task._replace(warning=_NO_HOOK)
    if not on_host:
        _drop_env_scope_cards(command)
    elif runtime := info.get("runtime"):
        return _without_shim(task, runtime, info)
    elif (starts := info.get("script_starts")) and settings == request.NO_CARD:
        # Apptainer inherits the task's grant, even if a module puts it ahead of its shim. Docker,
        # Podman and gpuwrap ask for their own cards, so their task must see the whole pool.
        inherits = starts in ("apptainer", "singularity")
        return task._replace(options=request.DEFAULT if inherits else {})
    elif own := _cards_in_script(folder):
        console.say(f"{own.origin} decides which GPUs this task gets; remove it to use any")
        return task._replace(request=own)
    return task


def _without_shim(task: Task, runtime: str, info: dict[str, str]) -> Task:
    """For a runtime with no shim, the hook first runs `gpuwrap-exec true`. GPU tasks fail here."""
    options = task.options or request.DEFAULT
    if runtime == "sudo":
        refusal = Refusal(
            "with docker.sudo this task would use a GPU without a lease",
            "Set docker.sudo = false and join the docker group, or use Podman or Apptainer.",
        )
        if task.can_use_cpu and not GPU_OPTION.search(info["run_options"]):
            options = request.NO_CARD
    else:
        refusal = Refusal(
            f"under {runtime} this task would use a GPU without a lease",
            "Use Docker, Podman, Apptainer or Singularity. For a CPU task, set accelerator = 0.",
        )
    return task._replace(options=options, refusal=refusal)


def _cards_in_script(folder: str) -> Request | None:
    """Nothing hides cards on the host, so a script that names cards must lease exactly those."""
    with open(os.path.join(folder, ".command.sh"), errors="replace") as file:
        choices = _FIXED_CARDS.findall(file.read())
    names = dict.fromkeys(name for _, listed in choices for name in listed.split(",") if name)
    return Request(f"the script's {choices[0][0]}", named=tuple(names)) if names else None


def _work_folder(words: list[str]) -> str:
    """Found from the script's path, since `env -` clears variables and `scratch` changes folder."""
    for word in words:
        embedded = [re.sub(r"\\(.)", r"\1", path) for path in _SCRIPT.findall(word)]
        for folder in os.path.dirname(word), *embedded:
            if os.path.isabs(folder) and os.path.isfile(os.path.join(folder, ".command.run")):
                return folder
    return ""


def _shell() -> int:
    """The PID of the shell that runs .command.run. Its subshells survive if it is killed."""
    pid = os.getppid()
    words = processes.read(pid, "cmdline")
    while processes.is_subshell(pid) and (found := processes.stat(pid)):
        pid = found.parent
        if processes.read(pid, "cmdline") != words:
            raise Cancelled("the task's shell has ended, so it will not run")
    return pid


def _drop_env_scope_cards(command: Command) -> None:
    """The `env` scope is exported inside the container, where it would overrule the grant."""
    word, dropped = _EXPORT.subn(r"\1true", command.words[-1])
    if dropped:
        command.words[-1] = command.rest[-1] = word
        console.say("ignoring the choice of GPUs in the pipeline's `env` scope")
