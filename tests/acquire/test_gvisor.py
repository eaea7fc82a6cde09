"""gVisor lets nobody set RLIMIT_LOCKS, and its driver gives every GPU process as PID 1."""

import subprocess
import sys

import pytest
from rig import CHECKOUT
from rig.driver import GIB, card, node
from rig.processes import eventually

LEASE = """
import gpuwrap, os
with gpuwrap.lease():
    if not os.fork():
        os._exit(0)
    os.wait()
"""


@pytest.fixture
def fixed_limits(one_card):
    library = one_card.folder / "sandbox.so"
    source = CHECKOUT / "tests/rig/sandbox.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    one_card.environment["LD_PRELOAD"] = library
    refused = one_card.command(
        [sys.executable, "-c", "import resource as r; r.setrlimit(10, (1, 1))"]
    )
    assert refused.returncode == 1
    return one_card


def test_a_job_holds_its_card_while_anything_that_it_started_runs(fixed_limits):
    job = fixed_limits.start("exec", "sh", "-c", "exec 3<&0; (echo started; read line <&3) &")
    assert job.line() == "started"
    assert job.wait() == 0
    assert not fixed_limits.is_free()
    job.stdin.close()
    eventually(fixed_limits.is_free)


def test_a_python_lease(fixed_limits):
    result = fixed_limits.command([sys.executable, "-c", LEASE])
    assert (result.returncode, result.stderr) == (0, "")
    eventually(fixed_limits.is_free)


def test_pid_1_on_a_held_card_is_the_holders_own_work(one_card):
    holder = one_card.hold("-n", "0.5")
    one_card.cards([card(0, processes=[(1, GIB)])])
    assert one_card.is_free("-n", "0.5")
    holder.finish()
    eventually(one_card.is_clean)
    assert "an unseen process" in one_card.refusal("--no-wait", "exec", "true", status=75)


def test_pid_1_with_a_cards_node_open_is_a_stranger(one_card, with_nodes):
    one_card.cards([card(0, processes=[(1, GIB)])])
    as_pid_1 = "unshare", "--pid", "--fork", "--mount-proc", "sh", "-c"
    with_nodes.admit(one_card)
    one_card.prefix += [*as_pid_1, f'exec 7<{node(0)}; "$@" 7<&-; exit', "sh"]
    assert "(sh, PID 1)" in one_card.refusal("--no-wait", "exec", "true", status=75)
