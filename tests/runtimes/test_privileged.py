"""A privileged container has every card's node, so its variables must name its own among all."""

from contextlib import closing

import pytest
from rig import runtimes
from rig.driver import card, node, uuid
from rig.namespace import Namespace
from rig.slurm import SLURM_GPU_JOB

SHOW = ["sh", "-c", 'echo /dev/nvidia?; echo "$CUDA_VISIBLE_DEVICES"']


@pytest.fixture(scope="module")
def docker_daemon(new_folder, root_folder, with_nodes):
    folder = new_folder()
    with_nodes.place_dockerd(folder)
    daemon = runtimes.Docker(folder, root_folder)
    yield daemon
    daemon.stop()


def test_only_privilege_shows_the_other_cards(machine, with_nodes, oci_runtime):
    with_nodes.admit(machine)
    plain = machine.run("--cdi", "--pool=3", *oci_runtime.launch("--rm"), *SHOW)
    assert (plain.stdout, plain.stderr) == (f"{node(3)}\n0\n", "")
    exposed = machine.run("--cdi", "--pool=3", *oci_runtime.launch("--rm", "--privileged"), *SHOW)
    every = " ".join(sorted(map(node, range(runtimes.CARDS))))
    assert exposed.stdout == f"{every}\n3\n", exposed.stderr
    assert "--privileged can expose every GPU" in exposed.stderr


def mask(machine, docker, *options, flags=("--privileged",), **more):
    line = machine.output("--dry-run", *options, *docker.launch("--gpus=all", *flags), **more)
    return line.partition(" CUDA_VISIBLE_DEVICES=")[2].split()[0]


def test_an_exposed_container_gets_indices_wherever_they_are_certain(machine, docker):
    assert mask(machine, docker, "-nall") == "0,1,2,3"
    assert mask(machine, docker, "-n2", "--pool=3,1") == "3,1"
    # A mount may or may not bring the other cards, which changes no index of the first ones.
    assert mask(machine, docker, "-n2", "--pool=0,1", flags=["-v/dev:/dev"]) == "0,1"
    assert mask(machine, docker, "--pool=1", flags=["-v/dev:/dev"]) == uuid(1)
    with_mps = "--privileged", "-eCUDA_MPS_PIPE_DIRECTORY=/tmp/pipes"
    assert mask(machine, docker, flags=with_mps) == uuid(0)
    assert mask(machine, docker, env={**SLURM_GPU_JOB, "CUDA_VISIBLE_DEVICES": "0"}) == uuid(0)
    machine.cards([card(0, bus=90), card(1)])
    assert mask(machine, docker) == uuid(0)


@pytest.mark.parametrize("fifth", ["absent", "covered"])
def test_a_caller_that_lacks_one_of_the_nodes_cards_gives_uuids(machine, docker, new_folder, fifth):
    with closing(Namespace(new_folder())) as namespace:
        namespace.add_nvidia_nodes()
        namespace.admit(machine)
        namespace.mount("-t", "tmpfs", "none", "/sys/bus")
        on_bus = namespace.root / "sys/bus/pci/drivers/nvidia"
        for index in range(runtimes.CARDS):
            (on_bus / f"0000:1{index}:00.0").mkdir(parents=True)
        assert mask(machine, docker, "--pool=1") == "1"
        (on_bus / "0000:01:00.0").mkdir()
        if fifth == "covered":
            (namespace.root / "dev/nvidia9").touch()
        assert mask(machine, docker, "--pool=1") == uuid(1)


def test_a_command_in_a_privileged_container_gets_the_nodes_indices(machine, with_nodes, docker):
    with_nodes.admit(machine)
    machine.output(
        "-n2", "--pool=1,3", *docker.launch("-d", "--name=box", "--privileged"), "sleep", "600"
    )
    assert machine.output("-n1", "--pool=3", "docker", "exec", "box", *SHOW).endswith("\n3")
