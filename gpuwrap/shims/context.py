"""The `Context` of one call of a shim: its options, pool, enclosing job and pipeline."""

import os
import re
from contextlib import suppress

from gpuwrap import console
from gpuwrap.acquire.job import Job
from gpuwrap.gpus import schedulers
from gpuwrap.gpus.device import CUDA_LIST
from gpuwrap.launch.context import Context
from gpuwrap.launch.task import NO_TASK, Task
from gpuwrap.settings.sources import Sources
from gpuwrap.shims import run_folder
from gpuwrap.shims.stored import Shim, host_and_job
from gpuwrap.system import descendants, processes, programs


def of_call(shim: Shim, environment: dict[str, str], task: Task = NO_TASK) -> Context:
    variables = restored_variables(shim, environment)
    return Context(
        sources=Sources(variables, shim_options=shim.options, shim_pool=shim.pool_for(variables)),
        job=Job(),
        task=_in_pipeline(task, shim, variables),
        borrows=shim.borrows,
        # `pipeline` rewrites the caller's list as UUIDs. A copy may be from before or after that.
        pool_copies=(shim.pool.uuids, *shim.pool.lists.values()) if shim.pool else (),
        pipeline=os.path.basename(os.path.dirname(shim.notices)).removeprefix(".gpuwrap-"),
    )


def restored_variables(shim: Shim, environment: dict[str, str]) -> dict[str, str]:
    """`environment`, with the variables that an engine removed. Only gpuwrap reads the result."""
    found = dict(environment)
    if "HOME" not in environment:  # `env -` has cleared it. The calling shell still has it all.
        found = _shell_variables() | found
    if shim.notices:
        found = _engine_variables(shim.notices) | found
    if shim.state_dir:
        found["GPUWRAP_STATE_DIR"] = shim.state_dir
    if shim.borrows and "GPUWRAP_GRANTED" not in found:
        found = _grant_variables(found) | found
    return found


def is_submitted(environment: dict[str, str]) -> bool:
    """Whether this is a batch job that inherited the shims of `exec`, but has its own cards."""
    variables = environment if "HOME" in environment else _shell_variables() | environment
    if not schedulers.job(variables):
        return False
    lease_id = variables.get("GPUWRAP_LEASE", "")
    if not re.fullmatch("[0-9a-f]{16}", lease_id):
        return bool(variables.get(CUDA_LIST))  # A job with no card has left that empty.
    family = processes.ancestry(os.getpid())
    return descendants.can_tag() and not any(descendants.has_tag(pid, lease_id) for pid in family)


def _in_pipeline(task: Task, shim: Shim, variables: dict[str, str]) -> Task:
    """Connect a task to the terminal and the engine of the pipeline that wrote its shim, if any."""
    if not shim.notices:
        if task.warning:
            console.say(task.warning)
        return task
    folder = os.path.dirname(shim.notices)
    task = task._replace(notices=shim.notices, cancel_file=f"{folder}/{run_folder.CANCEL_FILE}")
    if task.warning:  # Only the first task of the run can create the file.
        with suppress(OSError), open(os.path.join(folder, "warned"), "x"):
            task.relay(task.warning)
    # The parents count too, because the shell of a Nextflow task copies the task's stderr.
    engine, same_terminal = run_folder.engine_of(shim.notices, os.getpid(), *task.parents)
    is_here = shim.host_and_job == host_and_job(variables)
    if is_here and same_terminal:  # Relaying would show each message twice.
        task = task._replace(notices="")
    if engine and engine.in_view and engine.pid == os.getpid():  # It has become this shim.
        return task
    ancestors = processes.ancestry(os.getppid())
    if engine and engine.in_view and engine.pid in ancestors:
        # The engine cancels a task by signalling its shell, which may be any process in between.
        return task._replace(parents=(*task.parents, *ancestors[: ancestors.index(engine.pid) + 1]))
    if is_here and not task.folder:  # A Nextflow task can be run by hand, long after its pipeline.
        # If the task's shell has ended, its new parent does not have the run's folder on PATH.
        parent = next((pid for pid in ancestors if not processes.is_subshell(pid)), 1)
        return task._replace(is_orphan=os.fsencode(folder) not in processes.read(parent, "environ"))
    return task


def _shell_variables() -> dict[str, str]:
    for found in map(_variables_of, processes.ancestry(os.getppid())):
        if "HOME" in found or any(name.endswith(("_VISIBLE_DEVICES", "_JOB_ID")) for name in found):
            return found
    return {}


def _grant_variables(variables: dict[str, str]) -> dict[str, str]:
    """The grant of the enclosing `gpuwrap exec` job, for a process that has not inherited it."""
    from gpuwrap.ledger import folder
    from gpuwrap.ledger.ledger import read_snapshot

    for lease in read_snapshot(folder.locate(variables), queue=False).leases:
        if descendants.has_tag(os.getpid(), lease.id):
            return {"GPUWRAP_GRANTED": ",".join(lease.cards), "GPUWRAP_LEASE": lease.mark}
    # A job with no card has no lease, and not every job's processes can be tagged.
    for found in map(_variables_of, processes.ancestry(os.getppid())):
        if "GPUWRAP_GRANTED" in found:
            return {n: found[n] for n in ("GPUWRAP_GRANTED", "GPUWRAP_LEASE") if n in found}
    return {}


def _engine_variables(notices: str) -> dict[str, str]:
    """The engine's scheduler job and lease. They limit its tasks even if it hides them."""
    engine, _ = run_folder.engine_of(notices)
    if not (engine and engine.in_view and engine.pid in processes.ancestry(os.getppid())):
        return {}
    found = _variables_of(engine.pid)
    return {n: found[n] for n in (*schedulers.JOB_VARIABLES, "GPUWRAP_LEASE") if n in found}


def _variables_of(pid: int) -> dict[str, str]:
    return programs.parse_environment(processes.read(pid, "environ"))
