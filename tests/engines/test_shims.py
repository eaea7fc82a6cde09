"""Lasting shims: `gpuwrap shim DIR`."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from rig.driver import card, uuid
from rig.machine import GPUWRAP, HOLD, SHOW
from rig.processes import eventually
from rig.runtimes import script
from rig.slurm import SLURM_GPU_JOB

import gpuwrap

AWKWARD = 'it\'s a "shim" $HOME `x` {é}\n'


def shims(machine, *options, name="shims", **more):
    """Write shims, and put them first on the machine's PATH."""
    folder = machine.folder / name
    machine.output(*options, "shim", folder, **more)
    machine.environment["PATH"] = f"{folder}:{machine.environment['PATH']}"
    return folder


def granted(machine, words, **more):
    result = machine.command([*words, *SHOW], **more)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def stripped(*words):
    """A shell that starts a runtime as Nextflow starts Singularity."""
    return ["sh", "-c", 'env - PATH="$PATH" "$@"; exit', "sh", *words]


@pytest.fixture
def echo(machine):
    """A `docker` that prints its words and its environment, and is the only runtime."""
    path = script(machine.folder / "bin/docker", 'printf "[%s]" "$@"; echo; /usr/bin/env; exit 3')
    machine.environment |= {"PATH": str(path.parent), "DOCKER_HOST": f"unix://{path}.nothing"}
    return path


def test_a_launch_that_asks_gets_a_card_of_the_shims_pool(machine, runtime):
    shims(machine, "--pool=2", name=AWKWARD)
    launch = runtime.gpu_launch(machine.folder)
    assert granted(machine, launch, env={"CUDA_VISIBLE_DEVICES": "0"}) == uuid(2)


def test_a_shim_works_with_only_a_path(machine, hpc_runtime):
    shims(machine, "-n2", env={"CUDA_VISIBLE_DEVICES": "1,2,3"})
    machine.hold("--pool=1")
    words = ["env", "-", f"PATH={machine.environment['PATH']}", *hpc_runtime.launch("--nv")]
    assert granted(machine, words) == f"{uuid(2)},{uuid(3)}"


@pytest.mark.parametrize(
    "words",
    [
        ["--version"],
        ["pull", "a b", "", "*"],
        ["--brand-new", "ps"],
        ["compose", "ps"],
        ["-H", "ssh://node", "compose", "up"],
        ["run", "--brand-new", "img"],
        ["run", "img", "train", "--gpus", "2"],
        ["-H", "ssh://node", "run", "--runtime=runc", "img"],
        ["stop", "-t", "0", "unknown"],
    ],
    ids=" ".join,
)
def test_whatever_asks_for_no_gpu_passes_through_unchanged(machine, echo, words):
    bare = machine.command(["docker", *words], env={"LD_LIBRARY_PATH": None})
    shims(machine, "-n2")
    machine.cards(4, crash=1)
    shimmed = machine.command(["docker", *words], env={"LD_LIBRARY_PATH": None})

    def seen(result):
        lines = result.stdout.splitlines()
        return result.returncode, result.stderr, sorted(x for x in lines if x[:5] != "PATH=")

    assert seen(shimmed) == seen(bare)
    assert not machine.state.exists()


def loaded(machine, words):
    shim = shims(machine) / words[0]
    shim.write_text(shim.read_text().replace(" -I -S ", " -I -S -X importtime "))
    bare = machine.command([sys.executable, "-X", "importtime", "-c", "pass"])

    def names(result):
        return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    extra = names(machine.command(words)) - names(bare)
    assert "gpuwrap.cli.shimmed" in extra
    return extra


@pytest.mark.parametrize("line", ["ps", "exec job start", "run --help"])
def test_a_pass_through_loads_no_more_than_a_bare_interpreter(machine, echo, line):
    extra = loaded(machine, ["docker", *line.split()])
    assert {name for name in extra if not name.startswith("gpuwrap")} <= {"errno"}


def test_a_launch_that_gets_no_gpu_loads_neither_the_ledger_nor_a_library(machine, runtime):
    extra = loaded(machine, [*runtime.launch(), "true"])
    assert extra.isdisjoint(["gpuwrap.ledger", "docker", "filelock", "pynvml", "spython"])


