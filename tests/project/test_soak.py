"""A short soak, and proof that it can fail."""

import os
import re
import subprocess
import sys

import pytest
from rig import CHECKOUT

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
SABOTAGES = {
    "the lock": (NO_LOCK, "--runtimes exec --forked=1 --job-faults=0 --node-fault-every=0"),
    "the container check": (
        NO_CONTAINER_CHECK,
        "--runtimes exec docker --actions kill --moments running"
        " --job-faults=0.5 --node-fault-every=0",
    ),
    "lease locks": (NO_LEASE_LOCKS, "--runtimes exec --actions kill --node-fault-every=50"),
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


@pytest.mark.soak
def test_no_card_is_shared_or_leaked(unshare, docker_daemon, podman_store, apptainer):
    status, totals, said = soak(
        "--leases=700",
        "--kills=100",
        "--node-fault-every=60",
        "--forked=0.3",
        "--card-milliseconds=10",
    )
    assert status == 0, said
    assert totals["leases"] >= 700 and totals["kills"] >= 100
    for fault in "daemon restarted", "daemon hung", "driver hung", "disk full", "boot id changed":
        assert fault in said
    assert "state folder deleted" in said and "leases deleted" in said


@pytest.mark.soak
@pytest.mark.parametrize("safeguard", SABOTAGES)
def test_the_soak_finds_double_bookings_without(unshare, docker_daemon, safeguard):
    code, options = SABOTAGES[safeguard]
    status, totals, said = soak(
        "--leases=1500", "--kills=0", "--sabotage", REPLACE + code, *options.split()
    )
    assert status == 1 and totals["double bookings"] > 0, said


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
