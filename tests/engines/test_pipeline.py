"""`gpuwrap pipeline`, with a shell script as its engine."""

import os
import shlex
import signal

import pytest
from rig.driver import uuid
from rig.engines import EXAMPLES, check_example, installed
from rig.machine import SHOW
from rig.processes import eventually, kill


def folders(machine):
    return list(machine.folder.glob(".gpuwrap-*"))


def line(runtime, machine, *program):
    return shlex.join([*runtime.gpu_launch(machine.folder), *program])


def test_tasks_share_the_pool_and_the_shims_go_afterwards(machine, runtime):
    work = 'mkdir "/shared/$GPUWRAP_GRANTED" && echo "$GPUWRAP_GRANTED" && sleep 0.2'
    task = line(runtime, machine, "sh", "-c", f'{work} && rmdir "/shared/$GPUWRAP_GRANTED"')
    engine = f"for i in 1 2 3 4; do {task} & done; wait; exit 7"
    result = machine.run("--pool=1,3", "pipeline", "sh", "-c", engine)
    cards = result.stdout.split()
    assert (result.returncode, len(cards)) == (7, 4), result.stderr
    assert set(cards) <= {uuid(1), uuid(3)}
    assert not folders(machine)


@pytest.mark.parametrize(
    "engine",
    [
        f"snakemake --cores 4 -s {EXAMPLES}/snakemake/Snakefile",
        f"cwltool --parallel --enable-ext --no-container {EXAMPLES}/cwl/flow.cwl",
    ],
    ids=["snakemake", "cwltool"],
)
def test_an_engine_that_a_script_starts_carries_its_tasks_requests(machine, engine):
    installed(engine.split()[0])
    result = machine.run("--pool=1,3", "pipeline", "sh", "-c", f"{engine}; exit")
    assert result.returncode == 0, result.stderr
    check_example(result.stdout + result.stderr)


def test_the_engine_is_told_the_pool_but_not_the_options(machine):
    seen = machine.variables("pipeline", "--pool=3,1", env={"GPUWRAP_GPUS": "2"})
    assert seen["CUDA_VISIBLE_DEVICES"] == f"{uuid(3)},{uuid(1)}"
    ours = {name for name in seen if name.startswith("GPUWRAP_")}
    assert ours == {"GPUWRAP_PIPELINE_LIST", "GPUWRAP_STATE_DIR"}
    assert seen["PATH"].startswith(f"{machine.folder}/.gpuwrap-")


def test_the_engines_own_choice_of_card_is_ignored(machine):
    machine.hold("--pool=0")
    task = f"CUDA_VISIBLE_DEVICES={uuid(0)} gpuwrap-exec {shlex.join(SHOW)}"
    assert machine.output("pipeline", "sh", "-c", task) == uuid(1)


def test_a_pipeline_inside_a_lease_divides_it(machine, apptainer):
    task = f'env - PATH="$PATH" {line(apptainer, machine, *SHOW)}; exit'
    inner = [*machine.program, "--no-wait", "pipeline", "sh", "-c", task]
    assert machine.output("--pool=2", "exec", *inner) == uuid(2)


