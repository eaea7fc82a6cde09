"""cwltool, with each step's CUDARequirement handed to gpuwrap's shims.

    python cwltool_hooks.py CWLTOOL ARGS...   runs cwltool
    python cwltool_hooks.py                   only checks that the hooks work with this cwltool

A copy of this file runs in cwltool's Python, which may be as old as 3.8 and has no gpuwrap.
It subclasses cwltool's internals, which are no public API. List each one that it uses in `check`.
"""

# mypy: disable-error-code="attr-defined, has-type, import-not-found, misc"

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import json
import logging
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from cwltool import main, process
from cwltool.argparser import arg_parser
from cwltool.builder import Builder
from cwltool.command_line_tool import CommandLineTool
from cwltool.context import LoadingContext, RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.executors import MultithreadedJobExecutor, SingleJobExecutor
from cwltool.job import ContainerCommandLineJob, JobBase
from cwltool.workflow import default_make_tool
from schema_salad.utils import yaml_no_ts

SETTINGS = json.loads(Path(sys.argv[0]).with_suffix(".json").read_text())
POOL_SIZE, HOST_SHIM = SETTINGS["pool_size"], SETTINGS["host_shim"]
SHIMS: str = os.path.dirname(HOST_SHIM)
HOOK_FILES = runpy.run_path(SETTINGS["hook_files"])

CWLTOOL = "http://commonwl.org/cwltool#"
CUDA = f"{CWLTOOL}CUDARequirement"
# Hints that cwltool ignores: Arvados's two, and cwltool's own where its namespace is not declared.
KNOWN_HINT = re.compile(r".*\b(CUDA|ROCm)Requirement")
GPU_HINT = re.compile(SETTINGS["gpu_hint"])
YEAR = 366 * 86400  # The most that --time takes.
OLDER_NAMES = {
    "cudaComputeCapability": "cudaComputeCapabilityMin",
    "cudaDeviceCountMin": "deviceCountMin",
    "cudaDeviceCountMax": "deviceCountMax",
}
ROCM_NAMES = {
    "cudaDeviceCountMin": "rocmDeviceCountMin",
    "cudaDeviceCountMax": "rocmDeviceCountMax",
}


class Tool(CommandLineTool):
    """Hides the requirement from cwltool, which would check it against the whole machine."""

    def get_requirement(self, feature: str) -> Any:
        return (None, None) if feature == CUDA else super().get_requirement(feature)

    def job(self, job_order: Any, report: Any, runtimeContext: Any) -> Any:
        step = runtimeContext.name or process.shortname(self.tool.get("id", "job"))
        spare = SpareAttempt(functools.partial(super().job, job_order, report), runtimeContext)
        may_repeat = SETTINGS["packs"] and self.may_run_twice(runtimeContext)
        callback = functools.partial(spare.report_unless_due, report) if may_repeat else report
        for job in super().job(job_order, callback, runtimeContext):
            if isinstance(job, Step):  # Otherwise its result is in the cache.
                job.task_name = _task_name(step, job.name)
                job.spare, spare.first = spare, job
            yield job

    def may_run_twice(self, runtimeContext: Any) -> bool:
        """Not if the step may have changed its inputs, or if each job's provenance is recorded."""
        names = "InplaceUpdateRequirement", f"{CWLTOOL}InplaceUpdateRequirement"
        is_in_place = any(self.get_requirement(name)[0] for name in names)
        return not (is_in_place or runtimeContext.research_obj)

    def evalResources(self, builder: Any, runtimeContext: Any) -> Any:
        resources = super().evalResources(builder, runtimeContext)
        if request := self.request(builder):
            count = min(int(request["GPUWRAP_GPUS"].partition("-")[0]), POOL_SIZE)
            # --parallel adds cudaDevices when a job starts, and subtracts cudaDeviceCount after.
            resources.update(cudaDeviceCount=count, cudaDevices=count)
        return resources

    def make_job_runner(self, runtimeContext: Any) -> Any:
        runner = super().make_job_runner(runtimeContext)
        other = issubclass(runner, ContainerCommandLineJob) and runtimeContext.user_space_docker_cmd
        has_no_shim = other and os.path.dirname(shutil.which(other) or "") != SHIMS
        if has_no_shim and self.gpu_requirement():
            raise WorkflowException(
                f"gpuwrap: a step cannot get a GPU under {other}, for which there is no shim."
                " Use Docker, --podman, --singularity or --no-container."
            )
        return type(runner.__name__, (Step, runner), {"request_of": self.request})

    def gpu_requirement(self) -> Any:
        """The requirement or hint with which the step asks for GPUs, if any."""
        if cuda := super().get_requirement(CUDA)[0]:
            return cuda
        hints = [each for each in reversed(self.hints) if GPU_HINT.search(each["class"])]
        known = [each for each in hints if KNOWN_HINT.fullmatch(each["class"])]
        if hints and not known:
            raise WorkflowException(
                f"gpuwrap: cannot tell how many GPUs the hint {hints[0]['class']} asks for."
                " Give the step a cwltool:CUDARequirement, with cudaDeviceCountMin: 0 for none."
            )
        return known[0] if known else None

    def request(self, builder: Any) -> dict[str, str]:
        """The variables that ask a shim for the GPUs of one job."""
        cuda = self.gpu_requirement()
        if not cuda:
            return {}
        variables = _criteria(cuda)
        least, most = _counts(cuda, builder)
        if most == 0:
            return {"GPUWRAP_GPUS": "0"}
        if least == 0:
            least, variables["GPUWRAP_OPTIONAL"] = 1, "1"
        if least < most and re.search(r"runtime\W+cudaDeviceCount", json.dumps(self.tool)):
            # The command is written before the GPUs are granted, so it cannot be given a range.
            least = most = max(least, min(most, _usable_cards(**variables)))
        return {**variables, "GPUWRAP_GPUS": f"{least}-{most}" if least < most else str(least)}


