"""The oldest and the newest release of each engine that gpuwrap supports, and some too old."""

import json
import os
import signal

import pytest
from rig.driver import uuid
from rig.engines import EXAMPLES, build_image, check_example, release, waiters
from rig.machine import GPUWRAP
from rig.nextflow import add_bash
from rig.processes import eventually
from rig.runtimes import script

FLOW = EXAMPLES / "cwl/flow.cwl"
SNAKEFILE = f"--snakefile={EXAMPLES}/snakemake/Snakefile"
SNAKEMAKE = SNAKEFILE, "--cores=8", "--scheduler=greedy"

supported = pytest.mark.parametrize("age", ["oldest", "newest"])


@pytest.fixture(scope="session")
def image(new_folder, root_folder, apptainer):
    root = add_bash(root_folder, new_folder())
    script(root / ".singularity.d/runscript", 'exec "$@"')
    return root


@pytest.fixture(autouse=True)
def own_tmp(machine):
    machine.environment["TMPDIR"] = str(machine.folder)


@supported
def test_cwltool(machine, docker, age):
    options = "--parallel", "--enable-ext", "--disable-pull", f"--default-container={docker.image}"
    result = machine.run("--pool=1,3", "pipeline", release("cwltool", age), *options, FLOW)
    check_example(result.stdout)
    assert result.returncode == 0 and "hooks" not in result.stderr


@supported
def test_snakemake(machine, image, age):
    options = "--use-apptainer", "--apptainer-args=--userns", f"--config=image={image}"
    words = release("snakemake", age), *SNAKEMAKE, *options
    check_example(machine.output("--pool=1,3", "pipeline", *words))


def test_the_oldest_snakemake_knows_a_rule_that_gres_marks(machine):
    (machine.folder / "Snakefile").write_text(
        "rule cpu:\n"
        "    resources: runtime='1h', mem='1G'\n"
        "    shell: 'echo [$CUDA_VISIBLE_DEVICES]'\n"
        "rule train:\n"
        "    resources: gres=lambda wildcards: 'gpu:1', runtime='1h', mem='1G'\n"
        "    shell: 'true'\n"
    )
    assert machine.output("pipeline", release("snakemake", "oldest"), *SNAKEMAKE[1:]) == "[]"


@supported
def test_miniwdl(machine, new_folder, image, age):
    cache = new_folder()
    build_image(image, cache / "docker___ubuntu_24.04.sif")
    machine.environment |= {
        "PATH": f"{os.path.dirname(GPUWRAP)}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "3",
        "MINIWDL__SINGULARITY__IMAGE_CACHE": cache,
        "MINIWDL__SINGULARITY__RUN_OPTIONS": '["--containall", "--no-mount=hostfs", "--userns"]',
    }
    files = "--cfg", EXAMPLES / "miniwdl/miniwdl.cfg", EXAMPLES / "miniwdl/train.wdl"
    result = machine.command([release("miniwdl", age), "run", *files])
    assert result.returncode == 0, result.stderr
    lines = json.loads(result.stdout)["outputs"]["folds.lines"]
    assert lines == [f"train {fold}: GPUs [{uuid(3)}]" for fold in (1, 2, 3)]


@pytest.mark.parametrize(
    ("name", "words"), [("cwltool", [FLOW]), ("snakemake", SNAKEMAKE)], ids=["cwltool", "snakemake"]
)
def test_the_oldest_queues_a_task_on_the_host_and_cancels_it(machine, name, words):
    machine.hold("--pool=1,3", "-n2")
    run = machine.start("--pool=1,3", "pipeline", release(name, "oldest"), *words).queued()
    run.send_signal(signal.SIGINT)
    run.says("will not run")
    eventually(lambda: not waiters(machine))


def test_a_snakemake_that_is_too_old_is_refused(machine):
    message = machine.refusal("pipeline", release("snakemake", "too-old"), *SNAKEMAKE)
    assert "version 7.32.4" in message and "8.0 to 9.27" in message
    assert not (machine.folder / "results").exists()


def test_a_cwltool_that_is_too_old_runs_only_what_needs_no_gpu(machine, docker):
    cwltool = release("cwltool", "too-old")
    message = machine.refusal("pipeline", cwltool, f"--default-container={docker.image}", FLOW)
    assert "lacks CUDARequirement" in message and "3.1.20220224 to 3.3" in message
    said = machine.output("pipeline", cwltool, EXAMPLES / "cwl/report.cwl", "--name=plain")
    assert json.loads(said) == {"line": "plain: GPUs []"}
