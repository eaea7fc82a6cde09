"""Snakemake's local executor, with each job's request for GPUs handed to gpuwrap's shims.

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
import runpy
import shlex
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import gpuwrap_cluster_options as cluster
import snakemake.resources
from snakemake.exceptions import SpawnedJobError
from snakemake.executors import local
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

SETTINGS = json.loads(Path(__file__).with_suffix(".json").read_text())
HOST_SHIM = SETTINGS["host_shim"]
SHIMS = os.path.dirname(HOST_SHIM)
HOOK_FILES = runpy.run_path(SETTINGS["hook_files"])
FAULTS = Path(__file__).with_name("faults")
# True in a Snakemake with software deployment plugins, where one of those starts a job's container.
HAS_RUN_ARGS = hasattr(local, "RunArgs")

GPU_OPTION = re.compile(SETTINGS["gpu_option"])
# The resources that are evaluated before any job, to see whether their rule is marked.
MAY_ASK = re.compile(r"(?i)gpu|gres|vram|extra|option|^slurm$")
SHARE_NAME = re.compile(r"gpu_memory(_(?P<unit>[mg]i?b))?")
AS_COMMAND = r"(?m)(^|[;&|(]|\b(do|exec|srun|then|time) )[ \t]*(\w+=\S* +)*(\S*/)?"
CALLS_GPUWRAP = re.compile(AS_COMMAND + r"gpuwrap(-exec)?\s")
STARTS_CONTAINER = re.compile(
    AS_COMMAND + r"(?P<runtime>apptainer|singularity|docker|podman)( +-\S+)* +(run|exec)\b"
)

HAD_SPARE_ATTEMPT: set[str] = set()
"""The names of the jobs that have been run again because they were packed."""

common_settings = local.common_settings


class Executor(local.Executor):
    _has_started = _has_explained = False

    def run_job(self, job: Any) -> None:
        # Not in __init__: Snakemake sets its own signal handler after it has made its executors.
        if self.workflow.is_main_process and not self._has_started:
            self._has_started = True
            is_main_thread = threading.current_thread() is threading.main_thread()
            for number in signal.SIGINT, signal.SIGTERM:
                if is_main_thread and callable(handler := signal.getsignal(number)):
                    signal.signal(number, functools.partial(_cancel, handler))
        # A wrapper script or the Snakefile may have put the real runtimes before the shims.
        folders = os.get_exec_path()
        if folders[0] != SHIMS and not (self._is_spawned() and self._shares_one_grant(job)):
            os.environ["PATH"] = os.pathsep.join([SHIMS, *folders])
        if SETTINGS["explains"] and self.workflow.is_main_process and not self._has_explained:
            self._explain(job)
        super().run_job(job)

    def handle_job_error(self, job: Any) -> None:
        """Give each retry its own grant, and a packed job one spare attempt on a whole card."""
        super().handle_job_error(job)
        if self._is_spawned() and self._gpu_members(job):
            # A retry here would have the same grant. The main process retries, and asks anew.
            for member in job.jobs if job.is_group() else [job]:
                member.rule.restart_times = 0
        members = self._gpu_members(job) if self.workflow.is_main_process else []
        names = set(map(_task_name, members)) - HAD_SPARE_ATTEMPT
        if any(HOOK_FILES["was_packed"](SHIMS, name) for name in names):
            HAD_SPARE_ATTEMPT.update(names)
            _say(f"{min(names)} failed while it shared a GPU, and packing may be the cause")
            # The scheduler now sees an attempt to spare, and counts up to this one's number again.
            job._attempt -= 1

    def _explain(self, job: Any) -> None:
        """Say once in a run whether jobs that ask for nothing get a GPU."""
        if job.is_group() or job.is_norun or _asked(job).amount or _starts(job.rule):
            return
        if self._count(job) == "":
            self._has_explained = True
            _say(
                "no rule says that it needs a GPU, so every job that would see one takes one."
                " To avoid that, mark the GPU rules: --set-resources RULE:gpu=1"
            )
        elif self._runs_in_container(job) and self._would_see_gpus(job):
            self._has_explained = True
            _say(
                "GPUs go only to rules that ask for one."
                f" To give one to {job.name} too: --set-resources {job.name}:gpu=1"
            )

    def run_single_job(self, job: Any) -> Any:
        if fault := self._resources_fault(job):
            return self.pool.submit(_refuse, fault)
        if self._needs_host_shim(job):
            return self.pool.submit(self.cached_or_run, job, self.spawn_job, job)
        if self._gpu_members(job) and (fault := self._container_fault(job)):
            return self.pool.submit(_refuse, f"rule {job.name} cannot get a GPU: {fault}")
        return super().run_single_job(job)

    def run_group_job(self, job: Any) -> None:
        """Jobs that a pipe or a service joins run at once, so they take their cards at once."""
        for fault in filter(None, map(self._resources_fault, job)):
            _refuse(fault)
        if not self._needs_host_shim(job):
            super().run_group_job(job)
            return
        members = [] if self._shares_one_grant(job) else self._gpu_members(job)
        names = " and ".join(sorted({each.name for each in members}))
        joined = f"a pipe or a service joins GPU jobs of {names}"
        if len(members) > 1 and not all(map(self._runs_in_container, members)):
            _refuse(
                f"{joined}, which only containers can keep to GPUs of their own."
                " Give each a container, or use a file between them."
            )
        counts = [self._count(each) for each in members]
        if len(members) > 1 and not all(re.fullmatch(r"[0-9]*|0?\.[0-9]+", n) for n in counts):
            _refuse(f"{joined}, which get their GPUs together. Give each a fixed number of GPUs.")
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
        variables = self._request(job)
        if self._shares_one_grant(job):
            # The pipeline's shims would divide the cards. With those last on PATH, `gpuwrap-exec`
            # adds its own, which give each container all of them.
            folders = sorted(os.get_exec_path(), key=lambda f: os.path.exists(f"{f}/gpuwrap-exec"))
            variables.append(f"PATH={os.pathsep.join(folders)}")
        return shlex.join(["env", *variables, HOST_SHIM, "sh", "-c", command])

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
        if self._is_spawned() or self._has_schedulers_cards():
            return False  # This process has the cards already.
        members = self._gpu_members(job)
        return len(members) > 1 or not all(map(self._runs_in_container, members))

    def _is_spawned(self) -> bool:
        return not (self.workflow.is_main_process or self.workflow.remote_exec)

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

    def _resources_fault(self, job: Any) -> str:
        try:
            _read(job.resources)
        except cluster.Unreadable as error:
            if not self._has_schedulers_cards():
                return (
                    f"cannot tell how many GPUs {str(error)!r} in rule {job.name} asks for."
                    f" Give the count: --set-resources {job.name}:gpu=1"
                )
        return ""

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
        members = self._gpu_members(job) or [job]
        first = members[0]
        counts = [self._count(each) for each in members]
        count = str(sum(map(_whole_cards, counts))) if members[1:] and any(counts) else counts[0]
        request = {"TASK": _task_name(first), "GPUS": count}
        if count != "0":
            request["TIME"] = _time(members)
            request["MEMORY"] = "" if members[1:] else _memory(first)
        if not self._has_schedulers_cards():  # A scheduler matches models, by the site's own names.
            request["MODEL"] = _model(first)
        elif not first.resources.get("gpu") and _has_slurm_gpu_option(first):
            # Such a count may span nodes, or be in words that only the scheduler knows.
            request |= {"GPUS": "all", "OPTIONAL": "1"}
        return [
            f"GPUWRAP_{key}={_safe(text)}" for key, text in request.items() if text or key == "GPUS"
        ]

    def _gpu_members(self, job: Any) -> list[Any]:
        members = sorted(job, key=lambda each: each.name) if job.is_group() else [job]
        return [each for each in members if self._count(each) != "0"]

    def _shares_one_grant(self, job: Any) -> bool:
        """Whether these are joined jobs that ask for nothing. They all use the same cards."""
        members = self._gpu_members(job)
        return len(members) > 1 and not any(map(self._count, members))

    def _count(self, job: Any) -> str:
        """How many cards the job gets. Empty is gpuwrap's default request: -n, or else one."""
        if job.is_norun or job.rule.is_template_engine:
            return "0"
        if amount := _asked(job).amount:
            return str(amount)
        if _starts(job.rule) in ("apptainer", "singularity"):  # They inherit the job's cards.
            return ""
        return "" if not self._has_marked_rule and self._would_see_gpus(job) else "0"

    def _would_see_gpus(self, job: Any) -> bool:
        """Whether the job would see GPUs without gpuwrap."""
        options = getattr(self.workflow.deployment_settings, "apptainer_args", None)
        if options is None or not self._runs_in_container(job):
            return True
        return bool(SETTINGS["runtime_adds_gpus"] or GPU_OPTION.search(options))

    @functools.cached_property
    def _has_marked_rule(self) -> bool:
        """Whether any rule says that it uses a GPU. If so, the others get none."""
        return any(map(_is_marked, self.workflow.rules))