class SpareAttempt:
    """cwltool retries nothing. This runs a step once more if it has failed while it was packed."""

    def __init__(self, make_jobs: Any, context: Any) -> None:
        self.first: Any = None
        """The job of the first attempt."""
        self._make_jobs, self._context = make_jobs, context
        self._is_due = False

    def report_unless_due(self, report: Any, outputs: Any, status: str) -> None:
        """In place of the first attempt's callback. The workflow hears only of the last attempt."""
        job = self.first
        is_wanted = job and status != "success" and not os.path.exists(SETTINGS["cancel_file"])
        if is_wanted and HOOK_FILES["was_packed"](SHIMS, job.task_name):
            # It may hold files that a container's root has made, which cannot be removed.
            with contextlib.suppress(OSError):
                shutil.rmtree(job.outdir)
                os.mkdir(job.outdir, 0o700)
                self._is_due = True
        if not self._is_due:
            report(outputs, status)

    def run_if_due(self, running: Any, *arguments: Any, **options: Any) -> None:
        """Call this once the first attempt's `run` has returned, with the same arguments."""
        if not self._is_due:
            return
        self._is_due = False
        message = "gpuwrap: %s failed while it shared a GPU, and packing may be the cause"
        logging.getLogger("cwltool").warning(message, self.first.task_name)
        context = self._context.copy()
        context.outdir = self.first.outdir  # The executor cleans up only the folders that it knows.
        with running.workflow_eval_lock:
            job = next(self._make_jobs(context))
        job.task_name, job.spare = self.first.task_name, self
        job.run(running, *arguments, **options)


