"""The `exe` recipe, with real miniwdl on real Apptainer."""

import json
import os
import signal

import pytest
from rig.driver import uuid
from rig.engines import EXAMPLES, build_image, installed, waiters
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_tasks_that_wait_when_the_run_is_ended_never_run(machine, words, number):
    holder = machine.hold("-n2")
    run = machine.spawn(words)
    eventually(lambda: waiters(machine) == 3)
    run.send_signal(number)
    assert run.wait(PATIENCE) != 0
    holder.finish()
    assert machine.is_free("-n2")
    assert [path.read_text() for path in machine.folder.glob("*_folds/*/stdout.txt")] == [""] * 3


@pytest.mark.parametrize("source", ["default", "variable", "own file"])
def test_a_pipeline_on_a_backend_with_no_shim_is_refused(machine, source):
    miniwdl, backend, variables = installed("miniwdl"), "udocker", {}
    if source == "default":
        backend = "docker_swarm"
    elif source == "variable":
        variables["MINIWDL__SCHEDULER__CONTAINER_BACKEND"] = backend
    else:
        (machine.folder / ".config").mkdir()
        (machine.folder / ".config/miniwdl.cfg").write_text(
            "[scheduler]\ncontainer_backend=udocker"
        )
    message = machine.refusal("pipeline", miniwdl, "run", "absent.wdl", env=variables)
    assert f"backend is {backend}" in message and "container_backend = singularity" in message


@pytest.mark.parametrize("asks", ["gpu: true", "gpuCount: 2"])
def test_a_pipeline_whose_gpu_task_would_get_none_is_refused(machine, words, asks):
    (machine.folder / "tasks").mkdir()
    (machine.folder / "tasks/fit.wdl").write_text(f"task fit {{\n  runtime {{ {asks} }}\n}}")
    (machine.folder / "main.wdl").write_text('import "tasks/fit.wdl"\n# gpu: true\ngpu: false')
    backend = {"MINIWDL__SCHEDULER__CONTAINER_BACKEND": "singularity"}
    message = machine.refusal("pipeline", words[0], "run", "main.wdl", env=backend)
    assert "'tasks/fit.wdl' asks for a GPU" in message and '["gpuwrap", "singularity"]' in message


def test_a_pipeline_on_the_examples_config_runs(machine, words):
    assert machine.output("pipeline", *words).count("GPUs [GPU-") == 3
