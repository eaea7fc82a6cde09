"""Kill or stop one job's processes, or damage its record, at the moment that its plan names."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from soak import processes, programs
from soak.node import find_job
from soak.plan import SIGNALS
from soak.tally import SURVIVORS

_LONGEST_DELAY = 1.5


def inject(job):
    fault = job.plan.fault
    if fault.action == "cancel":
        _cancel(job)
    elif fault.action == "gpuwrap kill":
        with job.gate:
            _kill_by_command(job)
    elif "step" in fault.moment:
        whose = fault.moment.split()[0]
        with programs.Tracer(job.soak.node.tracer, job.process, fault.step, whose) as tracer:
            if tracer.wait():
                _signal(job)
    elif _await_moment(job):
        {"damage": _damage, "delete": _delete}.get(fault.action, _signal)(job)
    if job.was_killed and job.plan.runtime == "exec" and fault.target == "all":
        _reuse_pid(job)


def _await_moment(job):
    fault, span = job.plan.fault, _LONGEST_DELAY
    if fault.moment == "running":
        span = job.plan.seconds
        if not job.wait_for(lambda: job.report.starts):
            return False
    elif fault.moment == "exec":
        # After the exec, a runtime's client takes a while to create and start its container.
        span = 0.5 if job.plan.in_oci_container else 0.02
        job.wait_for(lambda: job.client.is_gpuwrap)
        job.wait_for(lambda: not job.client.is_gpuwrap)
    time.sleep(fault.fraction * span)
    return True


def _signal(job):
    fault, client, tally = job.plan.fault, job.client, job.soak.tally
    number, role = SIGNALS[fault.action], "waiter" if client.is_gpuwrap else "client"
    helpers = [] if fault.target == "client" else processes.helpers(job.plan.number, client)
    helpers = [each for each in helpers if fault.target == "all" or each.is_keeper]
    needed = [each for each in helpers if not (each.is_keeper or each.is_sampler)]
    hit = [each for each in helpers if each.send(number)]
    # The client may have detached, or have failed for want of a helper before its own signal.
    if fault.target != "keeper" and (client.send(number) or set(needed) & set(hit)):
        job.was_killed = fault.action != "stop"
        role = "all" if hit else role
        hit.append(client)
    else:
        role = "keeper"
    if not hit:
        return
    tally.count("stops" if fault.action == "stop" else "kills", role)
    tally.count("moments of kills and stops", fault.moment)
    if fault.action == "stop":
        time.sleep(fault.seconds)
        for each in hit:
            each.send(signal.SIGCONT)


def _cancel(job):
    """This races with the job's turn, so it may come too late. If not, the job must never run."""
    node = job.soak.node
    key = job.wait_for(lambda: find_job(node.state, job.plan.name, ["wait"]) or job.report.starts)
    if isinstance(key, str):
        job.was_cancelled = f"cancelled {key}" in node.ask("cancel", key)
        job.soak.tally.count("cancels", "in time" if job.was_cancelled else "too late")


def _kill_by_command(job):
    """The job's gate is shut, so only `kill` can end it."""
    plan, soak = job.plan, job.soak
    if plan.fault.moment == "queued":
        is_there = job.wait_until_known()
    else:
        is_there = job.wait_for(lambda: job.has_started)
    time.sleep(plan.fault.fraction * 0.3)
    if not is_there:
        return
    is_by_name = plan.has_own_name and not plan.is_compose
    selection = ["--name", plan.name] if is_by_name else [each.lease for each in job.reports]
    words = ["kill", "--grace=1s", *selection]
    options = {"in_inner_namespace": plan.in_inner_namespace, "stderr": subprocess.STDOUT}
    killer = soak.node.start(words, plan.uid, **options)
    said = killer.communicate()[0].decode()
    job.was_killed = True

    ended = re.findall(r"^(killed|cancelled) (\w+)$", said, re.MULTILINE)
    # A deleted record hides its job, and a job cannot be killed once something else has ended it.
    hidden = job.node_faults & {"folder deleted", "queue damaged"}
    if killer.returncode == 0 and ended and not hidden:
        soak.referee.note_killed(plan)
        for _, job_id in ended:
            if (soak.node.state / f"{job_id}.lease").exists():
                soak.tally.fail(SURVIVORS, f"{plan} still has its cards after: {said}")
        soak.tally.count("calls of gpuwrap kill", ended[0][0])
    elif "Traceback" not in said and (job.node_faults or plan.after):
        soak.tally.count("calls of gpuwrap kill", "met another fault")
    else:
        soak.tally.fail(SURVIVORS, f"{plan} was not killed: {said}")


def _damage(job):
    record = job.soak.node.state / f"{job.report.lease}.lease"
    how = ["emptied", "truncated", "corrupted"][job.plan.number % 3]
    with suppress(FileNotFoundError), open(record, "r+b") as file:
        if how == "corrupted":
            file.write(b"\xff\0" * 20)
        else:
            file.truncate(60 if how == "truncated" else 0)
        job.soak.tally.count("records", f"leases {how}")


def _delete(job):
    with suppress(FileNotFoundError):
        (job.soak.node.state / f"{job.report.lease}.lease").unlink()
        job.soak.tally.count("records", "leases deleted")


def _reuse_pid(job):
    """Give the dead job's PID to an unrelated process, which lives until the search for leaks."""
    job.process.wait()
    if job.plan.in_inner_namespace:
        return
    assert os.getppid() == 1, "the next PID may be chosen only in the soak's own namespace"
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(job.process.pid - 1))
    bystander = subprocess.Popen(["sleep", "infinity"])
    job.soak.bystanders.append(bystander)
    if bystander.pid == job.process.pid:
        job.soak.tally.count("faults", "PID reused")
