"""Tasks of real Nextflow that wait for cards, fail, or are cancelled."""

import json
import os
import signal
import time

import pytest
from rig import nextflow
from rig.driver import uuid
from rig.nextflow import HOLD, REPORT, waiters
from rig.processes import PATIENCE, eventually

VERSIONS = [nextflow.OLDEST, nextflow.USUAL, nextflow.NEWEST]


def is_tidy(machine):
    """A killed waiter's file stays until the next launch, so `status` tells who still waits."""
    return not machine.leases() and not json.loads(machine.output("status", "--json"))["queue"]


@pytest.mark.parametrize(
    ("version", "limit"),
    list(zip(VERSIONS, ["queueSize = 2", "cpus = 2", "memory = '2 GB'"], strict=True)),
)
def test_waiting_tasks_do_not_hold_up_cpu_tasks(one_card, version, limit):
    pipeline = nextflow.Pipeline(one_card, version)
    pipeline.config = f"poolSize = 2\nexecutor.{limit}\nprocess.memory = '1 GB'"
    holder = one_card.hold()
    pipeline.process("TRAIN", "accelerator 1", tasks=6)
    pipeline.process("CPU", tasks=2, after="go")
    run = pipeline.start()
    eventually(lambda: len(waiters(one_card)) == 2)
    (one_card.folder / "go").touch()
    assert pipeline.cards("CPU", 1) == pipeline.cards("CPU", 2) == set()
    assert len(waiters(one_card)) == 2
    holder.finish()
    assert run.finish() == 0
    assert [pipeline.cards("TRAIN", index) for index in range(1, 7)] == [{uuid(0)}] * 6


def test_a_task_holds_no_card_until_the_memory_that_it_lent_is_back(one_card, pipeline):
    pipeline.config = "executor.memory = '3 GB'\nprocess.memory = '2 GB'"
    holder = one_card.hold()
    pipeline.process("TRAIN", "accelerator 1", script=f"ls ../../*.ended; {REPORT}")
    pipeline.process("CPU", script=f"{HOLD}; sleep 1; touch ../../cpu.ended", after="go")
    run = pipeline.start()
    eventually(lambda: waiters(one_card))
    (one_card.folder / "go").touch()
    pipeline.seen("CPU")
    holder.finish()
    errors = pipeline.work("TRAIN") / ".command.err"
    eventually(lambda: "queue again" in errors.read_text())
    assert one_card.is_free() and not pipeline.has_run("TRAIN")
    pipeline.release("CPU")
    assert run.finish() == 0 and pipeline.has_run("TRAIN")


def test_a_task_that_waits_for_memory_and_one_that_waits_for_its_card_both_end(machine, pipeline):
    pipeline.config = "executor.memory = '3 GB'\nprocess.memory = '2 GB'"
    holder, gpuwrap = machine.hold("--pool=0"), machine.program[0]
    pipeline.process("FIRST", script=f"{gpuwrap} --pool=0 exec true")
    twice = f"{gpuwrap} --pool=1 exec true; {gpuwrap} --pool=0 exec true"
    pipeline.process("SECOND", script=twice, after="go")
    run = pipeline.start()
    eventually(lambda: waiters(machine))
    (machine.folder / "go").touch()
    eventually(lambda: len(waiters(machine)) == 2)
    holder.finish()
    assert run.finish() == 0


@pytest.mark.parametrize("version", VERSIONS)
def test_a_time_limit_counts_only_the_work(one_card, docker, root, version):
    pipeline = nextflow.Pipeline(one_card, version)
    pipeline.config = nextflow.site_config(docker, root) + "process.time = '8s'"
    holder = one_card.hold()
    inner = f"{one_card.program[0]} exec sh -c '{REPORT}'"
    pipeline.process("QUICK", "accelerator 1")
    pipeline.process("IN_SCRIPT", "container null", script=inner)
    pipeline.process("ENDLESS", "accelerator 1", "errorStrategy 'ignore'", script=HOLD)
    run = pipeline.start()
    eventually(lambda: len(waiters(one_card)) == 3)
    assert [each["time_seconds"] for each in one_card.status()["queue"]].count(8) == 2
    time.sleep(9)  # The limit passes, and nothing is to happen.
    holder.finish()
    assert run.finish() == 0
    assert pipeline.counts() == {"QUICK": 1, "IN_SCRIPT": 1, "ENDLESS": 1}
    assert "exceeded running time limit" in (one_card.folder / ".nextflow.log").read_text()
    eventually(lambda: is_tidy(one_card))


def test_a_retry_gets_its_own_request(machine, pipeline, docker, root):
    pipeline.config = nextflow.site_config(docker, root)
    pipeline.config += """
        process.accelerator = { task.attempt }
        process.beforeScript = { "echo ${task.attempt} >> attempt" }
    """
    pipeline.process("TRAIN", "errorStrategy 'retry'", script=f"{REPORT}; [ $GPUWRAP_COUNT = 2 ]")
    pipeline.run()
    attempts = [(work / "attempt").read_text() for work in pipeline.attempts("TRAIN")]
    assert attempts == ["1\n", "2\n"] and len(pipeline.cards("TRAIN")) == 2
    eventually(lambda: is_tidy(machine))


