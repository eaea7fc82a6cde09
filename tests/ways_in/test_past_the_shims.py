"""A job under `exec` gets only its own cards, even if it reaches a runtime past its shims."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
from rig.compose import attached
from rig.driver import node
from rig.machine import KEEPER, SAMPLER
from rig.processes import eventually, kill
from rig.runtimes import IMAGE
from rig.ways_in import NAME, docker_run, in_script

TWO_CARDS = "--pool=1,3", "-n2"
SEEN = ["sh", "-c", 'echo "[$CUDA_VISIBLE_DEVICES]"']

SDK_RUN = f"""
import docker
docker.from_env().containers.run(
    "{IMAGE}", "sleep 600", name="{NAME}", detach=True, network_mode="none",
    device_requests=[docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])],
)
"""
SDK_EXEC = """
import docker, sys
print(docker.from_env().containers.get("box").exec_run(sys.argv[1:]).output.decode(), end="")
"""


def in_login_shell(machine, words):
    """A script whose login profile sets PATH anew: it has the runtimes, and none of the shims."""
    machine.environment["HOME"] = str(machine.folder)
    path = shlex.quote(machine.environment["PATH"])
    (machine.folder / ".bash_profile").write_text(f"export PATH={path}\n")
    (machine.folder / "job.sh").write_text(f"{shlex.join(words)}\nexit $?\n")
    return ["bash", "-l", "job.sh"]


def run_with_all_gpus(machine, how):
    line = docker_run("all", {})
    if how == "login shell":
        return in_login_shell(machine, line)
    if how == "path":
        return in_script(shutil.which("docker"), *line[1:])
    return [sys.executable, "-c", SDK_RUN]


def enter_box(machine, how):
    line = ["docker", "exec", "box", *SEEN]
    if how == "login shell":
        return in_login_shell(machine, line)
    return {
        "alone": line,
        "script": in_script(*line),
        "path": in_script(shutil.which("docker"), *line[1:]),
        "sdk": [sys.executable, "-c", SDK_EXEC, *SEEN],
    }[how]


def bare_box(docker, *options):
    docker(*docker.launch("-d", "--name=box", *options)[1:], "sleep", "600")


@pytest.mark.parametrize("how", ["login shell", "path", "sdk"])
def test_a_new_container_gets_the_jobs_cards_and_holds_them(machine, docker, how):
    machine.output(*TWO_CARDS, "exec", *run_with_all_gpus(machine, how))
    assert attached(docker.inspect(NAME)) == [1, 3]
    assert not machine.is_free("--pool=1,3")
    docker("kill", NAME)
    eventually(machine.is_clean)


def test_podman_in_a_login_shell_gets_the_jobs_cards(machine, podman):
    line = [*podman.launch("--rm", "--device", "nvidia.com/gpu=all"), "sh", "-c", "ls /dev/nvidia*"]
    nodes = machine.output(*TWO_CARDS, "exec", *in_login_shell(machine, line))
    assert set(nodes.split()) == {node(1), node(3)}


@pytest.mark.parametrize("how", ["alone", "script", "login shell", "path", "sdk"])
def test_a_command_in_a_container_with_every_card_sees_the_jobs(machine, docker, how):
    bare_box(docker, "--gpus=all")
    assert machine.output(*TWO_CARDS, "exec", *enter_box(machine, how)) == "[1,3]"
    eventually(machine.is_clean)


@pytest.mark.parametrize("program", ["docker", shutil.which("docker")], ids=["name", "path"])
def test_a_detached_command_holds_the_card_after_the_job(one_card, docker, program):
    bare_box(docker, "--gpus=all")
    one_card.output("exec", *in_script(program, "exec", "-d", "box", "tail", "-f", "/dev/null"))
    assert not one_card.is_free()
    docker("exec", "box", "killall", "tail")
    eventually(one_card.is_clean)


@pytest.mark.parametrize("how", ["script", "sdk"])
def test_a_command_in_a_container_with_no_card_is_untouched(machine, docker, how):
    bare_box(docker)
    result = machine.run(*TWO_CARDS, "exec", *enter_box(machine, how))
    assert (result.stdout, result.stderr) == ("[7]\n", "")  # The image's own value.


@pytest.mark.parametrize("how", ["login shell", "sdk"])
def test_a_job_with_no_card_gives_a_new_container_none(machine, docker, how):
    machine.output("-n0", "exec", *run_with_all_gpus(machine, how))
    assert attached(docker.inspect(NAME)) == []
    assert machine.is_free("-n4")


@pytest.mark.parametrize("how", ["script", "sdk"])
def test_a_job_with_no_card_gives_a_command_none(machine, docker, how):
    bare_box(docker, "--gpus=all")
    assert machine.output("-n0", "exec", *enter_box(machine, how)) == "[]"


@pytest.mark.parametrize("end", ["exits", "is killed"])
def test_a_job_that_never_calls_docker_has_one_helper_and_leaves_nothing(machine, docker, end):
    job = machine.start("exec", "sh", "-c", 'echo "$DOCKER_HOST"; read line')
    folder = Path(*Path(job.line().removeprefix("unix://")).parts[:3])
    assert folder.name.startswith("gpuwrap.api-") and folder.exists()
    eventually(lambda: sorted(set(machine.processes().values()) - {SAMPLER}) == [KEEPER, "sh"])
    if end == "exits":
        job.finish()
    else:
        kill(job.pid)
    eventually(lambda: not folder.exists() and not machine.processes())
