"""In a called shim: work out the variables, options and pipeline that apply to this call."""

import os
from contextlib import suppress

from gpuwrap import console
from gpuwrap.engines import pipeline
from gpuwrap.gpus import schedulers
from gpuwrap.launch.task import Task
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.settings.values import Settings
from gpuwrap.shims import script
from gpuwrap.system import descendants, processes, programs


def context(stored: dict[str, str], environment: dict[str, str]) -> dict[str, str]:
    """`environment`, with the variables that an engine removed. Only gpuwrap reads the result."""
    found = dict(environment)
    if "HOME" not in environment:  # `env -` has cleared it. The calling shell still has it all.
        found = _shell_variables() | found
    if "notices" in stored:
        found = _engine_variables(stored["notices"]) | found
    if "GPUWRAP_STATE_DIR" in stored:
        found["GPUWRAP_STATE_DIR"] = stored["GPUWRAP_STATE_DIR"]
    if "borrows" in stored and "GPUWRAP_GRANTED" not in found:
        found = _grant_variables(found) | found
    return found


def options(stored: dict[str, str], variables: dict[str, str]) -> dict[str, str]:
    """The stored options. The stored pool applies only on its host, in its job, during its run."""
    found = {name: text for name, text in stored.items() if name.startswith("GPUWRAP_")}
    is_over = "notices" in stored and not os.path.exists(stored["notices"])
    if "pool" in stored and stored["place"] == script.place(variables) and not is_over:
        found["GPUWRAP_POOL"] = stored["pool"] or ","  # An empty value would count as unset.
    return found


def explain_pool(chosen: Settings, stored: dict[str, str]) -> Settings:
    """Make messages say where the stored pool came from, since the user never typed its UUIDs."""
    choice = chosen.pool
    if not choice or "source" not in stored or choice.text != (stored["pool"] or ","):
        return chosen
    lasting = "" if "notices" in stored else ", as it was when `gpuwrap shim` ran"
    copied_from = stored["source"] + lasting, stored["remedy"]
    return chosen._replace(pool=choice._replace(copied_from=copied_from))


def join_pipeline(task: Task, stored: dict[str, str], variables: dict[str, str]) -> None:
    """Connect a task to the terminal and the engine of the pipeline that wrote its shim, if any."""
    if "notices" not in stored:
        if task.warning:
            console.say(task.warning)
        return
    task.notices = stored["notices"]
    run_folder = os.path.dirname(task.notices)
    task.cancel_file = os.path.join(run_folder, pipeline.CANCEL_FILE)
    if task.warning:  # Only the first task of the run can create the file.
        with suppress(OSError), open(os.path.join(run_folder, "warned"), "x"):
            task.relay(task.warning)
    # The parents count too, because the shell of a Nextflow task copies the task's stderr.
    engine, same_terminal = pipeline.engine_of(task.notices, os.getpid(), *task.parents)
    here = stored["place"] == script.place(variables)
    if here and same_terminal:  # Relaying would show each message twice.
        task.notices = ""

    ancestors = processes.ancestry(os.getppid())
    if engine and engine.in_view and engine.pid in ancestors:
        # The engine cancels a task by signalling its shell, which may be any process in between.
        task.parents += ancestors[: ancestors.index(engine.pid) + 1]
    elif here and not task.folder:  # A Nextflow task can be run by hand, long after its pipeline.
        # If the task's shell has ended, its new parent does not have the run's folder on PATH.
        parent = next((pid for pid in ancestors if not processes.is_subshell(pid)), 1)
        task.is_orphan = os.fsencode(run_folder) not in processes.read(parent, "environ")


def _shell_variables() -> dict[str, str]:
    for found in map(_variables_of, processes.ancestry(os.getppid())):
        if "HOME" in found or any(name.endswith(("_VISIBLE_DEVICES", "_JOB_ID")) for name in found):
            return found
    return {}


def _grant_variables(variables: dict[str, str]) -> dict[str, str]:
    """The grant of the enclosing `gpuwrap exec` job, for a process that has not inherited it."""
    for lease in read_snapshot(folder.locate(variables), queue=False).leases:
        if descendants.has_tag(os.getpid(), lease.caller.id):
            return {"GPUWRAP_GRANTED": ",".join(lease.cards), "GPUWRAP_LEASE": lease.mark}
    # A job with no card has no lease, and not every job's processes can be tagged.
    for found in map(_variables_of, processes.ancestry(os.getppid())):
        if "GPUWRAP_GRANTED" in found:
            return {n: found[n] for n in ("GPUWRAP_GRANTED", "GPUWRAP_LEASE") if n in found}
    return {}


def _engine_variables(notices: str) -> dict[str, str]:
    """The engine's scheduler job and lease. They limit its tasks even if it hides them."""
    engine, _ = pipeline.engine_of(notices)
    if not (engine and engine.in_view and engine.pid in processes.ancestry(os.getppid())):
        return {}
    found = _variables_of(engine.pid)
    return {n: found[n] for n in (*schedulers.JOB_VARIABLES, "GPUWRAP_LEASE") if n in found}


def _variables_of(pid: int) -> dict[str, str]:
    return programs.parse_environment(processes.read(pid, "environ"))
