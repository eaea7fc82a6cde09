"""Queue jobs, log out, and learn next morning how they went."""

import json
import os
import re
import shlex
import signal
import sys

import pytest
from rig.driver import uuid
from rig.machine import GPUWRAP, HOLD, SAMPLER
from rig.processes import PATIENCE, eventually, kill, state
from rig.terminal import Terminal


def log(machine, key):
    return (machine.folder / f"gpuwrap-{key}.out").read_text()


def job(machine, key):
    (found,) = json.loads(machine.output("history", "--json", key))["leases"]
    return found


def test_a_sweep_a_logout_and_the_morning_after(one_card):
    holder, terminal = one_card.hold(), Terminal(one_card)
    (one_card.folder / "train.sh").write_text('echo "rate $1" | tee -a order; exit $(($1 == 3))')
    line = f"{shlex.quote(GPUWRAP)} --detach --name rate-$n exec sh train.sh $n --token=SECRET"
    terminal.type(f"for n in 1 2 3 4 5; do {line}; done >ids\n")
    assert terminal.status() == 0
    keys = (one_card.folder / "ids").read_text().split()
    queue = one_card.status()["queue"]
    assert [(e["id"], e["name"]) for e in queue] == [
        (k, f"rate-{n}") for n, k in enumerate(keys, 1)
    ]
    terminal.gpuwrap("--name=forgotten", "exec", "true")
    terminal.expect("waiting for")
    terminal.hang_up()
    assert terminal.shell.wait(PATIENCE) == -signal.SIGHUP
    eventually(lambda: len(one_card.status()["queue"]) == 5)
    one_card.output("cancel", keys[4])
    holder.finish()

    assert one_card.run("wait", *keys).returncode == 1
    assert (one_card.folder / "order").read_text() == "".join(f"rate {n}\n" for n in (1, 2, 3, 4))
    assert [one_card.run("wait", key[:6]).returncode for key in keys] == [0, 0, 1, 0, 143]
    failed = json.loads(one_card.output("history", "--failed", "--json"))["leases"]
    assert [(each["name"], each["outcome"], each["exit_status"]) for each in failed] == [
        ("forgotten", "killed", 129),
        ("rate-3", "failed", 1),
    ]
    assert re.search(
        f"{keys[2][:8]} .* rate-3 +failed \\(1\\)", one_card.output("history", "--failed")
    )
    assert re.search(r"waited +\S+ for 1 GPU: held by", one_card.output("history", keys[4]))
    steps = (
        f"queued as {keys[2]}\n.*waiting for.*\n.*got GPU 0\nrate 3\n.*ended: failed, with status 1"
    )
    assert re.search(steps, log(one_card, keys[2])) and "never ran" in log(one_card, keys[4])
    eventually(lambda: one_card.is_clean() and not one_card.keepers(SAMPLER))
    assert not any(b"SECRET" in path.read_bytes() for path in one_card.state.iterdir())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("-n9 exec true", 125, "asks for 9 GPUs"),
        ("exec absent", 127, "command not found"),
        ("--log absent/log exec true", 125, "cannot write the log"),
        ("--no-wait -n4 exec true", 75, "could not get"),
        ("docker run -it image", 125, "has no terminal"),
        ("docker ps", 125, "cannot be detached"),
        ("status", 125, "cannot be detached"),
    ],
)
def test_a_line_that_would_be_refused_is_refused_at_once(machine, words, status, message):
    machine.hold()
    assert message in machine.refusal("--detach", *words.split(), status=status)
    assert not machine.status()["queue"] and not list(machine.folder.glob("*.out"))


def test_a_waiter_is_one_process_and_the_pid_in_status_is_the_jobs(one_card):
    holder = one_card.hold()
    key = one_card.output(
        "exec", "--detach", "--log=own.log", "sh", "-c", "echo $$; exec sleep 600"
    )
    waiter = one_card.status()["queue"][0]["pid"]
    with open(f"/proc/{waiter}/task/{waiter}/children") as children:
        assert not children.read()
    assert one_card.run("--timeout=0.1", "wait", key).returncode == 75
    holder.finish()
    pid = int(
        eventually(lambda: re.findall(r"(?m)^\d+$", (one_card.folder / "own.log").read_text()))[0]
    )
    assert [(each["id"], each["pid"]) for each in one_card.status()["leases"]] == [(key, pid)]
    waiting = one_card.start("wait", key)
    os.kill(pid, signal.SIGTERM)
    assert waiting.wait(PATIENCE) == 143 and job(one_card, key)["outcome"] == "killed"