class _Share(int):
    """A count below 1. To Snakemake it is 1, where the number itself would be rounded to 0."""

    fraction = 1.0

    def __reduce__(self) -> Any:
        return int, (1,)  # Resources are pickled for scripts, which cannot import this module.


def _keep_shares() -> None:
    """Where Snakemake has a class for one resource, that class is what rounds it."""
    if not (resource := getattr(snakemake.resources, "Resource", None)):
        return
    initialise = resource.__init__

    @functools.wraps(initialise)
    def keep_share(self: Any, name: str, value: Any, *more: Any, **options: Any) -> None:
        if isinstance(value, float) and 0 < value < 1 and cluster.COUNT_NAME.fullmatch(name):
            share = _Share(1)
            share.fraction = value
            value = share
        initialise(self, name, value, *more, **options)

    resource.__init__ = keep_share


def _task_name(job: Any) -> str:
    """The rule's name, and in brackets what tells the job from the rule's others."""
    wildcards = ", ".join(map(str, job.wildcards or ()))
    return _safe(f"{job.name} ({wildcards})" if wildcards else job.name)


def _safe(value: str) -> str:
    """Apptainer has a shell read the values of --env in double quotes, so little is let through."""
    return re.sub(r"[^\w .,:/+()-]", "_", value)


def _read(resources: Any) -> Any:
    return cluster.from_resources(
        {name: getattr(value, "fraction", value) for name, value in resources.items()}
    )


