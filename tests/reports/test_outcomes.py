"""What a job is called, and how the history says that it ended."""

import csv
import json
import shlex
import signal
import sys

import pytest
from rig.machine import HOLD
from rig.processes import PATIENCE, eventually, kill

from gpuwrap.runtimes import scripts


def endings(machine):
    found = json.loads(machine.output("history", "--json"))["leases"]
    return [(each["outcome"], each["exit_status"]) for each in found]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("python3.12 -u runs/train.py --token SECRET", "train.py"),
        ("python -m lab.train SECRET", "lab.train"),
        ("python -m torch.distributed.run --nnodes 1 train.py", "train.py"),
        ("env KEY=SECRET.py nice -n 5 Rscript fit.R", "fit.R"),
        ("torchrun --nproc-per-node 2 train.py", "train.py"),
        ("bash -ec 'cd data && KEY=SECRET python train.py SECRET'", "train.py"),
        ("./sweep.sh SECRET", "sweep.sh"),
        ("python -W ignore -X faulthandler train.py", "train.py"),
        ("bash -euo pipefail sweep.sh", "sweep.sh"),
        ("conda run -n lab python train.py", "train.py"),
        ("accelerate launch --mixed_precision fp16 train.py", "train.py"),
        ("sh -c 'cd data && ./train SECRET'", "train"),
        ("timeout 5 ./train --token SECRET.sh", "train"),
        ("time -p train --token SECRET.sh", ""),
        ("env train https://host/SECRET.js", ""),
        ("torchrun --no-python train --key SECRET.py", ""),
        ("python -c SECRET.py", ""),
        ("python -W SECRET", ""),
        ("sh -c 'echo SECRET.py'", ""),
        ("basecall --key SECRET.py", ""),
    ],
)
def test_only_a_scripts_name_is_taken_from_a_line(line, name):
    assert scripts.name(shlex.split(line)) == name


def test_names(machine, docker):
    machine.hold("--name", "=rate 0.1")
    machine.start(*docker.launch("--name=box", "--rm", "-i"), *HOLD).line()
    (machine.folder / "train.sh").write_text(HOLD[2])
    machine.start("exec", "sh", "train.sh").line()
    machine.hold(env={"GPUWRAP_NAME": "by variable"})
    names = ["=rate 0.1", "box", "train.sh", "by variable"]
    assert [each["name"] for each in machine.status()["leases"]] == names
    assert all(name in machine.output("status", env={"COLUMNS": 120}) for name in names)
    assert "longer than 200" in machine.refusal("--name", "n" * 201, "exec", "true")


def test_the_status_of_a_job_that_its_parent_has_not_reaped(machine):
    """This is all that a kernel before 6.15 tells."""
    for script in "exit 0", "exit 3", "kill -9 $$":
        machine.start("exec", "sh", "-c", f"echo; {script}").line()
        eventually(machine.is_clean)
    assert endings(machine) == [("finished", 0), ("failed", 3), ("killed", 137)]


def test_with_its_keeper_killed_a_jobs_status_is_unknown(machine):
    holder = machine.hold()
    key = machine.status()["leases"][0]["id"]
    kill(machine.keeper())
    holder.finish()
    assert endings(machine) == [("unknown", None)]
    assert "unknown" in machine.refusal("wait", key)


def test_a_runtime_tells_its_containers_status(machine, oci_runtime):
    machine.run(*oci_runtime.launch("--rm"), "false")
    machine.run(*oci_runtime.launch("--rm"), "/absent")
    client = machine.start(
        *oci_runtime.launch("--rm", "--name=lost"), "sh", "-c", "echo; sleep 600"
    )
    client.line()
    client.end()
    oci_runtime("kill", "lost")
    eventually(machine.is_clean)
    assert endings(machine) == [("failed", 1), ("failed", 127), ("killed", 137)]


def test_launches_that_never_ran_count_as_waits_and_not_as_use(one_card, user):
    one_card.hold(**user(61001))
    one_card.run("--timeout=2", "--timeout-status=175", "exec", "true")
    assert not one_card.is_free()  # It never joins the queue.
    waiter = one_card.queue()
    waiter.send_signal(signal.SIGINT)
    assert waiter.wait(PATIENCE) == -signal.SIGINT
    assert endings(one_card) == [("gave up", 175), ("killed", 130)]
    (totals,) = json.loads(one_card.output("history", "--json", "--user=root"))["users"]
    assert (totals["jobs"], totals["leases"], totals["gpu_hours"]) == (2, 0, 0)
    assert totals["longest_wait_seconds"] > 0 and "gave up (175)" in one_card.output("history")
    row = next(csv.DictReader(one_card.output("history", "--csv").splitlines()))
    assert (row["name"], row["outcome"], row["exit_status"]) == ("true", "gave up", "175")


def test_a_block_of_the_python_api_finishes_or_fails(machine):
    for body in "pass", "1 / 0":
        machine.command([sys.executable, "-c", f"import gpuwrap\nwith gpuwrap.lease(): {body}"])
    assert endings(machine) == [("finished", None), ("failed", None)]


def test_status_for_one_user(one_card, user):
    one_card.hold("--name=theirs", **user(61001))
    one_card.queue("--name=also", **user(61001))
    one_card.queue("--name=mine")
    screen = one_card.output("status", "--user", "root")
    assert "mine" in screen and "#1" in screen and "theirs" not in screen and "also" not in screen
    # The holder's next job is behind root's, and is shown with its place in the whole queue.
    assert "#2" in one_card.output("status", "--user=61001")
    found = json.loads(one_card.output("status", "--json", "--user=61001"))
    assert [each["name"] for each in (*found["leases"], *found["queue"])] == ["theirs", "also"]
