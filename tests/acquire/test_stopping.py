"""`stop`, `kill` and `rm` of a launch that waits."""

import os
import shutil

import pytest
from rig.machine import GPUWRAP, set_constants
from rig.processes import eventually, is_blocked, kill
from rig.runtimes import script

SERVE = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]


def queue(machine, oci_runtime, *options):
    return machine.start(*oci_runtime.launch(*options), "echo", "ran").queued()


def assert_cancelled(waiter):
    assert (waiter.finish(), waiter.stdout.read()) == (143, b"")


@pytest.mark.parametrize("verb", ["stop", "kill", "rm -f"])
def test_a_container_of_the_same_name_is_stopped_too(one_card, oci_runtime, verb):
    oci_runtime(*oci_runtime.launch("-d", "--name=job")[1:], *SERVE)
    one_card.hold()
    waiter = queue(one_card, oci_runtime, "--name=job")
    assert one_card.output(oci_runtime.name, *verb.split(), "job") == "job"
    assert_cancelled(waiter)
    assert not oci_runtime("ps", "--quiet")


def test_the_runtime_gets_the_stop_if_it_cannot_say_what_it_has(one_card, docker):
    one_card.hold()
    waiter = queue(one_card, docker, "--name=job")
    mute = script(one_card.folder / "site/docker", '[ "$1" = stop ] && echo "$@"')
    assert one_card.output(mute, "stop", "job", "-t", "3") == "stop job -t 3"
    assert_cancelled(waiter)


def test_the_other_names_go_to_the_runtime(one_card, oci_runtime):
    oci_runtime(*oci_runtime.launch("-d", "--name=other")[1:], *SERVE)
    one_card.hold()
    waiter = queue(one_card, oci_runtime, "--name=job")
    assert one_card.output(oci_runtime.name, "stop", "job", "-t5", "other").split() == [
        "job",
        "other",
    ]
    assert_cancelled(waiter)
    assert not oci_runtime("ps", "--quiet")


@pytest.mark.parametrize("ending", ["-s TERM", "-s9", "--signal=sigint"])
def test_only_a_signal_that_ends_a_container_cancels(one_card, docker, ending):
    one_card.hold()
    waiter = queue(one_card, docker, "--name=job")
    for harmless in "-s HUP", "-sUSR1", "--signal=SIGCONT", "--signal 10":
        result = one_card.run("docker", "kill", *harmless.split(), "job")
        assert result.returncode == 1 and "No such container" in result.stderr
    assert one_card.output("docker", "kill", *ending.split(), "job") == "job"
    assert_cancelled(waiter)


@pytest.mark.parametrize("spelling", ["name", "id", "short id"])
def test_a_waiting_start_is_cancelled(one_card, oci_runtime, spelling):
    made = one_card.output(
        oci_runtime.name, "create", "--name=job", oci_runtime.image, "echo", "ran"
    )
    one_card.hold()
    waiter = one_card.start(oci_runtime.name, "start", "-a", "job").queued()
    one_card.output(oci_runtime.name, "stop", {"name": "job", "id": made}.get(spelling, made[:12]))
    assert_cancelled(waiter)


def gated(machine, oci_runtime, verb):
    """A client that says when it has its cards, and then waits for a line in a FIFO."""
    os.mkfifo(gate := machine.folder / "gate")
    pause = f'[ "$1" = {verb} ] && echo granted && read go <{gate}'
    real = f'exec {shutil.which(oci_runtime.name)} "$@"'
    return script(machine.folder / "site" / oci_runtime.name, f"{pause}\n{real}"), gate


def start_and_let_it_wait(machine, *words):
    """Start a command that must wait for a launch, and return once it does."""
    command = machine.start(*words)
    eventually(lambda: command.poll() is not None or is_blocked(command.pid))
    assert command.poll() is None, "it did not wait"
    return command


def test_a_kill_just_after_a_starts_grant_waits_for_the_container(one_card, docker):
    one_card.output("docker", "create", "--network=none", "--name=job", docker.image, *SERVE)
    client, gate = gated(one_card, docker, "start")
    starter = one_card.start(client, "start", "-a", "job")
    assert starter.line() == "granted"
    stop = start_and_let_it_wait(one_card, "docker", "kill", "job")
    gate.write_text("go\n")
    assert (stop.finish(), starter.finish()) == (0, 137)


def test_cromwells_abort(one_card, oci_runtime):
    holder = one_card.hold()
    waiter = queue(one_card, oci_runtime, "--cidfile", "docker_cid")
    abort = one_card.command(["sh", "-c", f"{GPUWRAP} {oci_runtime.name} kill `cat docker_cid`"])
    assert abort.returncode == 0, abort.stderr
    assert_cancelled(waiter)
    holder.finish()
    assert not oci_runtime.containers() and not (one_card.folder / "docker_cid").exists()
    eventually(one_card.is_clean)