class Step:
    """Mixed into each of cwltool's job classes, to pass the job's request to a shim."""

    def run(self, *arguments: Any, **options: Any) -> None:
        builder = self.builder
        builder.requirements = [each for each in builder.requirements if each["class"] != CUDA]
        builder.hints = [each for each in builder.hints if each["class"] != CUDA]
        request = self.request_of(builder)
        if request and 0 < (self.timelimit or 0) <= YEAR:
            request["GPUWRAP_TIME"] = str(self.timelimit)
        self.variables = {**request, "GPUWRAP_TASK": self.task_name} if request else {}
        on_host = not isinstance(self, ContainerCommandLineJob)
        if on_host and request:
            self.command_line = [HOST_SHIM, *self.command_line]
            self.environment.update(self.variables)
        elif on_host:  # cwltool unsets these variables, which would let the step see every card.
            self.environment.update(SETTINGS["no_cards"])
        super().run(*arguments, **options)
        self.spare.run_if_due(*arguments, **options)

    def create_runtime(self, env: dict[str, str], *arguments: Any) -> Any:
        """Called only for a container. `env` is the environment of the runtime's command."""
        env.update(self.variables)
        return super().create_runtime(env, *arguments)

    def _execute(self, runtime: Any, env: Any, context: Any, monitor: Any = None) -> None:
        """Take over the time limit, because cwltool's timer would count the wait for cards."""
        if self.variables and self.timelimit and not self.mpi_procs:
            monitor = functools.partial(self._start_timer, self.timelimit, monitor)
            self.timelimit = None
        super()._execute(runtime, env, context, monitor)

    def _start_timer(self, seconds: int, monitor: Any, job: Any) -> None:
        threading.Thread(target=self._stop_after, args=(seconds, job), daemon=True).start()
        if monitor:
            monitor(job)

    def _stop_after(self, seconds: int, job: Any) -> None:
        while job.poll() is None and _is_in_shim(job.pid):
            time.sleep(0.1)
        try:
            job.wait(seconds)
        except subprocess.TimeoutExpired:
            message = "[job %s] ran for its time limit of %d seconds, and is being stopped"
            logging.getLogger("cwltool").warning(message, self.name, seconds)
            job.terminate()


def _task_name(step: str, job: str) -> str:
    """cwltool names a step's jobs STEP, STEP_2 and so on, which may also be other steps' names."""
    return step if job == step else f"{step} ({job.rpartition('_')[2]})"


def _is_in_shim(pid: int) -> bool:
    """Whether a job still waits: its arguments name the shims' folder, or are empty during exec."""
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False
    return not words or os.fsencode(SHIMS) in words


def _field(cuda: Any, name: str) -> Any:
    values = map(cuda.get, [name, OLDER_NAMES.get(name), ROCM_NAMES.get(name)])
    return next((value for value in values if value is not None), None)


def _criteria(cuda: Any) -> dict[str, str]:
    capability = _field(cuda, "cudaComputeCapability")
    if isinstance(capability, list):
        # The last comma keeps a list of one from being read as a minimum.
        capability = "".join(f"{each}," for each in capability)
    given = {
        "GPUWRAP_COMPUTE_CAPABILITY": capability,
        "GPUWRAP_CUDA_VERSION": _field(cuda, "cudaVersionMin"),
        "GPUWRAP_MODEL": "amd" if cuda["class"].endswith("ROCmRequirement") else "",
    }
    return {name: str(value) for name, value in given.items() if value}


