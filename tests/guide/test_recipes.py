"""The guide's recipes. "Rolling out" needs a server, and is in rollout/test_all_users.py."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from rig import guide, nextflow, require
from rig.compose import Project, reserving
from rig.driver import uuid
from rig.engines import installed
from rig.jobs import Jobs
from rig.machine import GPUWRAP
from rig.processes import PATIENCE, eventually
from rig.terminal import Terminal

HERE = Path(__file__).parent
NEIGHBOUR = 61002


@pytest.fixture
def run(machine):
    """A function that runs a step as its reader would, and returns all that it printed."""
    machine.environment["PATH"] = f"{Path(GPUWRAP).parent}:{machine.environment['PATH']}"
    for name in "embed.py", "prepare.py", "report.py", "train.py":
        shutil.copy(HERE / "program.py", machine.folder / name)

    def run_step(step):
        result = machine.command(guide.in_bash(step))
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_step


@pytest.fixture
def jobs(machine):
    with closing(Jobs(machine)) as made:
        yield made


def cards_of(machine, name):
    """Wait until the program that goes by `name` has started, and return its cards."""
    path = machine.folder / f"{name}.cards"
    return eventually(lambda: path.exists() and path.read_text()).split()[1:]


def test_a_sweep_with_a_limit(machine, run, jobs):
    submit, follow, wait, again = guide.steps("A sweep with a limit")
    ids = re.findall(r"(?m)^[0-9a-f]{16}$", run(submit))
    assert cards_of(machine, "0.1") != cards_of(machine, "0.03")
    assert (jobs.running(), jobs.waiting()) == (set(ids[:2]), set(ids[2:]))

    said = run(guide.filled(follow, ID=ids[0][:4]))
    assert ids[3] in said and "began 0.1" in said and f"killed {ids[0]}" in said

    for rate, status in ("0.03", 0), ("0.01", 3), ("0.003", 0):
        jobs.finish(rate, status)
    failed = run(wait)
    assert [each[:8] in failed for each in ids] == [True, False, True, False]

    jobs.finish("0.1")
    jobs.finish("0.01")
    assert len(re.findall(r"(?m)^[0-9a-f]{16}$", run(again))) == 2
    assert run(wait) == ""


@pytest.mark.parametrize("status", [0, 1])
def test_a_chain(machine, run, jobs, status):
    (submit,) = guide.steps("A chain")
    _, train, report = re.findall(r"(?m)^[0-9a-f]{16}$", run(submit))
    assert cards_of(machine, "prepare") == []
    assert jobs.waiting() == {train, report} and machine.is_free("-n4")
    jobs.finish("prepare", status)
    if status == 0:
        assert len(cards_of(machine, "train")) == 2 and jobs.waiting() == {report}
        jobs.finish("train", 1)
    jobs.finish("report")
    assert machine.run("wait", report).returncode == 0
    assert jobs.outcomes()[train] == ("cancelled" if status else "failed")


def test_two_torchruns_side_by_side(machine, run, jobs):
    (step,) = guide.steps("Two torchruns side by side")
    (machine.folder / "bin").mkdir()
    shutil.copy(HERE / "torchrun", machine.folder / "bin")
    machine.environment["PATH"] = f"{machine.folder}/bin:{machine.environment['PATH']}"
    both = machine.spawn(guide.in_bash(step))
    first, second = cards_of(machine, "1"), cards_of(machine, "2")
    assert len(first) == len(second) == 2 and not set(first) & set(second)
    jobs.finish("1")
    jobs.finish("2")
    assert both.wait(PATIENCE) == 0 and machine.is_free("-n4")


@pytest.mark.parametrize("step", range(3), ids=["host", "docker run", "docker exec"])
def test_a_debugging_shell(request, machine, run, step):
    line = guide.steps("A debugging shell")[step]
    if step:
        docker, root = map(request.getfixturevalue, ["docker", "root"])
        line = guide.filled(line, IMAGE=nextflow.image(docker, root))
    *before, line = line.splitlines()
    run("\n".join(before))
    machine.hold()
    terminal = Terminal(machine)
    terminal.type(line + "\n")
    eventually(lambda: len(machine.leases()) == 2)
    terminal.type('echo "on $GPUWRAP_GRANTED"\n')
    terminal.expect(f"on {uuid(1)}")
    assert not machine.is_free("-n3")
    terminal.type("exit\n")
    eventually(lambda: machine.is_free("-n3"))


@pytest.mark.slow
def test_a_jupyter_kernel(one_card, run):
    (step,) = guide.steps("A Jupyter kernel")
    python = Path(installed("jupyter-kernelspec")).with_name("python")
    require(subprocess.call([python, "-c", "import ipykernel"]) == 0, "see .ci/engines")
    run(f"PATH={python.parent}:$PATH\n{step}")
    notebook = one_card.spawn([python, HERE / "notebook.py", "gpu"])
    assert notebook.line() == uuid(0)
    assert [each["name"] for each in one_card.status()["leases"]] == ["notebook"]

    second = one_card.command([python, HERE / "notebook.py", "gpu"])
    assert second.returncode == 1 and "gpuwrap: " in second.stderr, second.stderr

    notebook.stdin.write(b"restart\n")
    assert notebook.line() == uuid(0) and not one_card.is_free()
    assert notebook.finish() == 0 and one_card.is_free()


@pytest.mark.slow
def test_serving_beside_batch_work(machine, compose, run, user):
    start, restart, end = guide.steps("Serving beside batch work")
    project = Project(machine, compose).write(chat=reserving(count=1), embed=reserving(count=1))
    enter = f"cd {project.file.parent}\n"
    run(enter + start)
    cards = sorted(project.cards().values())
    for _ in range(2):
        machine.hold(**user(NEIGHBOUR))
    batch = machine.queue(**user(NEIGHBOUR))

    containers = project.ids()
    run(enter + restart)
    assert project.ids() != containers and sorted(project.cards().values()) == cards
    assert machine.still_waits(batch)

    run(enter + end)
    assert batch.line() in [uuid(index) for (index,) in cards]


@pytest.mark.parametrize(("batch", "services"), [("0,1", "2,3"), ("0", "1,2")])
def test_a_reservation_takes_the_services_cards_before_a_batch_jobs(
    machine, compose, run, batch, services
):
    start, _, _ = guide.steps("Serving beside batch work")
    machine.hold(f"--pool={batch}", "-n", "all")
    project = Project(machine, compose).write(chat=reserving(count=1), embed=reserving(count=1))
    start = start.replace("gpuwrap docker", f"gpuwrap --pool {services} docker")
    assert f"reserved GPU {services} " in run(f"cd {project.file.parent}\n{start}")


@pytest.fixture
def sarek(one_card, docker, root):
    """A pipeline in nf-core's style, in a folder that Nextflow takes in place of GitHub's."""
    nextflow.install(one_card)
    one_card.environment["NXF_OFFLINE"] = "true"
    shutil.copytree(HERE / "pipeline", one_card.folder / "nf-core/sarek")
    (one_card.folder / "samples.csv").write_text("sample\na\nb\nc\n")
    (one_card.folder / "nextflow.config").write_text(
        f"""{nextflow.ROOMY}
        params.load = '{one_card.load.script(4000, 20, 4)}'
        process.container = '{nextflow.image(docker, root)}'
        process.containerOptions = '--network=none {shlex.join(one_card.load.mount(docker))}'
        """
    )


def run_pipeline(machine, step):
    """Run a step to its end, and return what it printed. Each stage has a time limit of its own."""
    with (machine.folder / "said").open("w") as said:
        nextflow_run = machine.spawn(guide.in_bash(step), stdout=said, stderr=said)

    def await_files(pattern, count):
        eventually(
            lambda: (
                nextflow_run.poll() is not None or len(list(machine.folder.glob(pattern))) >= count
            )
        )

    await_files("work/??", 1)
    for count in 1, 2, 3:
        await_files("results/*.bam", count)
    assert nextflow_run.wait(PATIENCE) == 0, (machine.folder / "said").read_text()
    assert len(list(machine.folder.glob("results/*.bam"))) == 3
    return (machine.folder / "said").read_text()


def tasks(machine):
    """The history's rows, in the order in which the tasks started."""
    eventually(lambda: not machine.leases())
    rows = json.loads(machine.output("history", "--json"))["leases"]
    return sorted(rows, key=lambda row: row["started"])