def test_podman_reads_the_file_itself(one_card, podman):
    one_card.hold()
    waiter = queue(one_card, podman, "--cidfile=id")
    one_card.output("podman", "stop", "--cidfile", "id")
    assert_cancelled(waiter)


def test_an_abort_that_read_the_file_before_the_grant_ends_the_container(one_card, docker):
    holder = one_card.hold()
    job = one_card.start(*docker.launch("--cidfile=id"), "sh", "-c", "echo up; sleep 600").queued()
    early = (one_card.folder / "id").read_text()
    holder.finish()
    assert job.line() == "up"
    one_card.output("docker", "kill", early)
    assert job.finish() == 137


def test_the_file_gets_its_id_after_a_wait_and_after_a_killed_waiter(one_card, oci_runtime):
    holder = one_card.hold()
    kill(queue(one_card, oci_runtime, "--cidfile=id").pid)
    job = queue(one_card, oci_runtime, "--cidfile=id", "--name=job")
    holder.finish()
    assert (job.line(), job.finish()) == ("ran", 0)
    assert (one_card.folder / "id").read_text() == oci_runtime.inspect("job")["Id"]


def test_a_file_that_exists_or_that_cwltool_reads_is_left_alone(one_card, docker):
    one_card.hold()
    (one_card.folder / "mine").write_text("precious")
    waiter = queue(one_card, docker, "--cidfile=mine", "--name=job")
    one_card.output("docker", "stop", "job")
    assert waiter.finish() == 143 and (one_card.folder / "mine").read_text() == "precious"
    one_card.output("shim", "shims")
    step = docker.launch("--cidfile=step.cid", "--env=GPUWRAP_TASK=step", "--env=GPUWRAP_GPUS=1")
    one_card.spawn(["shims/docker", *step[1:], "true"]).queued()
    assert not (one_card.folder / "step.cid").exists()


@pytest.mark.parametrize("route", ["prefix", "shim"])
def test_a_stop_before_the_launch_listens_is_not_missed(one_card, docker, route):
    holder = one_card.hold()
    one_card.output("shim", "shims")
    os.mkfifo(gate := one_card.folder / "gate")
    # A script is asked what it is before the launch listens, so this holds it there.
    pause = f'[ "$1" = --version ] && read go <{gate}\nexec {shutil.which("docker")} "$@"'
    site = script(one_card.folder / "site/docker", pause).parent
    program = [GPUWRAP, "docker"] if route == "prefix" else ["shims/docker"]
    words = [*program, *docker.launch("--gpus=all", "--name", "job")[1:], "echo", "ran"]
    waiter = one_card.spawn(words, env={"PATH": f"{site}:{os.environ['PATH']}"})
    stop = start_and_let_it_wait(one_card, "docker", "stop", "job")
    gate.write_text("go\n")
    assert stop.finish() == 0
    assert_cancelled(waiter)
    holder.finish()
    assert not docker.containers()


def test_a_stop_waits_for_no_bystander(one_card, docker):
    """A launch's parent and its keeper have the same words as the launch had."""
    words = ["timeout", "600", GPUWRAP, *docker.launch("--name", "job"), *SERVE]
    one_card.spawn(words)
    eventually(lambda: any(each["container"]["process"] for each in one_card.leases().values()))
    one_card.queue()
    one_card.start("exec", "echo", "run", "job").queued()
    # With this limit, a `stop` that waited for any of them would outlast the test's patience.
    set_constants(one_card, "gpuwrap.acquire.arrivals", _LISTEN_SECONDS=3600)
    assert one_card.output("docker", "stop", "job") == "job"


def test_trouble_with_the_ledger_is_told_and_stops_no_stop(machine, docker, user):
    machine.state.mkdir(0o700)
    echo = script(machine.folder / "site/docker", 'echo "$@"')
    result = machine.run(echo, "stop", "job", **user(4001))
    assert result.stdout == "stop job\n" and "no waiting launch was cancelled" in result.stderr


def test_a_mistake_in_the_settings_holds_up_no_stop(one_card, docker):
    one_card.output(*docker.launch("-d", "--name=job"), "sleep", "600")
    typo = {"GPUWRAP_TIMEOUT": "soon"}
    assert "GPUWRAP_TIMEOUT" in one_card.refusal("--dry-run", "docker", "kill", "job", env=typo)
    assert one_card.output("docker", "kill", "job", env=typo) == "job"
