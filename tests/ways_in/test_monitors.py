"""A monitor sees every card and holds none, through every way in."""

import pytest
from rig import ways_in
from rig.compose import Project, asking, reserving, variables
from rig.driver import node, uuid
from rig.machine import SHOW
from rig.runtimes import CARDS, IMAGE
from rig.ways_in import NAME, Request, caller, in_script

from gpuwrap.runtimes.monitors import is_known_image

EXPORTER = "localhost/nvidia/k8s/dcgm-exporter:3.3.6-3.4.2-ubuntu22.04"
NOTE = "counts as a monitor"
VIEW = ["sh", "-c", 'echo "[$CUDA_VISIBLE_DEVICES]" /dev/nvidia?']


@pytest.fixture
def exporter(docker):
    docker("tag", IMAGE, EXPORTER)
    yield ["docker", "run", "--network=none", "--pull=never"]
    docker("rmi", "--force", EXPORTER)


def assert_watches(machine, container):
    """It has every card and a mask, and the only lease is that of the job that holds them all."""
    assert container["State"]["Running"]
    assert [each["Count"] for each in container["HostConfig"]["DeviceRequests"]] == [-1]
    assert variables(container)["CUDA_VISIBLE_DEVICES"] == ""
    status = machine.status()
    assert len(status["leases"]) == 1 and not status["unleased"]


@pytest.mark.parametrize(
    ("image", "is_known"),
    [
        ("nvcr.io/nvidia/k8s/dcgm-exporter:3.3.6-3.4.2-ubuntu22.04", True),
        ("nvcr.io/nvidia/cloud-native/dcgm:4.2.3-1-ubuntu22.04", True),
        ("nvidia/dcgm-exporter", True),
        ("nvidia/dcgm@sha256:0123", True),
        ("mirror:5000/nvidia_k8s_dcgm-exporter:4@sha256:0123", True),
        ("docker://nvcr.io/nvidia/gpu-feature-discovery:v0.8.2", True),
        ("/images/dcgm-exporter_4.2.3-4.1.3.sif", True),
        ("dcgm:5000/train", False),
        ("dcgm/train", False),
        ("train:dcgm", False),
        ("train-with-dcgm", False),
        ("dcgm_training.sif", False),
        ("nvidia/cuda:12.4.0-base-ubuntu22.04", False),
    ],
)
def test_nvidias_images_are_known_in_any_registry_and_tag(image, is_known):
    assert is_known_image(image) == is_known


@pytest.mark.parametrize("way", [ways_in.prefix, ways_in.shim, ways_in.socket, ways_in.compose])
@pytest.mark.parametrize("by", ["request", "image"])
def test_it_starts_while_every_card_is_held(machine, compose, exporter, monkeypatch, way, by):
    if by == "image":
        monkeypatch.setattr(compose, "image", EXPORTER)
        monkeypatch.setattr(ways_in, "IMAGE", EXPORTER)
        monkeypatch.setattr(
            ways_in, "SOCKET_CLIENT", ways_in.SOCKET_CLIENT.replace(IMAGE, EXPORTER)
        )
    machine.hold("-nall")
    status, said = way(
        machine, compose, Request(gpus="monitor" if by == "request" else None)
    ).result()
    assert status == 0, said
    assert said.count("gpuwrap: ") == said.count(NOTE) == (by == "image")
    assert_watches(machine, compose.inspect(NAME))


@pytest.mark.parametrize("made", ["by request", "by image", "bare"])
def test_it_is_started_and_entered_with_no_lease_and_no_warning(machine, docker, exporter, made):
    machine.hold("-nall")
    image = IMAGE if made == "by request" else EXPORTER
    line = ["create", *exporter[2:], "--name=job", "--gpus=all", image, "sleep", "600"]
    if made == "bare":
        docker("create", "-eCUDA_VISIBLE_DEVICES=", *line[1:])
    else:
        machine.output(*["-nmonitor"] * (made == "by request"), "docker", *line)
    for words in ["start", "job"], ["exec", "job", "true"]:
        result = machine.run("--no-wait", "docker", *words)
        assert (result.returncode, result.stderr) == (0, "")
    assert_watches(machine, docker.inspect("job"))


def test_a_request_overrides_the_images_name_and_a_default_does_not(machine, exporter):
    line = [*exporter, "--rm", "--gpus=all"]
    assert machine.output("-n1", *line, EXPORTER, *SHOW) == uuid(0)
    assert caller(machine, "shim")(
        *line, "-eGPUWRAP_MEMORY=1G", EXPORTER, *SHOW
    ).stdout.strip() == uuid(0)
    assert machine.output("-n1", "pipeline", *in_script(*line, EXPORTER, *SHOW)) == ""


def test_behind_a_shim_its_own_empty_list_does_not_cost_it_its_flags(machine, docker, exporter):
    machine.hold("-nall")
    line = *exporter, "-d", "--name=job", "--gpus=all", "-eCUDA_VISIBLE_DEVICES="
    caller(machine, "shim")(*line, EXPORTER, "sleep", "600")
    assert_watches(machine, docker.inspect("job"))


def test_a_service_with_nvidias_runtime_keeps_its_images_list(machine, compose, exporter):
    project = Project(machine, compose).write(exporter={"image": EXPORTER, "runtime": "nvidia"})
    project.up()
    seen = variables(project.containers()["exporter-1"])
    assert (seen["NVIDIA_VISIBLE_DEVICES"], seen["CUDA_VISIBLE_DEVICES"]) == ("all", "")
    assert not machine.leases()


def test_inside_a_job_it_borrows_nothing(machine, docker, exporter):
    line = in_script(*exporter, "-d", "--name=job", "--gpus=all", EXPORTER, "sleep", "600")
    machine.output("-n1", "exec", *line)
    machine.hold("-nall")
    assert_watches(machine, docker.inspect("job"))


def test_with_no_gpu_flag_it_is_given_every_card(machine, oci_runtime):
    machine.hold("-nall")
    line = "-nmonitor", "--cdi", "--pool=1", *oci_runtime.launch("--rm")
    assert machine.output(*line, *VIEW).split() == ["[]", *sorted(map(node, range(CARDS)))]


@pytest.mark.parametrize("flags", [[], ["--nv"]], ids=str)
def test_apptainer_hides_no_card_from_it(machine, with_nodes, apptainer, flags):
    with_nodes.admit(machine)
    machine.hold("-nall")
    nodes = ["sh", "-c", 'echo "[$CUDA_VISIBLE_DEVICES]"; find /dev/nvidia? -type c']
    seen = machine.output("-nmonitor", *apptainer.launch(*flags), *nodes)
    assert seen.split() == ["[]", *sorted(map(node, range(CARDS)))]


def test_on_the_host_it_is_masked(machine):
    machine.hold("-nall")
    assert machine.variables("-nmonitor", "exec")["CUDA_VISIBLE_DEVICES"] == ""


def test_a_project_keeps_its_monitors_beside_its_work(one_card, compose, exporter):
    project = Project(one_card, compose).write(
        train=reserving(count="all"),
        exporter=reserving(count="all") | {"image": EXPORTER},
        other=reserving(count="all") | asking(gpus="monitor"),
    )
    project.up(options=["-n1"])
    project.bare("stop", "exporter", "other")
    assert "gpuwrap" not in project.up()
    for name in "exporter-1", "other-1":
        assert_watches(one_card, project.containers()[name])
