"""The table with which a pipeline ends."""

import re
import shlex

import pytest
from rig import nextflow
from rig.engines import EXAMPLES, TABLE_HEADING, installed
from rig.processes import eventually

HEADING = TABLE_HEADING.decode()
TASKS = 'for n in 1 2; do GPUWRAP_TASK="train ($n)" gpuwrap-exec true; done'


def run_with_log(machine, *words):
    """The status of `gpuwrap WORDS`, and its stderr at the moment when it returned."""
    line = f"{shlex.join(machine.program)} {shlex.join(words)} 2>log; s=$?; cp log early; exit $s"
    result = machine.command(["sh", "-c", line])
    eventually(lambda: not list(machine.folder.glob(".gpuwrap-*")))
    assert (machine.folder / "log").read_text().count(HEADING) == 1
    return result.returncode, (machine.folder / "early").read_text()


def test_a_scripts_table_has_the_runs_id_and_can_be_shown_again(machine):
    result = machine.run("pipeline", "sh", "-c", f"ls -d .gpuwrap-*; {TASKS}; exit 3")
    run_id = result.stdout.strip().removeprefix(".gpuwrap-")
    assert result.returncode == 3 and result.stderr.count(HEADING) == 1
    assert re.search(r"(?m)^train +2 ", result.stderr)
    assert f"gpuwrap history {run_id}" in result.stderr


@pytest.mark.parametrize(("options", "script"), [(["-q"], TASKS), ([], "true")])
def test_a_quiet_run_and_one_without_gpu_tasks_have_none(machine, options, script):
    assert machine.run(*options, "pipeline", "sh", "-c", script).stderr == ""


def test_a_table_that_fails_harms_nothing(machine):
    spoil = f"mv {machine.state} moved; touch {machine.state}"
    result = machine.run("pipeline", "sh", "-c", f"{TASKS}; {spoil}; exit 3")
    assert (result.returncode, result.stderr) == (3, "")
    assert not list(machine.folder.glob(".gpuwrap-*"))


@pytest.mark.parametrize(
    "engine",
    [
        f"snakemake --cores 4 -s {EXAMPLES}/snakemake/Snakefile",
        f"cwltool --parallel --enable-ext --no-container {EXAMPLES}/cwl/flow.cwl",
    ],
    ids=["snakemake", "cwltool"],
)
def test_an_engine_returns_only_once_its_table_is_there(machine, engine):
    installed(engine.split()[0])
    status, said = run_with_log(machine, "--pool=1,3", "pipeline", *engine.split())
    table = said.partition(HEADING)[2]
    assert status == 0 and re.search(r"(?m)^train +3 ", table), said
    assert re.search(r"(?m)^align +1 ", table) and "prepare" not in table


def test_so_does_a_nextflow_that_fails(machine):
    pipeline = nextflow.Pipeline(machine)
    pipeline.process("TRAIN", "accelerator 1", script="exit 3")
    status, said = run_with_log(machine, "pipeline", *pipeline.write())
    assert status == 1 and re.search(r"(?m)^TRAIN +1 ", said.partition(HEADING)[2]), said
