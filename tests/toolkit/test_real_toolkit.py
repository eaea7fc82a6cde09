"""NVIDIA's real toolkit, on the stand-in driver: which device nodes a job really has."""

import json
from contextlib import closing

import pytest
from rig.driver import card, node, slice_uuid, sliced, uuid
from rig.hosts import Host, HostsPodman
from rig.machine import set_constants
from rig.processes import eventually, pop_first_to_print
from rig.toolkit import HOOK, RUNTIME, SPEC, slice_nodes, write_spec

pytestmark = pytest.mark.slow

CARDS = [card(0), sliced(1, {0: "3g.20gb", 1: "3g.20gb"}), card(2), card(3)]
NODES = {uuid(index): {node(index)} for index in (0, 2, 3)}
NODES |= {slice_uuid(1, slot): set(slice_nodes(1, slot)) for slot in (0, 1)}
LIST = "$(ls /dev/nvidia? /dev/nvidia-caps/* 2>/dev/null)"
REPORT = f'echo "$GPUWRAP_GRANTED" "$CUDA_VISIBLE_DEVICES" {LIST}'
# As in the main job's own test, only one task can make a folder of a given name.
TASK = f"""
    mkdir "/shared/$GPUWRAP_GRANTED" || exit 99
    {REPORT}
    read line
    rmdir "/shared/$GPUWRAP_GRANTED"
"""

# Each is a line that, without gpuwrap, has every card.
ROUTES = {
    "docker-hook": "docker run --gpus=all",
    "docker-runtime": "docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=all",
    "docker-cdi": "docker run --device=nvidia.com/gpu=all",
    "podman-runtime": f"podman --runtime=/usr/bin/{RUNTIME} run -e NVIDIA_VISIBLE_DEVICES=all",
    "podman-cdi": "podman run --device=nvidia.com/gpu=all",
}
MODE = "nvidia-container-runtime.mode"
ONLY_PRIVILEGED = "accept-nvidia-visible-devices-envvar-when-unprivileged=false"
BY_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts=true"
MOUNTS = "/dev/null:/var/run/nvidia-container-devices"
every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(scope="module")
def installed(new_folder, root_folder, library, unshare):
    def set_up(host):
        host.namespace.add_mig_nodes(minor=card(1)["minor"])
        host.toolkit.install_driver(library(), CARDS)
        host.toolkit.generate()

    with closing(Host(new_folder, root_folder, set_up, programs=[HOOK, RUNTIME])) as made:
        made.podman = HostsPodman(made, new_folder(), root_folder)
        made.generated = (made.namespace.root / SPEC.lstrip("/")).read_text()
        yield made


@pytest.fixture
def host(machine, installed):
    """The host with the toolkit's default settings, and a current specification."""
    (installed.namespace.root / SPEC.lstrip("/")).write_text(installed.generated)
    installed.toolkit.configure()
    machine.cards(CARDS)
    machine.environment |= installed.environment | installed.podman.environment
    installed.namespace.admit(machine)
    yield installed
    machine.close()
    installed.clear()
    installed.podman.clear()


def remove_specification(host):
    (host.namespace.root / SPEC.lstrip("/")).unlink()


def launch(host, route, *options):
    """The words of a launch by one of the `ROUTES`, up to and including the image."""
    if route == "podman-runtime":  # With a specification, gpuwrap would choose that.
        remove_specification(host)
    return [*ROUTES[route].split(), "--network=none", "--rm", *options, host.image]


def read(report):
    """A job's grant, its list for CUDA and its nodes."""
    granted, listed, *nodes = report.split()
    return granted, listed, set(nodes)


def view(machine, *words):
    return read(machine.output(*words, "sh", "-c", REPORT))


def bare_nodes(machine, host, *words):
    result = machine.command([*host.namespace.enter, *words, "sh", "-c", f"echo {LIST}"])
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


@every_route
@pytest.mark.parametrize(
    "pool", [[uuid(0), uuid(3)], [slice_uuid(1, 0), slice_uuid(1, 1)]], ids=["cards", "slices"]
)
def test_four_tasks_run_two_at_a_time_each_with_only_its_own_nodes(machine, host, route, pool):
    shared = machine.folder / "shared"
    shared.mkdir()
    machine.environment["CUDA_VISIBLE_DEVICES"] = ",".join(pool)
    words = launch(host, route, "-i", "-v", f"{shared}:/shared")
    waiting = [machine.start(*words, "sh", "-c", TASK) for _ in range(4)]

    while waiting:
        pair = [pop_first_to_print(waiting) for _ in range(2)]
        seen = sorted(read(task.line()) for task in pair)
        assert seen == [(name, "0", NODES[name]) for name in sorted(pool)]
        eventually(lambda: len(machine.waiters()) == len(waiting))
        assert not any(task.has_printed() for task in waiting)
        assert [task.finish() for task in pair] == [0, 0]

    eventually(machine.is_clean)


@every_route
def test_a_line_that_has_every_card_bare_gets_just_two(machine, host, route):
    words = launch(host, route)
    assert bare_nodes(machine, host, *words) >= set(map(node, range(4)))
    assert view(machine, "-n2", "--pool=2,3", *words)[1:] == ("0,1", {node(2), node(3)})


@every_route
def test_a_launch_with_no_card_has_no_node(machine, host, route):
    assert machine.output("-n0", *launch(host, route), "sh", "-c", f"echo {LIST}") == ""


@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_doctor_passes(machine, host, runtime):
    report = json.loads(machine.output("doctor", "--json", runtime))
    assert {each["level"] for each in report["findings"] if each["check"] == runtime} == {"ok"}