@pytest.mark.parametrize("victim", ["gpuwrap-keeper", "gpuwrap-parent"])
def test_the_card_and_the_status_outlast_a_killed_helper(one_card, victim):
    os.mkfifo(one_card.folder / "go")
    key = one_card.output("--detach", "exec", "sh", "-c", "cat go; exit 3")
    with open(one_card.folder / "go", "w"):
        kill(*eventually(lambda: one_card.keepers(victim)))
        assert not one_card.is_free()
    assert one_card.run("wait", key).returncode == 3 and one_card.is_free()


def test_a_killed_waiter_is_in_the_history(one_card):
    one_card.hold()
    key = one_card.output("--detach", "exec", *HOLD)
    kill(one_card.status()["queue"][0]["pid"])
    assert one_card.run("wait", key).returncode == 1
    found = job(one_card, key)
    assert (found["outcome"], found["exit_status"], found["devices"]) == ("killed", None, {})


@pytest.mark.parametrize("words", [["-n0", "exec"], ["pipeline"]])
def test_a_job_with_no_card_can_be_waited_for_too(machine, words):
    os.mkfifo(machine.folder / "go")
    key = machine.output("--detach", *words, "sh", "-c", "cat go; exit 5")
    waiting = machine.start("wait", key)
    with open(machine.folder / "go", "w"):
        assert state(waiting.pid) != "Z"
    assert waiting.wait(PATIENCE) == 5 and job(machine, key)["gpu_hours"] == 0


@pytest.mark.parametrize("options", [["--rm"], ["--rm", "-d"], ["-d"]], ids=" ".join)
def test_a_detached_container_has_its_own_status(machine, oci_runtime, options):
    script = "echo $GPUWRAP_GRANTED; exit 4"
    key = machine.output("--detach", *oci_runtime.launch(*options), "sh", "-c", script)
    assert machine.run("wait", key).returncode == 4
    assert (uuid(0) in log(machine, key)) == ("-d" not in options)
    assert log(machine, key).endswith("ended: failed, with status 4\n")


def test_a_start_that_needs_no_card_is_detached_too(machine, docker):
    docker("create", "--name=plain", "--network=none", docker.image, "sh", "-c", "echo hi; exit 3")
    key = machine.output("--detach", "docker", "start", "-a", "plain")
    assert machine.run("wait", key).returncode == 3 and "\nhi\n" in log(machine, key)


def test_the_history_has_a_container_as_soon_as_its_client_returns(machine, docker):
    held = machine.hold()
    assert "has not ended" in machine.refusal("history", machine.status()["leases"][0]["id"])
    held.finish()
    machine.run(*docker.launch("--rm"), "false")
    assert len(json.loads(machine.output("history", "--failed", "--json"))["leases"]) == 1


def test_a_start_keeps_its_id_from_the_queue_to_the_history(one_card, docker):
    one_card.output("docker", "create", "--name=nb", "--network=none", docker.image, "false")
    holder = one_card.hold()
    key = one_card.output("--detach", "docker", "start", "nb")
    holder.finish()
    assert one_card.run("wait", key).returncode == 1 and job(one_card, key)["name"] == "nb"


def test_at_a_terminal_a_waiting_run_d_names_detach(one_card, docker):
    one_card.hold()
    terminal = Terminal(one_card)
    terminal.gpuwrap(*docker.launch("-d"), "true")
    terminal.expect("put --detach after gpuwrap")
    terminal.hang_up()


# The fault comes after the grant, when the job has been accepted and has no keeper yet.
AT_THE_GRANT = """
import errno, os, shutil, gpuwrap.cli
from gpuwrap.launch.detach import _Detached
from gpuwrap.ledger.folder import Folder
granted, write, failures = _Detached.granted, Folder.write, []

def full_disk(*given):
    if failures:
        raise failures.pop()
    write(*given)

def then_fault(job, labels):
    granted(job, labels)
    {fault}

_Detached.granted, Folder.write = then_fault, full_disk
raise SystemExit(gpuwrap.cli.main())
"""


@pytest.mark.parametrize(
    "fault",
    [
        "failures.extend([OSError(errno.ENOSPC, 'No space left on device')] * 2)",
        "os.unlink(f'{os.environ[\"GPUWRAP_STATE_DIR\"]}/{job.id}.lease')",
        "shutil.rmtree(os.environ['GPUWRAP_STATE_DIR'])",
    ],
    ids=["a full disk", "a deleted record", "a deleted folder"],
)
def test_an_accepted_job_outlasts_a_fault_at_its_grant(one_card, fault):
    one_card.program = [sys.executable, "-c", AT_THE_GRANT.format(fault=fault)]
    job_id = one_card.output("--detach", "exec", "sh", "-c", "echo $$ >ran; exec sleep 600")
    one_card.program = [GPUWRAP]
    ran = one_card.folder / "ran"
    pid = int(eventually(lambda: ran.exists() and ran.read_text()))
    assert not one_card.is_free(), log(one_card, job_id)
    kill(pid)
    eventually(one_card.is_free)
