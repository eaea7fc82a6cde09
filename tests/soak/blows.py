"""Kill or stop one job's processes, or damage its record, at the moment that its plan names."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from soak import family, programs
from soak.plan import SIGNALS

_LONGEST_DELAY = 1.5


def deal(job):
    blow = job.plan.blow
    if "step" in blow.moment:
        whose = blow.moment.split()[0]
        with programs.Stepper(job.soak.node.stepper, job.process, blow.step, whose) as stepper:
            if stepper.wait():
                _signal(job)
    elif _await_moment(job):
        {"damage": _damage, "delete": _delete}.get(blow.action, _signal)(job)
    if job.was_killed and job.plan.runtime == "exec" and blow.target == "all":
        _reuse_pid(job)


def _await_moment(job):
    blow, span = job.plan.blow, _LONGEST_DELAY
    if blow.moment == "running":
        span = job.plan.seconds
        if not job.wait_for(lambda: job.account.starts):
            return False
    elif blow.moment == "exec":
        # From here a client creates its container, and then starts it.
        span = 0.5 if job.plan.in_engine else 0.02
        job.wait_for(lambda: job.client.is_gpuwrap)
        job.wait_for(lambda: not job.client.is_gpuwrap)
    time.sleep(blow.fraction * span)
    return True


def _signal(job):
    blow, client, tally = job.plan.blow, job.client, job.soak.tally
    number, role = SIGNALS[blow.action], "waiter" if client.is_gpuwrap else "client"
    helpers = [] if blow.target == "client" else family.helpers(job.plan.number, client)
    helpers = [each for each in helpers if blow.target == "all" or each.is_keeper]
    hit = [each for each in helpers if each.send(number)]
    if blow.target != "keeper" and client.send(number):
        job.was_killed = blow.action != "stop"
        role = "all" if hit else role
        hit.append(client)
    else:
        role = "keeper"
    if not hit:
        return
    tally.count("stops" if blow.action == "stop" else "kills", role)
    tally.count("moments of kills and stops", blow.moment)
    if blow.action == "stop":
        time.sleep(blow.seconds)
        for each in hit:
            each.send(signal.SIGCONT)


def _damage(job):
    record = job.soak.node.state / f"{job.account.lease}.lease"
    how = ["emptied", "truncated", "corrupted"][job.plan.number % 3]
    with suppress(FileNotFoundError), open(record, "r+b") as file:
        if how == "corrupted":
            file.write(b"\xff\0" * 20)
        else:
            file.truncate(60 if how == "truncated" else 0)
        job.soak.tally.count("records", f"leases {how}")


def _delete(job):
    with suppress(FileNotFoundError):
        (job.soak.node.state / f"{job.account.lease}.lease").unlink()
        job.soak.tally.count("records", "leases deleted")


def _reuse_pid(job):
    """Give the dead job's PID to a bystander, who stays until the search for leaks is over."""
    job.process.wait()
    if job.plan.is_guest:
        return
    assert os.getppid() == 1, "the next PID may be chosen only in the soak's own namespace"
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(job.process.pid - 1))
    bystander = subprocess.Popen(["sleep", "infinity"])
    job.soak.bystanders.append(bystander)
    if bystander.pid == job.process.pid:
        job.soak.tally.count("faults", "PID reused")
