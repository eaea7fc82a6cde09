"""spin searches every order of the steps in lease.pml."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from rig import require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MODEL = Path(__file__).with_name("lease.pml")
# How spin words each broken promise.
SHARED, LEAKED = r"violated.*computes", r"violated.*timeouts"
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


@pytest.fixture
def search(tmp_path):
    require(shutil.which("spin"), "needs spin")

    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, text=True)
        return done.stdout

    def search(jobs, faults, *options):
        run("spin", f"-DJOBS={jobs}", f"-DFAULTS={faults}", *options, "-a", MODEL)
        run("cc", "-O1", "-w", "-DSAFETY", "-DCOLLAPSE", "-DMEMLIM=2000", "-o", "pan", "pan.c")
        return run("./pan", "-c1000")

    return search


@pytest.mark.parametrize(("jobs", "faults"), [(3, 0), (3, 1), (2, 2), (2, 3)])
def test_no_card_is_shared_or_leaked_and_no_waiter_sleeps_for_good(search, jobs, faults):
    said = search(jobs, faults)
    assert "errors: 0" in said, said
    assert not re.search("Search not completed|max search depth too small", said)


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_a_promise_is_broken_without(search, safeguard):
    jobs, faults, broken = SAFEGUARDS[safeguard]
    assert re.search(broken, search(jobs, faults, f"-DNO_{safeguard}"))


def test_every_safeguard_of_the_model_is_tried():
    assert set(re.findall(r"def NO_(\w+)", MODEL.read_text())) == SAFEGUARDS.keys()
