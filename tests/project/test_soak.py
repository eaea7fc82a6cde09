"""A short soak, and proof that it can fail."""

import os
import re
import subprocess
import sys
from collections import Counter

import pytest
from rig import CHECKOUT
from soak import plan, tally
from soak.referee import Referee

pytestmark = pytest.mark.timeout(900)

# Each sabotage below is code that removes one safeguard from every gpuwrap process of a soak.
REPLACE = """
def replace(owner, name, value):
    getattr(owner, name)  # After a rename, fail here rather than sabotage nothing.
    setattr(owner, name, value)
"""
# Everyone gets the lock at once. The pause stands for being preempted between reading and writing.
NO_LOCK = """
import filelock, time
from gpuwrap.ledger.transaction import Transaction
add = Transaction.add
replace(filelock, "lock_descriptor", lambda *_, **__: True)
replace(Transaction, "add", lambda *given, **named: time.sleep(0.02) or add(*given, **named))
"""
# A container counts as ended as soon as its client has.
NO_CONTAINER_CHECK = """
from gpuwrap.ledger.liveness import BUSY, ENDED
from gpuwrap.ledger.work import ContainerRun
by_client = lambda *_, client_ended, **__: ENDED if client_ended else BUSY
replace(ContainerRun, "from_runtime", by_client)
"""
# Nothing shows that a lease whose record was deleted still has a keeper.
NO_LEASE_LOCKS = """
from gpuwrap.ledger.lease_locks import LeaseLocks
replace(LeaseLocks, "take", lambda *_: None)
"""
# Only a keeper can end a lease.
NO_RECOVERY = """
from gpuwrap.ledger import liveness, work
replace(work.Processes, "from_kernel", lambda *_, **__: liveness.BUSY)
"""
# No job counts against a --limit.
NO_LIMIT = """
from gpuwrap.placement.usage import Usage
replace(Usage, "_running_like", lambda *_: 0)
"""
# Whatever an --after names seems to have ended.
NO_AFTER = """
from gpuwrap.jobs import dependencies
replace(dependencies, "progress", lambda *_: dependencies.NOTHING_SEEN)
"""
# `kill` reports the jobs that it would end, and signals none.
FALSE_KILL = """
from gpuwrap.jobs import killing
replace(killing._Killer, "run", killing._Killer.preview)
"""
ALONE = "--groups alone"
NO_FAULTS = "--runtimes exec --forked=1 --job-faults=0 --node-fault-every=0"
# For each safeguard: its sabotage, the soak's options, and what the soak must then find.
SABOTAGES = {
    "the lock": (NO_LOCK, f"{NO_FAULTS} {ALONE}", tally.DOUBLE_BOOKINGS),
    "the container check": (
        NO_CONTAINER_CHECK,
        f"--runtimes exec docker {ALONE} --actions kill --moments running"
        " --job-faults=0.5 --node-fault-every=0",
        tally.DOUBLE_BOOKINGS,
    ),
    "lease locks": (
        NO_LEASE_LOCKS,
        f"--runtimes exec {ALONE} --actions kill --node-fault-every=50 --forked=1",
        tally.DOUBLE_BOOKINGS,
    ),
    "--limit": (NO_LIMIT, f"{NO_FAULTS} --groups limit", tally.OVER_LIMIT),
    "--after": (NO_AFTER, f"{NO_FAULTS} --groups after", tally.EARLY_STARTS),
}


def soak(*options, module="soak"):
    """Run a soak. Return its exit status, its totals by heading, and all its output."""
    result = subprocess.run(
        [sys.executable, "-m", module, *options],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT / "tests")},
        capture_output=True,
        text=True,
        check=False,
    )
    rows = re.findall(r"^\| ([\w -]+) \| ([\d,]+) \|", result.stdout, re.MULTILINE)
    totals = {name: int(count.replace(",", "")) for name, count in rows}
    return result.returncode, totals, result.stdout + result.stderr


@pytest.mark.parametrize("safeguard", SABOTAGES)
def test_a_sabotage_replaces_names_that_exist(safeguard):
    subprocess.run([sys.executable, "-c", REPLACE + SABOTAGES[safeguard][0]], check=True)


def test_each_way_in_has_a_twentieth_of_the_mix():
    mix, leases = plan.Mix(job_faults=0), Counter()
    for number in range(0, 5000 * plan.NUMBERS_PER_GROUP, plan.NUMBERS_PER_GROUP):
        first = mix.draw(1, number)
        for job in first, *(mix.draw(1, each, first, first.pool) for each in first.others_of_group):
            leases[plan.WAY_IN[job.runtime]] += len(job.workloads)
    assert min(leases[way] for way in plan.WAYS_IN) > leases.total() / 20