def test_a_task_that_wants_no_gpu_does_not_load_the_queue(machine, runtime):
    machine.environment |= {"GPUWRAP_TASK": "align", "GPUWRAP_GPUS": "0"}
    extra = loaded(machine, [*runtime.launch(), "true"])
    assert "gpuwrap.launch.rewriting" in extra
    assert extra.isdisjoint(["gpuwrap.acquire.core", "gpuwrap.ledger.records", "filelock"])


@pytest.mark.parametrize(
    ("flags", "environment", "count"),
    [
        ("--gpus all", {}, 3),
        ("--gpus 2", {}, 2),
        ("-e GPUWRAP_MODEL=a100", {}, 3),
        ("--gpus 2", {"GPUWRAP_GPUS": "1"}, 1),
        ("", {"GPUWRAP_TASK": "align", "GPUWRAP_GPUS": "4"}, 4),
        ("--gpus all", {"GPUWRAP_TASK": "align", "GPUWRAP_GPUS": "0"}, 0),
        ("-e GPUWRAP_GPUS=1", {"GPUWRAP_TASK": "align", "GPUWRAP_GPUS": "4"}, 1),
    ],
    ids=str,
)
def test_a_shims_options_are_only_defaults(machine, docker, flags, environment, count):
    shims(machine, "-n3")
    words = [*docker.launch("--rm", *flags.split()), "sh", "-c", "echo $GPUWRAP_COUNT"]
    assert machine.command(words, env=environment).stdout == f"{count}\n"


def test_a_tasks_type_can_be_ignored(machine, apptainer):
    task = {"GPUWRAP_TASK": "align", "GPUWRAP_MODEL": "v100"}
    shims(machine)
    assert "can ever meet" in machine.command([*apptainer.launch(), "true"], env=task).stderr
    shims(machine, "--ignore-type")
    assert granted(machine, apptainer.launch(), env=task) == uuid(0)


def test_in_another_scheduler_job_the_pool_is_the_tasks_own(machine, apptainer):
    shims(machine, env={**SLURM_GPU_JOB, "SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0"})
    words = stripped(*apptainer.launch("--nv"))
    for job, expected in ("1", 0), ("2", 3):
        environment = {**SLURM_GPU_JOB, "SLURM_JOB_ID": job, "CUDA_VISIBLE_DEVICES": "3"}
        assert granted(machine, words, env=environment) == uuid(expected)
    refused = machine.command([*words, "true"], env={"SLURM_JOB_ID": "2"})
    assert refused.returncode == 125 and "allocated no GPU" in refused.stderr


def test_on_another_host_the_pool_is_the_tasks_own(machine, apptainer, unshare):
    shims(machine, "--pool=0")
    elsewhere = ["unshare", "--uts", "sh", "-c", 'hostname node7 && exec "$@"', "sh"]
    words = [*elsewhere, *stripped(*apptainer.launch("--nv"))]
    assert granted(machine, words, env={"CUDA_VISIBLE_DEVICES": "2"}) == uuid(2)


def test_the_pool_is_kept_by_uuid(machine, apptainer):
    shims(machine, "--pool=0")
    machine.cards([card(3), card(0)])
    assert granted(machine, apptainer.launch("--nv")) == uuid(0)


def test_a_shim_written_with_no_pool_uses_its_callers(machine, apptainer):
    shims(machine)
    launch = apptainer.launch("--nv")
    assert granted(machine, launch, env={"CUDA_VISIBLE_DEVICES": "2"}) == uuid(2)


def test_an_empty_pool_stays_empty(machine, apptainer):
    shims(machine, env={"CUDA_VISIBLE_DEVICES": ""})
    said = machine.command([*apptainer.launch("--nv"), "true"]).stderr
    assert "The pool is CUDA_VISIBLE_DEVICES='', as it was when `gpuwrap shim` ran" in said


def test_shims_never_find_each_other(one_card, docker):
    first, _ = shims(one_card), shims(one_card, name="more")
    launch = docker.launch("--rm", "--gpus=all")
    for words in launch, [GPUWRAP, *launch], [GPUWRAP, first / "docker", *launch[1:]]:
        assert granted(one_card, words, env={"GPUWRAP_NO_WAIT": "1"}) == uuid(0)