def _counts(cuda: Any, builder: Any) -> tuple[int, int]:
    counts = []
    for name in "cudaDeviceCountMin", "cudaDeviceCountMax":
        value = builder.do_eval(_field(cuda, name))
        if value is None:
            continue
        if not (found := re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", str(value))):
            raise WorkflowException(f"gpuwrap: {name} is {value!r}; give a whole number of GPUs")
        counts.append(int(found[1]))
    least, most = (counts[0], counts[-1]) if counts else (1, 1)
    if least > most:
        raise WorkflowException(
            f"gpuwrap: cudaDeviceCountMin is {least}, which is above cudaDeviceCountMax, {most}"
        )
    return least, most


@functools.lru_cache
def _usable_cards(**criteria: str) -> int:
    """How many cards of the pool meet the criteria. If it fails, the launch will say why."""
    request = {"GPUWRAP_TASK": "count", "GPUWRAP_GPUS": "all", "GPUWRAP_DRY_RUN": "1"}
    environment = {**os.environ, **criteria, **request}
    result = subprocess.run([HOST_SHIM, "true"], env=environment, capture_output=True, check=False)
    found = re.search(rb"\bGPUWRAP_COUNT=([0-9]+)", result.stdout)
    return int(found[1]) if found else 0


def make_tool(description: Any, context: Any) -> Any:
    if isinstance(description, dict) and description.get("class") == "CommandLineTool":
        return Tool(description, context)
    return default_make_tool(description, context)


def set_up_schemas(options: Any) -> None:
    """Make cwltool accept the older names of the requirement's fields too."""
    main.setup_schema(options, None)
    for version, (name, text) in list(process.custom_schemas.items()):
        process.use_custom_schema(version, name, _with_older_names(text))


@functools.lru_cache
def _with_older_names(text: str) -> str:
    schema = yaml_no_ts().load(text)
    for record in schema["$graph"]:
        fields = record["fields"] if record.get("name") == "CUDARequirement" else {}
        for name in OLDER_NAMES.keys() & fields.keys():
            types = fields[name]["type"]
            fields[name]["type"] = types if "null" in types else ["null", *types]
            fields[OLDER_NAMES[name]] = fields[name]
    return json.dumps(schema)


def execute(options: Any, tool: Any, job_order: Any, context: Any, **more: Any) -> Any:
    if not options.parallel:
        executor = SingleJobExecutor()
    else:
        limit = getattr(options, "parallel_max", 0)
        executor = MultithreadedJobExecutor(limit) if limit else MultithreadedJobExecutor()
        # Steps that share cards are limited by their cores alone.
        executor.max_cuda = sys.maxsize if SETTINGS["shares"] else POOL_SIZE
        context.select_resources = executor.select_resources
    for number in signal.SIGINT, signal.SIGTERM:
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, functools.partial(_cancel, handler))
    return executor(tool, job_order, context, **more)


def _cancel(handler: Any, *arguments: Any) -> None:
    """On a signal, cwltool waits for its jobs. Cancel those that wait, or they would start."""
    with contextlib.suppress(OSError):
        Path(SETTINGS["cancel_file"]).touch()
    handler(*arguments)


def check() -> str | int | None:
    """For `sys.exit`: why the hooks do not work with this cwltool, or None if they do."""
    if CUDA not in getattr(process, "supportedProcessRequirements", [CUDA]):
        return int(SETTINGS["no_cuda_status"])
    if not inspect.isfunction(JobBase.__init__):
        return "its job classes are compiled, and cannot be extended"
    needed = {
        Builder: "do_eval hints requirements",
        CommandLineTool: "evalResources get_requirement job make_job_runner",
        ContainerCommandLineJob: "create_runtime run",
        JobBase: "_execute builder command_line environment mpi_procs name outdir run timelimit",
        LoadingContext: "construct_tool_object",
        MultithreadedJobExecutor: "select_resources",
        RuntimeContext: "copy name outdir research_obj select_resources user_space_docker_cmd"
        " workflow_eval_lock",
        main: "main run setup_schema",
        process: "custom_schemas shortname use_custom_schema",
    }
    missing = [
        f"{owner.__name__}.{name}"
        for owner, names in needed.items()
        for name in names.split()
        if not hasattr(owner, name) and name not in _set_by_init(owner)
    ]
    taken = inspect.signature(getattr(main, "main", lambda: None)).parameters
    given = "custom_schema_callback", "executor", "loadingContext"
    missing += [f"main({name})" for name in given if name not in taken]
    return f"it lacks {', '.join(missing)}" if missing else None


def _set_by_init(owner: Any) -> tuple[str, ...]:
    return owner.__init__.__code__.co_names if inspect.isfunction(owner.__init__) else ()


def run() -> Any:
    words = [*os.environ.get("CWLTOOL_OPTIONS", "").split(), *sys.argv[1:]]
    options = arg_parser().parse_args(words)
    context = LoadingContext({**vars(options), "construct_tool_object": make_tool})
    atexit.register(HOOK_FILES["ask_for_table"], SHIMS)
    return main.run(
        loadingContext=context,
        executor=functools.partial(execute, options),
        custom_schema_callback=functools.partial(set_up_schemas, options),
    )


del sys.argv[0]
sys.exit(run() if sys.argv else check())
