"""`nvidia-docker`, and the other programs that people type in a runtime's place."""

import os
import shutil

import pytest
from rig.driver import uuid
from rig.machine import SHOW
from rig.processes import eventually
from rig.runtimes import script

SERVE = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]
# What NVIDIA's script does, for a line with no global option.
NVIDIAS = """verb=$1; shift
case $verb in
    run | create) set -- --runtime=nvidia ${NV_GPU:+-e "NVIDIA_VISIBLE_DEVICES=$NV_GPU"} "$@" ;;
    version) echo 'NVIDIA Docker: 2' ;;
esac
docker "$verb" "$@"
"""


def install(machine, kind, name="nvidia-docker"):
    path = machine.folder / "bin" / name
    path.parent.mkdir()
    machine.environment["PATH"] = f"{path.parent}:{os.environ['PATH']}"
    real = shutil.which("docker")
    if kind == "link":
        path.symlink_to(real)
    else:
        adding = '[ "$1" = run ] && shift && set -- run --gpus all "$@"\nexec docker "$@"'
        script(path, {"NVIDIA's": NVIDIAS, "alias": f'exec {real} "$@"', "adding": adding}[kind])


@pytest.fixture(params=["NVIDIA's", "alias", "link"])
def kind(request, machine, docker):
    install(machine, request.param)
    return request.param


def launch(docker, *options):
    return ["nvidia-docker", *docker.launch(*options)[1:]]


def test_a_launch_holds_its_card(one_card, docker, kind):
    one_card.output(*launch(docker, "-d", "--name=job"), *SERVE)
    found = docker.inspect("job")
    assert f"NVIDIA_VISIBLE_DEVICES={uuid(0)}" in found["Config"]["Env"]
    assert (found["HostConfig"]["Runtime"] == "nvidia") == (kind == "NVIDIA's")
    assert bool(found["HostConfig"]["DeviceRequests"]) == (kind != "NVIDIA's")
    assert not one_card.is_free()
    one_card.output("nvidia-docker", "stop", "job")
    eventually(one_card.is_clean)
    one_card.hold()
    one_card.refusal("--no-wait", "nvidia-docker", "start", "job", status=75)


@pytest.mark.parametrize("listed", ["3,1", "3 1", f"{uuid(3)},{uuid(1)},"])
def test_nv_gpu_names_cards(machine, docker, kind, listed):
    machine.output(*launch(docker, "--name=job"), "true", env={"NV_GPU": listed})
    lists = [e for e in docker.inspect("job")["Config"]["Env"] if e.startswith("NVIDIA_VISIBLE")]
    assert lists == [f"NVIDIA_VISIBLE_DEVICES={uuid(3)},{uuid(1)}"]


def test_nv_gpu_cannot_leave_the_pool(machine, docker, kind):
    assert "outside the pool" in machine.refusal("--pool=0", *launch(docker), env={"NV_GPU": "1"})


def test_other_subcommands_pass_through(machine, docker, kind):
    words = "nvidia-docker", "version", "--format={{.Client.Version}}"
    assert machine.output(*words) == machine.command(words).stdout.strip()
    assert not machine.state.exists()


def test_behind_a_shim_it_takes_one_card_once(machine, docker, kind):
    flags = [] if kind == "NVIDIA's" else ["--gpus=all"]
    words = "--pool=2", "--no-wait", "pipeline", "sh", "-c", '"$@"', "sh"
    assert machine.output(*words, *launch(docker, *flags), *SHOW) == uuid(2)


def test_exec_does_not_let_it_past_the_grant(machine, docker, kind):
    assert machine.output("--pool=2", "exec", *launch(docker, "--gpus=all"), *SHOW) == uuid(2)


def test_one_that_adds_every_card_itself_is_served_only_where_it_calls_docker(machine, docker):
    install(machine, "adding")
    assert "gpuwrap exec nvidia-docker" in machine.refusal(*launch(docker), "true")
    assert machine.output("--pool=2", "exec", *launch(docker), *SHOW) == uuid(2)
    assert machine.output("--pool=2", "pipeline", "env", *launch(docker), *SHOW) == uuid(2)


def test_debians_old_name_for_docker(machine, docker):
    install(machine, "link", "docker.io")
    assert machine.output("--pool=2", "docker.io", *docker.launch()[1:], *SHOW) == uuid(2)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("run-singularity", "gpuwrap singularity run"),
        ("docker.exe", "Windows"),
        ("podman-compose", "`run`"),
        ("podman-hpc", "gpuwrap exec"),
        ("nerdctl", "gpuwrap exec"),
    ],
)
def test_a_program_that_is_not_the_same_is_refused_with_what_to_do(machine, name, hint):
    said = machine.refusal(name, "run", "image")
    assert f"`{name}` is not supported" in said and hint in said
