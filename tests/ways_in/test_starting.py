"""Whichever way a stopped container is started, it runs only on cards that are held for it."""

import shutil
import sys

import pytest
from rig.compose import Project
from rig.driver import uuid
from rig.processes import eventually
from rig.runtimes import DockerWithOwnRun
from rig.ways_in import caller, in_script

ALL = {"gpus": "all"}
SDK_START = "import docker; docker.from_env().api.start('box')"


def create(machine, runtime, *options):
    words = "create", "--network=none", "--name=box", runtime.image, "sleep", "600"
    machine.output(*options, runtime.name, *words)


def create_bare(runtime, *options):
    runtime("create", "--network=none", "--name=box", *options, runtime.image, "sleep", "600")


def start_in_a_job(how, runtime):
    """The words of a job that starts the container, and is not itself the runtime's client."""
    return {
        "script": in_script(runtime.name, "start", "box"),
        "restart": in_script(runtime.name, "restart", "box"),
        "timeout": ["timeout", "60", runtime.name, "start", "box"],
        "path": in_script(shutil.which(runtime.name), "start", "box"),
        "sdk": [sys.executable, "-c", SDK_START],
    }[how]


def assert_refused(result):
    assert result.returncode != 0 and "gpuwrap: " in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("name", "verb", "by_path"),
    [
        ("docker", "start", False),
        ("docker", "restart", False),
        ("docker", "start", True),
        ("podman", "start", False),
    ],
)
def test_a_start_straight_after_exec_waits_for_the_containers_card(
    machine, request, name, verb, by_path
):
    runtime = request.getfixturevalue(name)
    create(machine, runtime, "--pool=0")
    holder = machine.hold("--pool=0")
    start = machine.start("exec", shutil.which(name) if by_path else name, verb, "box").queued()
    assert not runtime.is_running("box")
    holder.finish()
    assert start.finish() == 0 and runtime.is_running("box")
    assert [lease["devices"] for lease in machine.status()["leases"]] == [{uuid(0): 1}]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *(("docker", how) for how in ("script", "restart", "timeout", "path", "sdk")),
        ("podman", "script"),
    ],
)
def test_a_job_cannot_start_a_container_on_anothers_card(machine, request, name, how):
    runtime = request.getfixturevalue(name)
    create(machine, runtime, "--pool=0")
    machine.hold("--pool=0")
    result = machine.run("exec", *start_in_a_job(how, runtime))
    assert not runtime.is_running("box")
    assert_refused(result)


@pytest.mark.parametrize("how", ["script", "sdk"])
def test_a_container_that_a_job_starts_on_its_own_card_holds_it(one_card, docker, how):
    create(one_card, docker)
    one_card.output("exec", *start_in_a_job(how, docker))
    assert docker.is_running("box") and not one_card.is_free()
    docker("kill", "box")
    eventually(one_card.is_clean)


@pytest.mark.parametrize(
    ("name", "how"), [("docker", "script"), ("docker", "sdk"), ("podman", "script")]
)
def test_a_job_cannot_start_a_container_that_was_made_bare_with_gpus(machine, request, name, how):
    runtime = request.getfixturevalue(name)
    create_bare(runtime, f"--device=nvidia.com/gpu={uuid(3)}")
    result = machine.run("exec", *start_in_a_job(how, runtime))
    assert not runtime.is_running("box")
    assert_refused(result)


def test_a_job_starts_a_container_that_has_no_gpu(machine, docker):
    create_bare(docker)
    result = machine.run("exec", *start_in_a_job("script", docker))
    assert (result.returncode, result.stdout, result.stderr) == (0, "box\n", "")
    assert docker.is_running("box") and machine.is_free("-n4")


@pytest.mark.parametrize("way", ["prefix", "shim"])
def test_a_dev_container_starts_and_is_said_to_hold_no_lease(machine, docker, way):
    create_bare(docker, "--gpus=all")
    result = caller(machine, way)("docker", "start", "box")
    assert (result.returncode, result.stdout) == (0, "box\n") and docker.is_running("box")
    assert result.stderr.startswith("gpuwrap: ") and result.stderr.count("\n") == 1
    assert "lease" in result.stderr and machine.is_free("-n4")


@pytest.mark.parametrize("verb", [["up", "-d"], ["start"]], ids=" ".join)
def test_a_job_cannot_start_a_service_that_was_made_bare(machine, compose, verb):
    project = Project(machine, compose).write(train=ALL)
    project.bare("create")
    result = machine.run("exec", *in_script(*project.words, *verb))
    assert not list(project.containers())
    assert_refused(result)


@pytest.fixture
def daemon_with_own_run(machine, compose, unshare, new_folder, root_folder):
    daemon = DockerWithOwnRun(new_folder(), root_folder)
    machine.environment |= daemon.environment
    yield daemon
    machine.close()
    daemon.clear()
    daemon.stop()


def test_a_bare_service_with_the_api_socket_is_not_started(machine, daemon_with_own_run):
    """Compose adds to such a service as it runs, so the container never seems to fit its file."""
    project = Project(machine, daemon_with_own_run).write(train=ALL | {"use_api_socket": True})
    project.bare("create")
    result = machine.run(*project.words, "up", "-d")
    assert not list(project.containers())
    assert_refused(result)


def test_a_waiting_start_keeps_its_turn_when_the_name_passes_to_another_container(machine, docker):
    create(machine, docker, "--pool=0")
    holder = machine.hold("--pool=0")
    start = machine.start("docker", "start", "box").queued()
    later = machine.queue("--pool=0")
    docker("rm", "box")
    create(machine, docker, "--pool=0,1", "-n2")
    holder.finish()
    eventually(lambda: start.poll() is not None or later.has_printed())
    assert machine.still_waits(later)
    assert start.finish() == 0 and docker.is_running("box")
    assert [lease["devices"] for lease in machine.status()["leases"]] == [{uuid(0): 1, uuid(1): 1}]


def restart_policy(docker, name):
    policy = docker.inspect(name)["HostConfig"]["RestartPolicy"]
    return policy["Name"], policy["MaximumRetryCount"]


def test_a_services_restart_policy_is_back_after_stop_and_up(machine, compose):
    project = Project(machine, compose).write(train=ALL | {"restart": "on-failure:3"})
    project.up()
    project.bare("stop")
    eventually(machine.is_clean)
    assert restart_policy(compose, "lab-train-1") == ("no", 0)
    project.up()
    eventually(lambda: restart_policy(compose, "lab-train-1") == ("on-failure", 3))


def test_a_containers_restart_policy_is_back_after_stop_and_start(machine, docker):
    machine.output(*docker.launch("-d", "--name=box", "--restart=always"), "sleep", "600")
    docker("stop", "-t0", "box")
    eventually(machine.is_clean)
    assert restart_policy(docker, "box") == ("unless-stopped", 0)
    machine.output("docker", "start", "box")
    eventually(lambda: restart_policy(docker, "box") == ("always", 0))