def job(number, quarters=4, **more):
    return plan.Plan(number, request=plan.Request("1", 1, 1, quarters), **more)


def project(number, cards):
    return job(number, runtime="docker compose", pool=tuple(range(cards)))


@pytest.mark.parametrize(
    ("plans", "finding"),
    [
        ([job(100), job(200)], tally.DOUBLE_BOOKINGS),
        ([job(100, 1), job(200, 3)], None),
        ([job(100, 1), job(200, 2), job(300, 2)], tally.DOUBLE_BOOKINGS),
        ([project(100, cards=1)], None),
        ([project(100, cards=3)], tally.DOUBLE_BOOKINGS),
        ([project(100, cards=1), project(200, cards=1)], tally.DOUBLE_BOOKINGS),
        ([project(100, cards=1), job(200, 1)], tally.DOUBLE_BOOKINGS),
        ([job(100, 1, group="packed"), job(200, 1)], None),
        ([job(100, 1, group="packed"), job(200, 1, uid=2)], tally.MIXED_USERS),
        ([job(100, 1, limit=2), job(110, 1, limit=2)], None),
        ([job(100, 1, limit=1), job(110, 1, limit=1)], tally.OVER_LIMIT),
        ([job(100, 1), job(110, 1, after=plan.After(100, False))], tally.EARLY_STARTS),
        ([job(110, 1, after=plan.After(100, False)), job(100, 1)], tally.EARLY_STARTS),
    ],
)
def test_the_referee_judges_jobs_that_run_on_one_card_at_once(tmp_path, plans, finding):
    findings, running = set(), []
    referee = Referee(tmp_path, lambda *_: None, lambda heading, *_: findings.add(heading))
    for each in plans:
        referee.expect(each)
    for number in (number for each in plans for number in each.workloads):
        referee.read(f"{number} starts card lease {' '.join(running)}")
        running.append(str(number))
    assert findings == {finding} - {None}


@pytest.mark.soak
def test_no_card_is_shared_or_leaked(unshare, docker_daemon, podman_store, apptainer):
    status, totals, said = soak(
        "--leases=330",
        "--kills=25",
        "--node-fault-every=25",
        "--forked=0.5",
        "--card-milliseconds=10",
    )
    assert status == 0, said
    assert totals["leases"] >= 330 and totals["kills"] >= 25
    assert all(f" {way} " in re.search(r"\| leases .*", said)[0] for way in plan.WAYS_IN)
    for fault in "daemon restarted", "daemon hung", "driver hung", "disk full", "boot id changed":
        assert fault in said
    assert "state folder deleted" in said and "leases deleted" in said


@pytest.mark.soak
@pytest.mark.parametrize("safeguard", SABOTAGES)
def test_the_soak_finds_a_fault_without(unshare, docker_daemon, safeguard):
    code, options, finding = SABOTAGES[safeguard]
    status, totals, said = soak(
        "--leases=1500", "--kills=0", "--sabotage", REPLACE + code, *options.split()
    )
    assert status == 1 and totals[finding] > 0, said


@pytest.mark.soak
def test_the_soak_finds_a_job_that_outlives_gpuwrap_kill(unshare):
    options = *NO_FAULTS.split(), "--job-faults=4", "--actions", "gpuwrap kill", "--moments=running"
    status, totals, said = soak(*options, "--sabotage", REPLACE + FALSE_KILL)
    assert status == 1 and totals[tally.SURVIVORS] > 0 and "it still runs" in said, said


@pytest.mark.soak
@pytest.mark.parametrize(
    ("runtime", "stride"), [("exec", 1), ("docker", 11), ("docker -d", 11), ("apptainer", 11)]
)
def test_a_kill_at_each_step(unshare, docker_daemon, apptainer, runtime, stride):
    status, kills, said = soak("--runtimes", runtime, f"--every={stride}", module="soak.steps")
    assert status == 0, said
    assert len(kills) == 3 and min(kills.values()) * stride >= 20, said


@pytest.mark.soak
@pytest.mark.parametrize(
    ("runtime", "code", "finding"),
    [("docker -d", NO_CONTAINER_CHECK, "a double booking"), ("exec", NO_RECOVERY, "a leak")],
    ids=["the container check", "recovery"],
)
def test_the_steps_find_a_fault_without(unshare, docker_daemon, runtime, code, finding):
    options = "--runtimes", runtime, "--cases=keeper", "--sabotage", REPLACE + code
    status, _, said = soak(*options, module="soak.steps")
    assert status == 1 and finding in said, said