@pytest.mark.parametrize("mode", ["legacy", "cdi", "jit-cdi"])
def test_the_usual_line_works_in_each_mode(machine, host, mode):
    host.toolkit.configure(f"{MODE}={mode}")
    assert view(machine, "--pool=3", *launch(host, "docker-hook")) == (uuid(3), "0", {node(3)})


def test_a_name_that_needs_no_specification_still_needs_none(machine, host):
    host.toolkit.configure(f"{MODE}=cdi")
    remove_specification(host)
    words = launch(host, "docker-runtime", "-eNVIDIA_VISIBLE_DEVICES=runtime.nvidia.com/gpu=all")
    assert view(machine, "--pool=3", *words) == (uuid(3), "0", {node(3)})


def test_swarms_variable_does_not_bring_another_card(machine, host):
    host.toolkit.configure("swarm-resource=DOCKER_RESOURCE_GPU")
    words = launch(host, "docker-runtime", "-eDOCKER_RESOURCE_GPU=0")
    assert bare_nodes(machine, host, *words) == {node(0)}
    assert view(machine, "--pool=3", *words) == (uuid(3), "0", {node(3)})


@pytest.mark.parametrize("route", ["docker-hook", "docker-runtime"])
def test_a_toolkit_that_ignores_its_variable_is_bypassed_by_cdi_or_refused(machine, host, route):
    """Kubernetes' nodes are often set up so."""
    host.toolkit.configure(ONLY_PRIVILEGED)
    words = launch(host, route)
    assert bare_nodes(machine, host, *words) == set()
    assert view(machine, "--pool=3", *words) == (uuid(3), "0", {node(3)})
    remove_specification(host)
    assert "when-unprivileged = false" in machine.refusal("-n1", *words, "true")
    assert "when-unprivileged = false" in machine.run("doctor", "docker").stdout
    assert machine.is_clean()


@pytest.mark.parametrize("option", ["--cap-add=sys_admin", f"--volume={MOUNTS}/all"])
def test_lines_that_such_a_toolkit_does_serve_need_no_specification(machine, host, option):
    host.toolkit.configure(ONLY_PRIVILEGED, BY_MOUNTS)
    remove_specification(host)
    assert node(3) in view(machine, "--pool=3", *launch(host, "docker-runtime", option))[2]


@pytest.mark.parametrize(
    "option", [f"--volume={MOUNTS}/0", "--annotation=cdi.k8s.io/job=nvidia.com/gpu=0"]
)
def test_a_request_that_beats_the_variable_does_not_take_the_grants_place(machine, host, option):
    host.toolkit.configure(BY_MOUNTS)
    words = launch(host, "docker-runtime", option)
    assert bare_nodes(machine, host, *words) == {node(0)}
    _, listed, nodes = view(machine, "--pool=3", *words)
    assert listed == uuid(3) and node(3) in nodes
    remove_specification(host)
    assert "it obeys" in machine.refusal("-n1", *words, "true")


def generate_with_two_nodes_swapped(host, library):
    swapped = [card(0, minor=card(3)["minor"]), *CARDS[1:3], card(3, minor=card(0)["minor"])]
    host.toolkit.install_driver(library(), swapped)
    host.toolkit.generate()
    host.toolkit.install_driver(library(), CARDS)


def test_a_specification_from_before_the_nodes_changed_places(machine, host, library):
    generate_with_two_nodes_swapped(host, library)
    for route in "docker-cdi", "podman-cdi":
        assert view(machine, "--pool=3", *launch(host, route)) == (uuid(3), "0", {node(3)})


def test_a_daemon_that_serves_gpus_from_cdi_is_given_no_outdated_name(machine, host, library):
    words = "--pool=3", *launch(host, "docker-hook")
    generate_with_two_nodes_swapped(host, library)
    assert "--gpus" in machine.output("--dry-run", *words)

    # Docker 29.2 is not to be had here, so this daemon has to count as one.
    set_constants(machine, "gpuwrap.runtimes.docker.toolkit", _CDI_COMES_FIRST=(28, 0))
    assert "--gpus" not in machine.output("--dry-run", *words)
    assert view(machine, *words) == (uuid(3), "0", {node(3)})
    write_spec(host.namespace.root / SPEC.lstrip("/"), {uuid(3): [node(0)]})
    assert "out of date" in machine.refusal(*words, "true")
    host.toolkit.generate()
    assert "--gpus" in machine.output("--dry-run", *words)


def test_the_remedy_for_an_outdated_specification_works(machine, host):
    words = "--pool=3", *launch(host, "podman-cdi")
    write_spec(host.namespace.root / SPEC.lstrip("/"), {uuid(3): [node(0)]})
    unit = host.namespace.root / "etc/systemd/system/nvidia-cdi-refresh.service"
    unit.parent.mkdir(parents=True, exist_ok=True)
    unit.touch()
    try:
        assert f"systemctl restart {unit.name}" in machine.refusal(*words, "true")
    finally:
        unit.unlink()
    host.toolkit.generate(path=machine.refusal(*words, "true").partition("--output=")[2].strip())
    assert view(machine, *words) == (uuid(3), "0", {node(3)})


@pytest.mark.parametrize("route", ["docker-runtime", "docker-cdi", "podman-cdi"])
def test_a_container_that_is_started_later_holds_the_card_that_it_has(machine, host, route):
    runtime, _, *options = launch(host, route, "--name=later", "-i")
    machine.output("--pool=3", runtime, "create", *options, "sh", "-c", f"{REPORT}; read line; :")
    job = machine.start(runtime, "start", "-ai", "later")
    assert read(job.line()) == (uuid(3), "0", {node(3)})
    assert not machine.is_free("--pool=3") and machine.is_free("--pool=0")
