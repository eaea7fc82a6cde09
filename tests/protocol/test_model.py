"""spin searches every order of the steps in lease.pml and split.pml."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from rig import require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MODEL, SPLIT = Path(__file__).with_name("lease.pml"), Path(__file__).with_name("split.pml")
# How spin words each broken promise.
SHARED, LEAKED = r"violated.*computes", r"violated.*timeouts"
OVERLAPPING = r"violated.*(computes|container)"
LATE, ASLEEP = r"violated.*faults", "invalid end state"
# For each safeguard: the fewest jobs and faults that show its loss, and what then goes wrong.
SAFEGUARDS = {
    "LOCK": (2, 0, SHARED),
    "CONTAINER_CHECK": (2, 0, SHARED),
    "CLIENT_FIRST": (2, 0, SHARED),
    "DESCENDANTS": (2, 0, SHARED),
    "HOLD_IF_UNSURE": (2, 1, SHARED),
    "REMOVAL": (2, 1, SHARED),
    "LEASE_LOCKS": (2, 1, SHARED),
    "RECOVERY": (2, 1, LEAKED),
    "WAKE": (2, 0, LATE),
    "JOIN_UNDER_LOCK": (2, 0, LATE),
    "RECHECK": (2, 1, ASLEEP),
    "NEIGHBOUR": (3, 1, ASLEEP),
}
SPLIT_SAFEGUARDS = {
    "OWN_LEASES": (0, OVERLAPPING),
    "ONE_TRANSACTION": (0, OVERLAPPING),
    "SLOT_CHECK": (1, OVERLAPPING),
    "SLOT_RECOVERY": (1, ASLEEP),
}


@pytest.fixture
def search(tmp_path):
    require(shutil.which("spin"), "needs spin")

    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, text=True)
        return done.stdout

    def search(model, **macros):
        run("spin", *(f"-D{name}={value}" for name, value in macros.items()), "-a", model)
        run("cc", "-O1", "-w", "-DSAFETY", "-DCOLLAPSE", "-DMEMLIM=2000", "-o", "pan", "pan.c")
        return run("./pan", "-c1000")

    return search


def assert_no_error(said):
    assert "errors: 0" in said, said
    assert not re.search("Search not completed|max search depth too small", said)


@pytest.mark.parametrize(("jobs", "faults"), [(3, 0), (3, 1), (2, 2), (2, 3)])
def test_no_card_is_shared_or_leaked_and_no_waiter_sleeps_for_good(search, jobs, faults):
    assert_no_error(search(MODEL, JOBS=jobs, FAULTS=faults))


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_a_promise_is_broken_without(search, safeguard):
    jobs, faults, broken = SAFEGUARDS[safeguard]
    assert re.search(broken, search(MODEL, JOBS=jobs, FAULTS=faults, **{f"NO_{safeguard}": 1}))


def test_a_split_grant_is_held_until_its_last_container_ends_and_no_longer(search):
    assert_no_error(search(SPLIT, FAULTS=3))  # Enough to kill the client and every handler.


@pytest.mark.parametrize("safeguard", SPLIT_SAFEGUARDS)
def test_a_split_grant_breaks_a_promise_without(search, safeguard):
    faults, broken = SPLIT_SAFEGUARDS[safeguard]
    assert re.search(broken, search(SPLIT, FAULTS=faults, **{f"NO_{safeguard}": 1}))


@pytest.mark.parametrize(("model", "tried"), [(MODEL, SAFEGUARDS), (SPLIT, SPLIT_SAFEGUARDS)])
def test_every_safeguard_of_a_model_is_tried(model, tried):
    assert set(re.findall(r"def NO_(\w+)", model.read_text())) == tried.keys()
