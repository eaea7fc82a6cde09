"""Snakemake's local executor, with each job's `gpu` resource handed to gpuwrap's shims.

A copy of this file runs as an executor plugin in Snakemake's Python, which has no gpuwrap.
It subclasses Snakemake's internals, which are no public API. List each one it uses in `_missing`.
"""

# mypy: disable-error-code="import-not-found, misc"

import atexit
import contextlib
import copy
import functools
import inspect
import json
import os
import re
import shlex
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from snakemake.exceptions import SpawnedJobError
from snakemake.executors import local
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

SETTINGS = json.loads(Path(__file__).with_suffix(".json").read_text())
HOST_SHIM = SETTINGS["host_shim"]
SHIMS = os.path.dirname(HOST_SHIM)
FAULTS = Path(__file__).with_name("faults")
# True in a Snakemake with software deployment plugins, where one of those starts a job's container.
HAS_RUN_ARGS = hasattr(local, "RunArgs")

common_settings = local.common_settings


class Executor(local.Executor):
    _has_started = False

    def run_job(self, job: Any) -> None:
        # Not in __init__: Snakemake sets its own signal handler after it has made its executors.
        if self.workflow.is_main_process and not self._has_started:
            self._has_started = True
            is_main_thread = threading.current_thread() is threading.main_thread()
            for number in signal.SIGINT, signal.SIGTERM:
                if is_main_thread and callable(handler := signal.getsignal(number)):
                    signal.signal(number, functools.partial(_cancel, handler))
        # A wrapper script or the Snakefile may have put the real runtimes before the shims.
        if (folders := os.get_exec_path())[0] != SHIMS:
            os.environ["PATH"] = os.pathsep.join([SHIMS, *folders])
        super().run_job(job)

    def run_single_job(self, job: Any) -> Any:
        if self._needs_host_shim(job):
            return self.pool.submit(self.cached_or_run, job, self.spawn_job, job)
        if _count(job) != "0" and (fault := self._container_fault(job)):
            return self.pool.submit(_refuse, f"rule {job.name} cannot get a GPU: {fault}")
        return super().run_single_job(job)

    def run_group_job(self, job: Any) -> None:
        """Jobs that a pipe or a service joins run at once, so they take their cards at once."""
        if not self._needs_host_shim(job):
            super().run_group_job(job)
            return
        members = _gpu_members(job)
        names = " and ".join(sorted({each.name for each in members}))
        joined = f"a pipe or a service joins GPU jobs of {names}"
        if len(members) > 1 and not all(map(self._runs_in_container, members)):
            _refuse(
                f"{joined}, which only containers can keep to GPUs of their own."
                " Give each a container, or use a file between them."
            )
        if len(set(map(_model, members))) > 1:
            _refuse(
                f"{joined}, which get their GPUs together but ask for different models."
                " Give them the same gpu_model, or use a file between them."
            )
        self.spawn_job(job)

    def format_job_exec(self, job: Any) -> str:
        command: str = super().format_job_exec(job)
        if not self._needs_host_shim(job):
            return command
        return shlex.join(["env", *self._request(job), HOST_SHIM, "sh", "-c", command])

    def job_args_and_prepare(self, job: Any) -> Any:
        """Jobs are threads that share one environment, so each request goes on a command line."""
        arguments, request = super().job_args_and_prepare(job), self._request(job)
        if HAS_RUN_ARGS:
            if self._has_container(job):
                prefix = shlex.join(["env", *request])
                decorate = arguments.software_env.managed_decorate_shellcmd
                own = arguments.software_env = copy.copy(arguments.software_env)
                own.managed_decorate_shellcmd = lambda command: f"{prefix} {decorate(command)}"
            return arguments
        call = inspect.signature(local.run_wrapper).bind(*arguments)
        # The inner quotes keep Singularity before 3.10 from splitting a list at its commas.
        pairs = [f'"{pair}"' if "," in pair else pair for pair in request]
        options = shlex.join(word for pair in pairs for word in ("--env", pair))
        call.arguments["singularity_args"] = f"{call.arguments['singularity_args']} {options}"
        return call.args

    def _needs_host_shim(self, job: Any) -> bool:
        """Whether the whole job runs under `gpuwrap-exec`, and not just one container."""
        is_spawned = not (self.workflow.is_main_process or self.workflow.remote_exec)
        if is_spawned or self._has_schedulers_cards():
            return False  # This process has the cards already.
        members = _gpu_members(job)
        return len(members) > 1 or not all(map(self._runs_in_container, members))

    def _has_schedulers_cards(self) -> bool:
        """`start.prepare` empties these variables. A scheduler that grants cards replaces one."""
        lists = SETTINGS["no_cards"].items()
        return self.workflow.remote_exec and any(os.environ.get(n) != empty for n, empty in lists)

    def _runs_in_container(self, job: Any) -> bool:
        return self._has_container(job) and not job.is_run  # A `run:` block is on the host.

    def _has_container(self, job: Any) -> bool:
        if HAS_RUN_ARGS:
            return any(layer.spec.kind == "container" for layer in _layers(job))
        methods = {method.name for method in self.workflow.deployment_settings.deployment_method}
        return "APPTAINER" in methods and bool(job.container_img_url)

    def _container_fault(self, job: Any) -> str:
        """Why the job's container would be started with no shim in front of it, if it would."""
        if not self._has_container(job):
            return ""
        if not HAS_RUN_ARGS:
            runtime = "apptainer" if shutil.which("apptainer") else "singularity"
        elif (outermost := _layers(job)[-1]).spec.kind == "container":
            runtime = outermost.settings.runtime.item_to_choice()
        else:
            return f"its container is within {outermost.spec.kind}. Make the container outermost."
        if shutil.which(runtime, path=SHIMS):
            return ""
        return (
            f"there is no shim for {runtime}. Use apptainer, singularity, docker or podman,"
            " and have it on PATH when gpuwrap starts."
        )

    def _request(self, job: Any) -> list[str]:
        members = _gpu_members(job) or [job]
        first = members[0]
        name = ":".join([first.name, *map(str, first.wildcards or ())])
        count = str(sum(int(_count(each)) for each in members)) if members[1:] else _count(first)
        request = {"TASK": name, "GPUS": count}
        if count != "0":
            request["TIME"] = _time(members)
        slurm_options = first.resources.get("gres"), first.resources.get("slurm_extra")
        if not self._has_schedulers_cards():  # A scheduler matches models, by the site's own names.
            request["MODEL"] = _model(first)
        elif count == "0" and any(re.search("gpu|-G", str(each)) for each in slurm_options):
            request |= {"GPUS": "all", "OPTIONAL": "1"}
        # Apptainer has a shell evaluate the values of --env, so special characters are replaced.
        safe = {key: re.sub(r"[^\w .,:/+-]", "_", value) for key, value in request.items()}
        return [f"GPUWRAP_{key}={value}" for key, value in safe.items() if value]