def test_a_failing_task_leaves_no_lease_and_no_waiter(machine, pipeline, docker, root):
    pipeline.config = nextflow.site_config(docker, root)
    pipeline.process("FAILS", "accelerator 1", script=f"{HOLD}; exit 3")
    pipeline.process("RUNS", "accelerator 1", script=HOLD)
    pipeline.process("WAITS", "accelerator 2", after="go")
    run = pipeline.start("--pool=0,1")
    assert pipeline.cards("FAILS") | pipeline.cards("RUNS") == {uuid(0), uuid(1)}
    (machine.folder / "go").touch()
    eventually(lambda: waiters(machine))
    pipeline.release("FAILS")
    assert run.finish() == 1
    eventually(lambda: is_tidy(machine) and not pipeline.processes("WAITS"))
    assert not pipeline.has_run("WAITS")


@pytest.mark.parametrize("name", ["docker", "podman", "apptainer", "singularity", "host"])
def test_ctrl_c_leaves_no_lease_and_no_waiter(request, machine, pipeline, name, root):
    if name != "host":
        pipeline.config = nextflow.site_config(request.getfixturevalue(name), root)
    pipeline.process("RUNS", "accelerator 1", script=f"trap exit TERM; {HOLD}")
    pipeline.process("WAITS", "accelerator 1", after="go")
    run = pipeline.start("--pool=0")
    pipeline.seen("RUNS")
    (machine.folder / "go").touch()
    eventually(lambda: waiters(machine))
    os.killpg(run.pid, signal.SIGINT)
    run.wait(PATIENCE)
    eventually(lambda: is_tidy(machine) and not pipeline.processes("WAITS"))
    assert not pipeline.has_run("WAITS")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_task_whose_nextflow_is_ended_never_runs(one_card, pipeline, number):
    holder = one_card.hold()
    pipeline.process("TRAIN", "accelerator 1")
    run = pipeline.start()
    eventually(lambda: waiters(one_card))
    run.send_signal(number)
    eventually(lambda: not pipeline.processes("TRAIN"))
    holder.finish()
    assert one_card.is_free() and not pipeline.has_run("TRAIN")


@pytest.mark.parametrize("moment", ["while it waits", "before it reaches the shim"])
def test_a_task_whose_shell_is_killed_never_runs(one_card, pipeline, docker, root, moment):
    holder = one_card.hold()
    pipeline.config = nextflow.site_config(docker, root) + "process.errorStrategy = 'ignore'"
    directives = ["accelerator 1", "beforeScript 'echo $$ > shell'"]
    if moment != "while it waits":
        stall = "$(kill -9 $$; while [ -e /proc/$$ ]; do sleep 0.05; done)"
        directives.append(f"containerOptions '{stall}'")
        holder.finish()
    pipeline.process("OTHER", "container null", script=HOLD)  # So that the run goes on.
    pipeline.process("TRAIN", *directives)
    pipeline.start()
    if moment == "while it waits":
        eventually(lambda: waiters(one_card))
        os.kill(int((pipeline.work("TRAIN") / "shell").read_text()), signal.SIGKILL)
    errors = pipeline.work("TRAIN") / ".command.err"
    eventually(lambda: errors.exists() and not pipeline.processes("TRAIN"))
    assert "will not run" in errors.read_text()
    assert not pipeline.has_run("TRAIN") and not docker.containers()


def test_a_cancelled_task_keeps_its_card_until_it_has_cleaned_up(one_card, pipeline):
    wind_up = "touch winding; until [ -e release ]; do sleep 0.1 || true; done; exit"
    # Nextflow also kills the reader of stderr, and bash's "Terminated" would end it by SIGPIPE.
    script = f"exec 2>/dev/null; trap '{wind_up}' TERM; {HOLD}"
    pipeline.process("TRAIN", "accelerator 1", script=script)
    run = pipeline.start()
    pipeline.seen("TRAIN")
    run.terminate()
    eventually((pipeline.work("TRAIN") / "winding").exists)
    assert not one_card.is_free()
    pipeline.release("TRAIN")
    eventually(one_card.is_free)


def test_a_long_wait_shows_on_the_terminal(one_card, pipeline):
    holder = one_card.hold()
    pipeline.process("TRAIN", "accelerator 1")
    run = pipeline.start()
    run.says("TRAIN (1): still waiting")
    holder.finish()
    assert run.finish() == 0 and pipeline.cards("TRAIN") == {uuid(0)}


def test_a_task_that_gives_up_has_a_status_that_can_be_retried(one_card, pipeline):
    one_card.hold()
    pipeline.process("TRAIN", "accelerator 1")
    pipeline.run("--timeout", "0.1", "--timeout-status", "175", status=1)
    assert (pipeline.work("TRAIN") / ".exitcode").read_text() == "175"