def test_a_sites_wrapper_that_calls_the_runtime_by_name_takes_no_second_card(one_card, podman):
    script(one_card.folder / "site/docker", 'exec podman "$@"')
    one_card.environment["PATH"] = f"{one_card.folder}/site:{os.environ['PATH']}"
    shims(one_card, "--no-wait")
    assert granted(one_card, ["docker", *podman.launch("--rm", "--gpus=all")[1:]]) == uuid(0)


def test_only_installed_runtimes_get_a_shim(machine, echo):
    assert set(os.listdir(shims(machine))) == {
        "docker",
        "gpuwrap.config",
        ".gpuwrap-nextflow",
    }
    echo.unlink()
    assert machine.command(["docker", "ps"]).returncode == 127
    assert "is on PATH" in machine.refusal("shim", "other")


def test_a_real_program_is_never_overwritten(machine, echo):
    before = echo.read_text()
    assert "is not a shim" in machine.refusal("shim", echo.parent)
    assert "has a colon" in machine.refusal("shim", "a:b")
    assert "cannot write" in machine.refusal("shim", echo / "below")
    assert echo.read_text() == before


def test_a_shim_whose_gpuwrap_has_gone_passes_on_only_what_starts_nothing(machine, echo):
    shutil.copy(echo, echo.with_name("apptainer"))
    copy = machine.folder / "copy/gpuwrap"
    shutil.copytree(os.path.dirname(gpuwrap.__file__), copy)
    shims(machine, env={"PYTHONPATH": copy.parent})
    assert machine.command(["docker", "ps"]).returncode == 3
    shutil.rmtree(copy)
    for line in [
        "docker",
        "docker ps --format '{{.ID}} *' ''",
        "docker logs run",
        "docker stop up",
        "docker --context here container rm -f box",
        "docker compose -f x.yaml down",
        "docker exec box ls",
        "apptainer instance list",
    ]:
        words = shlex.split(line)
        result = machine.command(words)
        assert (result.returncode, result.stderr) == (3, ""), line
        assert result.stdout.splitlines()[0] == f"[{']['.join(words[1:])}]"
    for line in [
        "docker run --gpus all img",
        "docker run img",
        "docker --context here container create img",
        "docker start box",
        "docker compose -f x.yaml up",
        "docker exec -e GPUWRAP_GPUS=1 box train",
        "/usr/bin/env GPUWRAP_MEMORY=1G docker exec box train",
        "apptainer exec --nv img train",
        "apptainer instance start img box",
        f"{machine.folder}/shims/.gpuwrap-nextflow/gpuwrap-exec /bin/true",
    ]:
        result = machine.command(shlex.split(line))
        assert (result.returncode, result.stdout) == (125, ""), line
        assert f"no longer at {copy}" in result.stderr and "`gpuwrap shim` again" in result.stderr


@pytest.mark.parametrize(
    "verb", [["stop", "-t", "5"], ["kill"], ["container", "rm", "-f"]], ids=str
)
def test_stopping_a_waiting_task_by_name_cancels_it(one_card, oci_runtime, verb):
    shims(one_card)
    holder = one_card.hold()
    task, other = (
        one_card.spawn([*oci_runtime.launch("--gpus=all", "--name", name), "echo", "ran"]).queued()
        for name in ("nxf-1", "nxf-2")
    )
    stopped = one_card.command([oci_runtime.name, *verb, "nxf-1"])
    assert (stopped.returncode, stopped.stdout) == (0, "nxf-1\n")
    assert task.finish() == 143 and task.stdout.read() == b""
    holder.finish()
    assert other.line() == "ran" and other.finish() == 0
    assert len(oci_runtime.containers()) == 1
    eventually(one_card.is_clean)


def test_a_stop_just_after_the_grant_waits_for_the_container(one_card, docker):
    gate = one_card.folder / "gate"
    os.mkfifo(gate)
    slow = f'[ "$1" = run ] && echo granted && read go <{gate}\nexec {shutil.which("docker")} "$@"'
    client = script(one_card.folder / "site/docker", slow)
    task = one_card.start(client, *docker.launch("-i", "--name=job")[1:], *HOLD)
    assert task.line() == "granted"
    stop = one_card.start("docker", "kill", "job")
    with pytest.raises(subprocess.TimeoutExpired):
        stop.wait(1)
    gate.write_text("go\n")
    assert (stop.finish(), task.wait()) == (0, 137)