def test_a_task_has_its_name_on_its_lease_and_keeps_no_request(machine):
    task = (
        "GPUWRAP_TASK='align (1)' GPUWRAP_GPUS=2 gpuwrap-exec sh -c 'echo $GPUWRAP_GPUS.; read x'"
    )
    assert machine.start("pipeline", "sh", "-c", task).line() == "."
    (lease,) = machine.leases().values()
    assert (lease["caller"]["task"], len(lease["cards"])) == ("align (1)", 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_waiting_task_whose_shell_is_ended_never_runs(one_card, number):
    holder = one_card.hold()
    task = "echo $$; (gpuwrap-exec touch ran; echo status $?) | cat & wait"
    engine = one_card.start("pipeline", "sh", "-c", 'sh -c "$0"; read line', task)
    shell = int(engine.line())
    engine.queued()
    os.kill(shell, number)
    assert engine.line() == "status 143"
    holder.finish()
    assert one_card.is_free() and not (one_card.folder / "ran").exists()


def test_an_engine_can_cancel_every_task_that_waits(one_card):
    one_card.hold()
    engine = one_card.start("pipeline", "sh", "-c", "gpuwrap-exec touch ran; echo status $?")
    engine.queued()
    (folders(one_card)[0] / "cancelled").touch()
    assert engine.line() == "status 143" and not (one_card.folder / "ran").exists()


def test_a_task_that_starts_as_its_engine_ends_never_runs(one_card):
    holder = one_card.hold()
    # The copy stands for a shim that was already running when its folder went.
    late = "(while kill -0 $$; do sleep 0.01; done; ./shim touch ran; echo status $?) 2>&- &"
    engine = one_card.start("pipeline", "sh", "-c", f"cp $(command -v gpuwrap-exec) shim; {late}")
    assert engine.wait() == 0 and engine.line() == "status 143"
    holder.finish()
    assert not (one_card.folder / "ran").exists()


def test_a_shim_that_was_found_as_the_run_ended_can_still_be_read(machine):
    """As when a script ends with `nohup PROGRAM &`, but with a longer gap before sh opens it."""
    late = f'(while kill -0 $$; do sleep 0.01; done; sleep 0.1; sh "$shim" {shlex.join(SHOW)})'
    engine = f"shim=$(command -v gpuwrap-exec); {late} 2>&- &"
    run = machine.start("--pool=2", "pipeline", "sh", "-c", engine)
    assert run.wait() == 0 and run.line() == uuid(2)
    eventually(lambda: not folders(machine))


def test_git_leaves_the_shims_alone(machine):
    engine = "git init -q && git clean -fdq && ls .gpuwrap-*/gpuwrap-exec"
    (machine.folder / ".gitignore").write_text("/[a-z]*\n/.gitignore\n")
    assert machine.output("pipeline", "sh", "-c", engine).endswith("/gpuwrap-exec")


@pytest.mark.parametrize("home", ["", "/proc/none"])
@pytest.mark.parametrize("cause", ["rm -r .gpuwrap-*; TASK", "(UNTIL_GONE; TASK) &"])
def test_a_task_that_starts_after_its_shims_have_gone_waits_its_turn(machine, docker, cause, home):
    holder = machine.hold("--pool=2,3")
    gone = "while [ -e .gpuwrap-* ]; do sleep 0.05; done"
    task = f"CUDA_VISIBLE_DEVICES=0,1 {line(docker, machine, *SHOW)}"
    engine = cause.replace("UNTIL_GONE", gone).replace("TASK", task)
    env = {"HOME": home or machine.folder, "TMPDIR": machine.folder}
    pipeline = machine.start("--pool=2,3", "-n2", "pipeline", "sh", "-c", engine, env=env).queued()
    holder.finish()
    assert pipeline.line() == f"{uuid(2)},{uuid(3)}"


@pytest.mark.parametrize("held", [True, False])
def test_a_task_whose_shell_has_ended_already_starts_at_once_or_never(one_card, held):
    if held:
        one_card.hold()
    task = "(while kill -0 $$; do sleep 0.01; done; gpuwrap-exec true; echo status $?) 2>&- &"
    engine = one_card.start("pipeline", "sh", "-c", 'sh -c "$0"; read line', task)
    assert engine.line() == f"status {143 if held else 0}"


def test_a_task_that_replaces_its_engine_waits_its_turn(one_card):
    holder = one_card.hold()
    task = one_card.start("pipeline", "sh", "-c", "exec gpuwrap-exec true").queued()
    holder.finish()
    assert task.wait() == 0


def test_refusals_and_long_waits_reach_the_pipelines_terminal(one_card):
    one_card.hold()
    engine = "GPUWRAP_TASK=big GPUWRAP_GPUS=9 gpuwrap-exec true 2>log; "
    engine += "GPUWRAP_TASK='slow\x1b' gpuwrap-exec true 2>log"
    pipeline = one_card.start("pipeline", "sh", "-c", engine)
    pipeline.says("gpuwrap: big: the task's GPUWRAP_GPUS 9 asks for 9 GPUs")
    pipeline.says("gpuwrap: slow\\x1b: still waiting for 1 GPU: held by")


def test_the_status_for_giving_up_can_be_chosen(one_card):
    one_card.hold()
    words = ["--no-wait", "--timeout-status=175", "pipeline", "sh", "-c", "gpuwrap-exec true"]
    one_card.refusal(*words, status=175)


def test_the_shims_go_when_the_engine_is_killed(machine):
    engine = machine.start("pipeline", "sh", "-c", "echo ready; read line")
    engine.line()
    assert folders(machine)
    kill(engine.pid)
    eventually(lambda: not folders(machine))


def test_a_login_node_needs_no_driver(driverless):
    assert "CUDA_VISIBLE_DEVICES" not in driverless.variables("pipeline")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("pipeline no-such-engine run", 127, "'no-such-engine': command not found"),
        ("pipeline", 125, "needs an argument"),
        ("pipeline docker run img", 125, "Write: gpuwrap docker"),
        ("--dry-run pipeline sh", 125, "--dry-run would be ignored"),
        ("--pool=9 pipeline sh", 125, "out of range"),
        ("--timeout-status=256 pipeline sh", 125, "from 1 to 255"),
    ],
)
def test_bad_input_leaves_nothing_behind(machine, words, status, message):
    assert message in machine.refusal(*words.split(), status=status)
    assert not folders(machine)
