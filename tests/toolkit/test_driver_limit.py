"""The driver's own limit on a share, through NVIDIA's real toolkit on the stand-in driver."""

from contextlib import closing
from pathlib import Path

import pytest
from rig import driver, toolkit
from rig.driver import GIB, card, p100, slice_uuid, sliced, uuid
from rig.hosts import Host, HostsPodman

pytestmark = pytest.mark.slow

LIMIT = "NVIDIA_GPU_MEMORY_LIMIT"
NEW_DRIVER = "615.20.01"
CARDS = [card(0), sliced(1, {0: "3g.20gb"}), card(2), p100(3)]
CGROUPS = "/sys/fs/cgroup"
# Where cgroup v2 is mounted only for these tests, it has no controller for Podman's limit on PIDs.
ROUTES = {
    "docker-cdi": "docker run --device=nvidia.com/gpu=all",
    "docker-runtime": "docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=all",
    "podman-cdi": "podman run --device=nvidia.com/gpu=all --pids-limit=0",
}
every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(scope="module")
def new_library(new_folder):
    return driver.build(new_folder(), Path(driver.__file__).with_name("memory_limits.c"))


def make_host(new_folder, root_folder, library, *, with_cgroup_2):
    def set_up(host):
        if with_cgroup_2 and not Path(CGROUPS, "cgroup.controllers").exists():
            host.namespace.mount("-t", "cgroup2", "none", CGROUPS)
        host.namespace.add_mig_nodes(minor=card(1)["minor"])
        host.toolkit.install_driver(library, CARDS, NEW_DRIVER)
        host.toolkit.generate()

    host = Host(new_folder, root_folder, set_up, programs=[toolkit.HOOK, toolkit.RUNTIME])
    host.podman = HostsPodman(host, new_folder(), root_folder)
    host.toolkit.configure()
    return host


@pytest.fixture(scope="module")
def installed(new_folder, root_folder, new_library, unshare):
    with closing(make_host(new_folder, root_folder, new_library, with_cgroup_2=True)) as made:
        yield made


def enter(machine, host, library):
    host.toolkit.install_driver(library, CARDS, NEW_DRIVER)
    machine.cards(CARDS, library, driver=NEW_DRIVER)
    machine.environment |= host.environment | host.podman.environment
    host.namespace.admit(machine)


@pytest.fixture
def host(machine, installed, new_library):
    enter(machine, installed, new_library)
    for path in installed.namespace.root.glob("run/limits.*"):
        path.unlink()
    yield installed
    machine.close()
    installed.clear()
    installed.podman.clear()


def launch(host, route, *options):
    return [*ROUTES[route].split(), "--network=none", "--rm", *options, host.image]


def applied(host):
    """The card, the bytes and the cgroup of each limit that the driver was asked for."""
    log = host.namespace.root / "run/limits.txt"
    rows = map(str.split, log.read_text().splitlines() if log.exists() else [])
    return [(name, int(size), cgroup) for name, size, cgroup in rows]


def starts_with_the_variable(machine, host, route):
    words = [*host.namespace.enter, *launch(host, route, f"--env={LIMIT}=1024"), "true"]
    return machine.command(words).returncode == 0


@every_route
def test_the_driver_limits_the_containers_cgroup_on_its_card(machine, host, route):
    seen = machine.variables("--pool=2", "--memory=10G", *launch(host, route))
    ((name, size, cgroup),) = applied(host)
    assert (seen[LIMIT], name, size) == ("10240", uuid(2), 10 * GIB)
    assert cgroup.startswith(f"{CGROUPS}/") and seen["HOSTNAME"] in cgroup


def test_one_limit_serves_cards_of_two_sizes(machine, host):
    machine.output("--pool=2,3", "-n2", "--memory=3G", *launch(host, "docker-cdi"), "true")
    assert {row[:2] for row in applied(host)} == {(uuid(2), 3 * GIB), (uuid(3), 3 * GIB)}


@pytest.mark.parametrize("asked", ["--pool=2", f"--pool={slice_uuid(1, 0)} -n0.5"])
def test_a_whole_card_and_a_slice_get_no_limit(machine, host, asked):
    assert LIMIT not in machine.variables(*asked.split(), *launch(host, "docker-cdi"))
    assert not applied(host)


def test_a_container_in_its_callers_cgroup_gets_no_limit(machine, host):
    for cgroups in "enabled", "disabled":
        words = launch(host, "podman-cdi", f"--cgroups={cgroups}")
        shown = machine.output("--dry-run", "--pool=2", "-n0.5", *words)
        assert (LIMIT in shown) == (cgroups == "enabled")


def test_the_users_own_values_stay(machine, host):
    for own, limit in (f"{LIMIT}=30000", "30000"), ("NVIDIA_GPU_MEMORY_REQUEST=30000", None):
        seen = machine.variables("--pool=2", "-n0.25", *launch(host, "docker-cdi", "-e", own))
        assert seen.get(LIMIT) == limit


@every_route
def test_a_card_without_the_feature_still_runs_a_share(machine, host, route):
    (host.namespace.root / "run/limits.unsupported").touch()
    assert not starts_with_the_variable(machine, host, route)
    assert LIMIT not in machine.variables("--pool=2", "-n0.5", *launch(host, route))


def test_a_driver_without_the_call_still_runs_a_share(machine, host, library):
    (machine.folder / "other-driver" / driver.LIBRARY).unlink()
    enter(machine, host, library())
    assert not starts_with_the_variable(machine, host, "docker-cdi")
    assert LIMIT not in machine.variables("--pool=2", "-n0.5", *launch(host, "docker-cdi"))


def test_a_share_runs_with_this_machines_own_cgroups(
    machine, new_folder, root_folder, new_library, unshare
):
    """With cgroup v1, the hook would stop the container."""
    is_version_2 = Path(CGROUPS, "cgroup.controllers").exists()
    with closing(make_host(new_folder, root_folder, new_library, with_cgroup_2=False)) as host:
        enter(machine, host, new_library)
        assert starts_with_the_variable(machine, host, "docker-cdi") == is_version_2
        for route in "docker-cdi", "podman-cdi":
            seen = machine.variables("--pool=2", "-n0.5", *launch(host, route))
            assert (LIMIT in seen) == is_version_2
        machine.close()
