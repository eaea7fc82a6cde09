"""A container that is stopped in the ordinary way has not failed. Any other end by force has."""

import json
import secrets
import shutil

import pytest
from rig.compose import Project
from rig.processes import eventually, kill
from rig.runtimes import script

DEAF = "echo; sleep 600"
"""As a container's first process, it ignores TERM."""


def exits_on_term(status):
    return f"trap 'exit {status}' TERM; echo; sleep 600 & wait"


def endings(machine, count=1):
    def lines():
        path = machine.state / "history.jsonl"
        found = path.read_text().splitlines() if path.exists() else []
        return len(found) >= count and found

    return [(row["outcome"], row["exit_status"]) for row in map(json.loads, eventually(lines))]


def first_process(machine):
    """Wait until the keeper has recorded the container's first process."""

    def recorded():
        return next(each["container"]["process"] for each in machine.leases().values())

    return eventually(recorded)["pid"]


@pytest.mark.parametrize(
    ("options", "program", "words", "ending"),
    [
        (["--rm"], exits_on_term(143), ["stop"], ("stopped", 143)),
        (["--rm"], DEAF, ["stop", "-t1"], ("stopped", 137)),
        ([], DEAF, ["stop", "-t0"], ("stopped", 137)),
        ([], exits_on_term(0), ["stop"], ("finished", 0)),
        ([], DEAF, ["kill"], ("killed", 137)),
        (["--rm"], exits_on_term(3), ["kill", "--signal=TERM"], ("failed", 3)),
    ],
)
def test_stop_and_kill(machine, oci_runtime, options, program, words, ending):
    machine.start(*oci_runtime.launch("--name=box", *options), "sh", "-c", program).line()
    first_process(machine)
    oci_runtime(*words, "box")
    assert endings(machine) == [ending]


def test_a_restart_is_a_stop_and_a_later_kill_by_the_kernel_is_not(machine, oci_runtime):
    machine.output(*oci_runtime.launch("--name=box", "-d"), "sleep", "600")
    first_process(machine)
    machine.output(oci_runtime.name, "restart", "-t0", "box")
    assert endings(machine)[0][0] == "stopped"
    kill(oci_runtime.inspect("box")["State"]["Pid"])  # As when memory runs out.
    assert endings(machine, 2)[1] == ("killed", 137)


def test_compose_down(machine, compose):
    project = Project(machine, compose).write(service={"gpus": "all"})
    project.up()
    project.bare("down")
    assert endings(machine) == [("stopped", 137)]


def test_an_instance(machine, apptainer):
    root = shutil.copytree(apptainer.image, machine.folder / "root", symlinks=True)
    (root / ".singularity.d").mkdir()
    script(root / ".singularity.d/actions/start", "exec sleep 600")
    name = f"gpuwrap-test-{secrets.token_hex(4)}"
    machine.output("apptainer", "--silent", "instance", "start", "--userns", root, name)
    try:
        first_process(machine)
    finally:
        machine.command(["apptainer", "instance", "stop", "-t1", name])
    assert endings(machine)[0][0] == "stopped"


def test_a_container_without_cards_keeps_its_restart_policy(machine, docker):
    words = docker.launch("--name=web", "--restart=always", "-d")
    machine.output("-n0", "--detach", *words, "sleep", "600")
    eventually(machine.leases)
    first_process(machine)
    docker("stop", "-t0", "web")
    assert endings(machine) == [("stopped", 137)]
    assert docker.inspect("web")["HostConfig"]["RestartPolicy"]["Name"] == "always"
    docker("start", "web")
    assert not machine.status()["unleased"]
