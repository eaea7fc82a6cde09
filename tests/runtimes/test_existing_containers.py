"""What gpuwrap reads from a container that exists already."""

import json
import os
import shutil

import pytest
from rig.driver import uuid
from rig.rewriting import CARDS

from gpuwrap import runtimes
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.docker.api import ApiExec
from gpuwrap.runtimes.docker.daemon import Daemon

CDI = f"--device=nvidia.com/gpu={uuid(0)}"


def create(runtime, name, *options):
    return [runtime.name, "create", "--network=none", f"--name={name}", *options, runtime.image]


def started_by(runtime, *names):
    environment = {"PATH": os.environ["PATH"], **runtime.environment}
    command = runtimes.read([runtime.name, "start", *names], environment)
    found = command.runtime.targets(command)
    return [target.container.name for target in found.ours], found.foreign


def test_a_start_tells_gpuwraps_containers_from_others_with_cards(machine, oci_runtime):
    machine.output(*create(oci_runtime, "ours"), "true")
    machine.output("-n0", *create(oci_runtime, "none", CDI, "--privileged"), "true")
    oci_runtime(*create(oci_runtime, "bare", CDI)[1:], "true")
    oci_runtime(*create(oci_runtime, "cpu")[1:], "true")
    oci_runtime(*oci_runtime.launch("-d", "--name=running", CDI)[1:], "sleep", "600")
    names = "ours", "none", "bare", "cpu", "running", "absent"
    assert started_by(oci_runtime, *names) == (["ours"], ["bare"])


def test_each_way_that_docker_gives_cards_to_compute_on(docker):
    computing = {
        "all": ["--gpus=all"],
        "count": ["--gpus=1"],
        "runtime": ["--runtime=nvidia"],
        "node": ["--device=/dev/nvidia0"],
    }
    others = {
        "monitor": ["--gpus=all,capabilities=utility"],
        "exporter": ["--runtime=nvidia", "-eNVIDIA_DRIVER_CAPABILITIES=utility"],
        "void": ["--runtime=nvidia", "-eNVIDIA_VISIBLE_DEVICES=void"],
        "privileged": ["--privileged"],
    }
    for name, options in (computing | others).items():
        docker(*create(docker, name, *options)[1:], "true")
    assert started_by(docker, *computing, *others) == ([], list(computing))


@pytest.mark.parametrize("spelling", ["/job", " job", "id"])
def test_a_start_waits_however_the_container_is_named(one_card, docker, spelling):
    made = one_card.output(*create(docker, "job"), "true")
    one_card.hold()
    name = made[:5] if spelling == "id" else spelling
    one_card.refusal("--no-wait", "docker", "start", name, status=75)


def test_the_daemon_is_asked_without_its_client(one_card, docker):
    """This `docker` is a real binary that can answer no question."""
    one_card.output(*create(docker, "job"), "true")
    docker(*docker.launch("-d", "--name=box", "--gpus=all")[1:], "sleep", "600")
    (one_card.folder / "bin").mkdir()
    shutil.copy("/bin/echo", one_card.folder / "bin/docker")
    one_card.environment["PATH"] = f"{one_card.folder}/bin:{os.environ['PATH']}"
    one_card.output("shim", "shims")
    assert one_card.command(["shims/docker", "run", docker.image]).stdout == f"run {docker.image}\n"
    assert f"GPUWRAP_GRANTED={uuid(0)}" in one_card.output("-n1", "docker", "exec", "box", "true")
    one_card.hold()
    one_card.refusal("--no-wait", "docker", "start", "job", status=75)


def test_an_exec_through_the_api_changes_only_its_variables(docker):
    made = docker(*docker.launch("-d", "--name=box", "--gpus=2")[1:], "sleep", "600")
    fields = {"Cmd": ["python", "train.py"], "Tty": True, "env": ["A=1", "CUDA_VISIBLE_DEVICES=5"]}
    launch = ApiExec(fields, "box", Daemon(str(docker.socket)), {"HF_TOKEN": "secret"})
    assert (launch.box().cards, launch.title) == (("0", "1"), "train.py")
    assert launch.container().id == made and not launch.container().is_attached
    sent = json.loads(launch.rewrite(GrantedCards(CARDS[:1], lease="L"), ("HF_TOKEN",)))
    entries = sent.pop("Env")
    assert sent == {"Cmd": ["python", "train.py"], "Tty": True}
    assert {"A=1", "HF_TOKEN=secret", "CUDA_VISIBLE_DEVICES=1", "GPUWRAP_LEASE=L"} <= set(entries)
    assert "CUDA_VISIBLE_DEVICES=5" not in entries