def _gpu_members(job: Any) -> list[Any]:
    members = sorted(job, key=lambda each: each.name) if job.is_group() else [job]
    return [each for each in members if _count(each) != "0"]


def _count(job: Any) -> str:
    """A model alone asks for one card, as it does of Snakemake's Slurm executor."""
    resources = job.resources
    implied = resources.get("nvidia_gpu", 1 if resources.get("gpu_model") else 0)
    return str(resources.get("gpu", implied) or 0)


def _model(job: Any) -> str:
    return str(job.resources.get("gpu_model") or job.resources.get("gpu_manufacturer") or "")


def _time(members: list[Any]) -> str:
    """Their longest `runtime`, which is in minutes, if each has one of at most a year."""
    minutes = [each.resources.get("runtime") for each in members]
    known = all(isinstance(each, int | float) and 0 < each <= 366 * 1440 for each in minutes)
    return f"{max(minutes) * 60:.0f}" if known else ""


def _layers(job: Any) -> list[Any]:
    """The job's software environments, from the innermost out."""
    layers = [job.software_env]
    while layers[-1] is not None:
        layers.append(layers[-1].within)
    return layers[:-1]


def _refuse(message: str) -> None:
    """Fail the job. For any other error, Snakemake would print a traceback."""
    print(f"gpuwrap: {message}", file=sys.stderr, flush=True)
    raise SpawnedJobError


def _cancel(handler: Any, *arguments: Any) -> None:
    """On a signal Snakemake lets running jobs finish, and it counts a waiter as running."""
    with contextlib.suppress(OSError):
        Path(SETTINGS["cancel_file"]).touch()
    handler(*arguments)


def _missing() -> list[str]:
    # Imported late, because these modules may be the ones that are importing this plugin.
    from snakemake.jobs import Job
    from snakemake.workflow import Workflow

    needed = {
        local.Executor: "run_job run_single_job run_group_job job_args_and_prepare"
        " format_job_exec spawn_job cached_or_run",
        Workflow: "is_main_process remote_exec",
        Job: "is_group is_run name resources wildcards "
        + ("software_env" if HAS_RUN_ARGS else "container_img_url"),
    }
    faults = [
        f"{owner.__name__}.{name}"
        for owner, names in needed.items()
        for name in names.split()
        if not hasattr(owner, name) and name not in owner.__init__.__code__.co_names
    ]
    if HAS_RUN_ARGS:
        from snakemake_interface_software_deployment_plugins import EnvBase

        function, argument = "RunArgs", "software_env"
        if not hasattr(EnvBase, "managed_decorate_shellcmd"):
            faults.append("EnvBase.managed_decorate_shellcmd")
    else:
        function, argument = "run_wrapper", "singularity_args"
    if argument not in inspect.signature(getattr(local, function, lambda: None)).parameters:
        faults.append(f"{function}({argument})")
    if ExecutorPluginRegistry().get_plugin("local").executor is not Executor:
        faults.append("a way to replace its local executor")
    return faults


def _write_faults() -> None:
    try:
        faults = _missing()
    except (AttributeError, ImportError) as error:
        faults = [str(error)]
    FAULTS.write_text(f"it lacks what gpuwrap's plugin uses: {', '.join(faults)}" if faults else "")


# The first process to load this is `snakemake --version`. At its exit, all plugins are registered.
if not FAULTS.exists():
    atexit.register(_write_faults)