@pytest.mark.slow
def test_an_nf_core_run_and_its_report(machine, run, sarek):
    launch, again = guide.steps("An nf-core run and its report")
    said = run_pipeline(machine, launch)
    assert [row["devices"] for row in tasks(machine)] == [{uuid(0): 1}] * 3

    (heading,) = re.findall(r"(?m)^PROCESS .*", guide.PAGE.read_text())
    assert heading.split() in [line.split() for line in said.splitlines()], said
    (row,) = re.findall(r"(?m)^\S*ALIGN +3 .* 3\.9G +--memory 5G$", said)
    (run_id,) = re.findall(r"gpuwrap history (\w+)", said)
    assert row in run(guide.filled(again, ID=run_id))


@pytest.mark.slow
def test_packing_small_tasks(machine, run, sarek):
    launch, _ = guide.steps("Packing small tasks")
    run_pipeline(machine, launch)
    assert [row["packed"] for row in tasks(machine)] == [False, True, True]


def test_packing_by_a_stated_size(one_card, run, jobs):
    _, step = guide.steps("Packing small tasks")
    both = one_card.spawn(guide.in_bash(step))
    assert cards_of(one_card, "part1") == cards_of(one_card, "part2") == [uuid(0)]
    jobs.finish("part1")
    jobs.finish("part2")
    assert both.wait(PATIENCE) == 0
