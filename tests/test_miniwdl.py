"""The `exe` recipe, with real miniwdl on real Apptainer."""

import json
import os

import pytest
from rig.driver import uuid
from rig.engines import EXAMPLES, build_image, installed
from rig.machine import GPUWRAP
from rig.nextflow import add_bash
from rig.processes import PATIENCE, eventually

EXAMPLE = EXAMPLES / "miniwdl"


@pytest.fixture(scope="session")
def images(new_folder, root_folder):
    """A cache that has the example's image, so that nothing is pulled."""
    cache = new_folder()
    build_image(add_bash(root_folder, new_folder()), cache / "docker___ubuntu_24.04.sif")
    return cache


@pytest.fixture
def words(machine, images):
    machine.environment |= {
        "PATH": f"{os.path.dirname(GPUWRAP)}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "1,3",
        "MINIWDL__SINGULARITY__IMAGE_CACHE": images,
        # The default has --fakeroot, which needs a range in /etc/subuid.
        "MINIWDL__SINGULARITY__RUN_OPTIONS": '["--containall", "--no-mount=hostfs", "--userns"]',
        "MINIWDL__SCHEDULER__TASK_CONCURRENCY": 3,
    }
    return [installed("miniwdl"), "run", "--cfg", EXAMPLE / "miniwdl.cfg", EXAMPLE / "train.wdl"]


def test_the_example_takes_turns_on_the_one_free_card(machine, words):
    machine.hold("--pool=1")
    result = machine.command(words)
    assert result.returncode == 0, result.stderr
    lines = json.loads(result.stdout)["outputs"]["folds.lines"]
    assert lines == [f"train {fold}: GPUs [{uuid(3)}]" for fold in (1, 2, 3)]
    logs = [path.read_text() for path in machine.folder.glob("_LAST/call-*/singularity.log.txt")]
    assert any("waiting for 1 GPU" in log for log in logs)


def test_tasks_that_wait_when_the_run_is_ended_never_run(machine, words):
    holder = machine.hold("-n2")
    run = machine.spawn(words)
    eventually(lambda: len(list(machine.state.glob("*.wait"))) == 3)
    run.terminate()
    assert run.wait(PATIENCE) != 0
    holder.finish()
    assert machine.is_free("-n2")
    assert [path.read_text() for path in machine.folder.glob("*_folds/*/stdout.txt")] == [""] * 3
