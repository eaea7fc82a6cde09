"""NVIDIA's real toolkit, on the stand-in driver: which device nodes a job really has."""

import json
import select
from contextlib import closing

import pytest
from rig.driver import card, node, slice_uuid, sliced, uuid
from rig.hosts import Host, HostsPodman
from rig.processes import PATIENCE, eventually
from rig.toolkit import HOOK, RUNTIME, SPEC, slice_nodes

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


def launch(host, route, *options):
    """The words of a launch by one of the `ROUTES`, up to and including the image."""
    if route == "podman-runtime":  # With a specification, gpuwrap would choose that.
        (host.namespace.root / SPEC.lstrip("/")).unlink(missing_ok=True)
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
        pair = []
        while len(pair) < 2:
            ready = select.select([task.stdout for task in waiting], [], [], PATIENCE)[0]
            pair.append(next(task for task in waiting if task.stdout is ready[0]))
            waiting.remove(pair[-1])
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
