"""Command lines as people write them, with the prefix and behind a shim."""

import pytest
from rig.driver import uuid
from rig.machine import SHOW
from rig.ways_in import caller


def cards(*indices):
    return ",".join(map(uuid, indices))


@pytest.mark.parametrize("way", ["prefix", "shim"])
def test_an_env_file_can_ask_for_cards(machine, runtime, way):
    (machine.folder / "job.env").write_text('A=1\n# GPUWRAP_GPUS=3\nGPUWRAP_GPUS="2"\n')
    result = caller(machine, way)(*runtime.launch("--env-file=job.env"), *SHOW)
    assert result.stdout == f"{cards(0, 1)}\n", result.stderr


def test_an_env_file_is_read_as_options_on_the_line_are(machine, docker):
    call, file = caller(machine, "shim"), machine.folder / "job.env"
    line = docker.launch("--rm", "--env-file=job.env")
    file.write_text("GPUWRAP_GPUS=2\r\nGPUWRAP_POOL=1,2,3\r\n")
    assert call(*line[:-1], "-eGPUWRAP_GPUS=3", line[-1], *SHOW).stdout == f"{cards(1, 2, 3)}\n"
    file.write_text("GPUWRAP_GPU=2\n")
    assert "unknown setting" in call(*line, "true").stderr
    # As `env` writes it in a job.
    file.write_text("GPUWRAP_COUNT=2\nGPUWRAP_STATE_DIR=/tmp\nGPUWRAP_TASK=fold\n")
    assert call(*line, *SHOW).stdout == "\n"


def test_apptainers_prefixed_variable_can_ask_for_cards(machine, apptainer):
    asking = {"APPTAINERENV_GPUWRAP_GPUS": "2"}
    assert machine.output(*apptainer.launch(), *SHOW, env=asking) == cards(0, 1)


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [([], ["-eCUDA_VISIBLE_DEVICES=2,3"], (2, 3)), (["-n1-4"], [], (0, 1, 2, 3))],
    ids=["a wish", "a range"],
)
def test_a_job_that_has_ended_is_not_in_the_way_while_its_keeper_is_late(
    machine, oci_runtime, options, flags, expected
):
    line = oci_runtime.launch("--rm", "-i", *flags)
    first = machine.start(*line, "sh", "-c", "echo; cat")
    first.line()
    machine.stop(machine.keeper())
    assert first.finish() == 0
    assert machine.output(*options, *line, *SHOW) == cards(*expected)


def test_nor_is_it_for_a_container_that_is_only_created(machine, docker):
    line = docker.launch("--rm", "-i", "-eCUDA_VISIBLE_DEVICES=2,3")
    first = machine.start(*line, "sh", "-c", "echo; cat")
    first.line()
    machine.stop(machine.keeper())
    assert first.finish() == 0
    made = machine.output("docker", "create", *line[2:], "true")
    assert f"GPUWRAP_GRANTED={cards(2, 3)}" in docker.inspect(made)["Config"]["Env"]


@pytest.mark.parametrize("way", ["prefix", "shim"])
@pytest.mark.parametrize(
    "word", ["--gpus all", "--gpus device=0", "-it --gpus all", "--rm --gpus=all"]
)
def test_options_that_are_one_word_are_to_be_split(machine, docker, way, word):
    result = caller(machine, way)(*docker.launch(word), "true")
    assert result.returncode == 125 and "as one word\nSplit it" in result.stderr


def test_so_are_gpuwraps_own(machine):
    assert "as one word" in machine.refusal("--timeout 5", "exec", "true")