def _asked(job: Any) -> Any:
    try:
        return _read(job.resources)
    except cluster.Unreadable:  # Unless a scheduler has given it cards, the job is refused.
        return cluster.Asked("1")


def _model(job: Any) -> str:
    return str(_asked(job).model or job.resources.get("gpu_manufacturer") or "")


def _memory(job: Any) -> str:
    """The share that the job asks for, as --memory takes it. Empty if it asks for none."""
    for name, value in job.resources.items():
        if value and (found := SHARE_NAME.fullmatch(name)):
            return f"{value}{found['unit'] or ''}"
    return ""


def _has_slurm_gpu_option(job: Any) -> bool:
    options = job.resources.get("gres"), job.resources.get("slurm_extra")
    return any(re.search("gpu|-G", str(each)) for each in options)


def _whole_cards(count: str) -> int:
    """The cards to set aside for one of several joined jobs. A share takes a whole one."""
    return int(count) if count.isdigit() else 1


def _starts(rule: Any) -> str:
    """The program with which a rule's own command asks for GPUs, if it does."""
    constants = rule.run_func.__code__.co_consts if rule.run_func else ()
    text = "\n".join(each for each in constants if isinstance(each, str))
    if CALLS_GPUWRAP.search(text):
        return "gpuwrap"
    found = STARTS_CONTAINER.search(text)
    return found["runtime"] if found and GPU_OPTION.search(text) else ""


def _is_marked(rule: Any) -> bool:
    """Whether a rule's resources ask for a GPU, or its command does so itself."""
    if _starts(rule):
        return True
    resources, alone = rule.resources, copy.copy(rule)
    for name in filter(MAY_ASK.search, resources):
        # Evaluate it apart from the others, which may fail without a job. Even a profile's plain
        # value is a function.
        alone.resources = type(resources)({key: resources[key] for key in (name, "_cores")})
        try:
            found = alone.expand_resources({}, rule.input, 1)
            if _read({name: found.get(name, "")}).wants_gpu:
                return True
        except cluster.Unreadable:
            return True
        except Exception:  # The value depends on a job's wildcards or input.
            if cluster.COUNT_NAME.fullmatch(name) or SHARE_NAME.fullmatch(name):
                return True
    return False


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


def _say(message: str) -> None:
    print(f"gpuwrap: {message}", file=sys.stderr, flush=True)


def _refuse(message: str) -> None:
    """Fail the job. For any other error, Snakemake would print a traceback."""
    _say(message)
    raise SpawnedJobError


def _cancel(handler: Any, *arguments: Any) -> None:
    """On a signal Snakemake lets running jobs finish, and it counts a waiter as running."""
    with contextlib.suppress(OSError):
        Path(SETTINGS["cancel_file"]).touch()
    handler(*arguments)


def _missing() -> list[str]:
    # Imported late, because these modules may be the ones that are importing this plugin.
    from snakemake.jobs import Job
    from snakemake.rules import Rule
    from snakemake.workflow import Workflow

    needed = {
        local.Executor: "run_job run_single_job run_group_job job_args_and_prepare"
        " format_job_exec spawn_job cached_or_run handle_job_error",
        Workflow: "is_main_process remote_exec rules",
        Rule: "expand_resources input is_template_engine resources run_func",
        Job: "_attempt is_group is_norun is_run name resources rule wildcards "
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


def _is_first_to_load() -> bool:
    """Whether this is the run's own Snakemake, and not one that it starts for a job."""
    first = Path(__file__).with_name("first")
    try:
        first.touch(exist_ok=False)
    except OSError:
        return False
    atexit.register(first.unlink, missing_ok=True)  # A wrapper may start another afterwards.
    return True


_keep_shares()
# The first process to load this is `snakemake --version`. At its exit, all plugins are registered.
if not FAULTS.exists():
    atexit.register(_write_faults)
elif _is_first_to_load():
    atexit.register(HOOK_FILES["ask_for_table"], SHIMS)
