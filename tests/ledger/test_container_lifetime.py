"""A card is held for as long as its container lives, and no longer."""

import json
import os
import shutil
import signal
import socket
import sys
from contextlib import suppress

import pytest
from rig.driver import uuid
from rig.machine import HOLD
from rig.processes import eventually, kill, stop
from rig.runtimes import CARDS, script

LINGER = ["sh", "-c", "echo ready; exec sleep 600"]


def followed(machine):
    """Wait until the keeper has recorded the container's process, and return its PID."""

    def recorded():
        return [each["container"]["process"] for each in machine.leases().values()]

    return eventually(lambda: next(filter(None, recorded()), None))["pid"]


def detach(machine, oci_runtime, *options, program=LINGER):
    machine.output(*oci_runtime.launch("-d", "--name=job", *options), *program)


def reboot(lease):
    lease["caller"]["boot"]["id"] = "an earlier boot"
    lease["caller"]["process"]["view"] = lease["container"]["process"]["view"] = "earlier"


def assert_held_until_it_stops(machine, oci_runtime):
    assert not machine.is_free()
    waiter = machine.queue()
    oci_runtime("stop", "-t", "0", "job")
    assert waiter.line() == uuid(0)


def test_detached(one_card, oci_runtime):
    detach(one_card, oci_runtime)
    assert_held_until_it_stops(one_card, oci_runtime)


def test_paused(one_card, docker):
    detach(one_card, docker)
    docker("pause", "job")
    assert not one_card.is_free()
    docker("unpause", "job")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP], ids=lambda n: n.name)
def test_client_killed_with_its_process_group(one_card, oci_runtime, number):
    client = one_card.start(*oci_runtime.launch("--rm", "--name=job", "--sig-proxy=false"), *LINGER)
    client.line()
    os.killpg(client.pid, number)
    client.wait()
    assert one_card.keepers()
    assert_held_until_it_stops(one_card, oci_runtime)


@pytest.mark.parametrize("recorded", [True, False], ids=["pid recorded", "label only"])
def test_every_gpuwrap_process_killed(one_card, oci_runtime, recorded):
    client = one_card.start(*oci_runtime.launch("--rm", "--name=job"), *LINGER)
    client.line()
    assert followed(one_card) == oci_runtime.inspect("job")["State"]["Pid"]
    kill(one_card.keeper(), client.pid)
    if not recorded:
        one_card.edit_lease(lambda lease: lease["container"].update(process=None, id=""))
    assert_held_until_it_stops(one_card, oci_runtime)


def test_a_stopped_keeper_delays_nobody(one_card, oci_runtime):
    detach(one_card, oci_runtime)
    followed(one_card)
    one_card.stop(one_card.keeper())
    oci_runtime("stop", "-t", "0", "job")
    assert one_card.is_free()


@pytest.mark.parametrize("keeper", ["alive", "killed"])
def test_held_across_restarts(one_card, oci_runtime, keeper):
    detach(one_card, oci_runtime, "--restart=always")
    first = followed(one_card)
    if keeper == "killed":
        kill(one_card.keeper())
    waiter = one_card.queue()
    kill(first)
    assert not one_card.is_free()
    eventually(lambda: oci_runtime.inspect("job")["State"]["Pid"] not in (0, first))
    assert not one_card.is_free() and not waiter.has_printed()
    oci_runtime("stop", "-t", "0", "job")
    assert waiter.line() == uuid(0)


def test_free_once_the_restarts_run_out(one_card, oci_runtime):
    detach(one_card, oci_runtime, "--restart=on-failure:2", program=["false"])
    one_card.hold()
    found = oci_runtime.inspect("job")
    assert (found["RestartCount"], found["State"]["Running"]) == (2, False)


def test_a_policy_added_later_counts(one_card, docker):
    detach(one_card, docker)
    first = followed(one_card)
    docker("update", "--restart=always", "job")
    kill(first)
    assert_held_until_it_stops(one_card, docker)


def test_held_across_a_restart_that_bypasses_gpuwrap(one_card, docker):
    detach(one_card, docker)
    first = followed(one_card)
    docker("restart", "-t", "0", "job")
    eventually(lambda: followed(one_card) != first)
    assert_held_until_it_stops(one_card, docker)


def test_held_across_a_restart_of_the_daemon(one_card, docker):
    detach(one_card, docker, "--restart=always", "--stop-timeout=0")
    followed(one_card)
    docker.stop()
    try:
        assert not one_card.is_free()
        assert "does not answer" in one_card.output("status")
    finally:
        docker.start()
    assert docker.inspect("job")["State"]["Running"]
    assert_held_until_it_stops(one_card, docker)


@pytest.mark.parametrize("keeper", ["alive", "killed"])
def test_a_stopped_container_does_not_come_back_with_the_daemon(machine, docker, keeper):
    policies = {"always": "unless-stopped", "on-failure": "no", "unless-stopped": "unless-stopped"}
    for name, becomes in policies.items():
        said = machine.run(*docker.launch("-d", f"--name={name}", f"--restart={name}"), *LINGER)
        assert (f"becomes '{becomes}'" in said.stderr) == (name != becomes)
    if keeper == "killed":
        kill(*machine.keepers())
    docker("stop", "-t", "0", *policies)
    machine.hold("-n", CARDS)
    docker.stop()
    docker.start()
    found = {name: docker.inspect(name) for name in policies}
    assert [name for name in found if found[name]["State"]["Running"]] == []
    assert {n: found[n]["HostConfig"]["RestartPolicy"]["Name"] for n in found} == policies


def test_one_whose_restart_failed_does_not_come_back_either(one_card, docker):
    (data := one_card.folder / "data").mkdir()
    mount = f"--mount=type=bind,src={data},dst=/shared"
    detach(one_card, docker, "--restart=unless-stopped", mount)
    first = followed(one_card)
    data.rmdir()
    kill(first)
    one_card.hold()
    data.mkdir()
    docker.stop()
    docker.start()
    assert not docker.inspect("job")["State"]["Running"]


def test_podmans_service_would_not_start_a_stopped_container(one_card, podman):
    detach(one_card, podman, "--restart=always")
    podman("stop", "-t", "0", "job")
    one_card.hold()
    assert not podman("ps", "--all", "--quiet", "--filter=restart-policy=always")


@pytest.mark.parametrize("program", ["podman", "systemctl"], ids=["too old", "at shutdown"])
def test_a_policy_that_cannot_be_changed_keeps_the_card(one_card, podman, program):
    old = f'[ "$1" = update ] && exit 125\nexec {shutil.which("podman")} "$@"'
    text = old if program == "podman" else "echo stopping; exit 1"
    site = script(one_card.folder / "site" / program, text).parent
    one_card.environment["PATH"] = f"{site}:{os.environ['PATH']}"
    detach(one_card, podman, "--restart=always")
    podman("stop", "-t", "0", "job")
    assert not one_card.is_free()
    assert "remove its container" in one_card.output("status", "--json")
    podman("rm", "job")
    assert one_card.is_free()


def test_who_cannot_change_the_policy_does_not_free_the_card(one_card, podman, user):
    detach(one_card, podman, "--restart=always")
    followed(one_card)
    kill(one_card.keeper())
    podman("stop", "-t", "0", "job")
    assert one_card.run("--timeout=2", "exec", "true", **user(4001)).returncode == 75
    assert one_card.is_free()


def test_a_reboot_frees_a_container_only_without_a_restart_policy(one_card, oci_runtime):
    detach(one_card, oci_runtime, "--restart=always")
    followed(one_card)
    kill(one_card.keeper())
    one_card.edit_lease(reboot)
    assert not one_card.is_free()
    one_card.edit_lease(lambda lease: lease["container"].update(restarts=False))
    assert one_card.is_free()


@pytest.mark.parametrize(
    ("options", "program"),
    [
        ([], "no-such-program"),
        (["--rm"], "no-such-program"),
        (["--restart=always"], "no-such-program"),
        (["--memory=lots"], "true"),
    ],
    ids=str,
)
def test_a_failed_start_frees_the_card_and_keeps_its_status(
    one_card, oci_runtime, options, program
):
    words = [*oci_runtime.launch(*options), program]
    bare = one_card.command(words)
    left_by_bare = len(oci_runtime.containers())
    assert one_card.run(*words).returncode == bare.returncode != 0
    assert one_card.is_free()
    assert len(oci_runtime.containers()) == 2 * left_by_bare


@pytest.fixture
def mute_socket(machine):
    """A daemon that takes calls and never answers."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(machine.folder / "mute"))
        listener.listen(100)
        yield listener


def use_context(machine, name, path):
    for words in ["create", name, f"--docker=host=unix://{path}"], ["use", name]:
        assert machine.command(["docker", "context", *words]).returncode == 0


def test_a_context_changed_during_a_wait_is_followed(one_card, docker, mute_socket):
    del one_card.environment["DOCKER_HOST"]
    use_context(one_card, "before", mute_socket.getsockname())
    holder = one_card.hold()
    job = one_card.start(*docker.launch("-d", "--name=job"), *LINGER).queued()
    use_context(one_card, "after", docker.socket)
    holder.finish()
    assert job.wait() == 0
    assert followed(one_card) == docker.inspect("job")["State"]["Pid"]


def test_a_daemon_that_went_during_a_wait_leaves_no_lease(one_card, docker, mute_socket):
    holder = one_card.hold()
    going = {"DOCKER_HOST": f"unix://{mute_socket.getsockname()}"}
    job = one_card.start(*docker.launch(), "true", env=going).queued()
    mute_socket.close()
    holder.finish()
    job.says("no Docker daemon listens")
    assert job.wait() == 125
    eventually(one_card.is_clean)


def test_a_hung_daemon_is_waited_for_once(machine, docker, mute_socket):
    for _ in range(CARDS):
        machine.output(*docker.launch("-d"), *LINGER)
    kill(*machine.keepers())
    for path, lease in machine.leases().items():
        lease["container"].update(process=None, place=mute_socket.getsockname())
        path.write_text(json.dumps(lease))
    assert not machine.is_free()
    mute_socket.setblocking(False)
    calls = []
    with suppress(BlockingIOError):
        while True:
            calls.append(mute_socket.accept()[0].close())
    assert len(calls) == 1


@pytest.mark.parametrize("text", ['{"auths": {"r": {"auth": "bm8gY29sb24="}}}', "[1]"])
def test_the_users_docker_settings_are_not_read(one_card, docker, text):
    (one_card.folder / ".docker").mkdir()
    (one_card.folder / ".docker/config.json").write_text(text)
    detach(one_card, docker)
    followed(one_card)
    docker("stop", "-t", "0", "job")
    eventually(one_card.is_clean)


def test_a_module_that_shadows_the_docker_package_is_no_crash(one_card, docker):
    detach(one_card, docker)
    followed(one_card)
    kill(one_card.keeper())
    one_card.edit_lease(lambda lease: lease["container"].update(process=None))
    (one_card.folder / "docker.py").write_text("raise RuntimeError('mine')")
    assert not one_card.is_free(env={"PYTHONPATH": one_card.folder})


def test_a_podman_restart_that_fails_frees_the_card(one_card, podman):
    (one_card.folder / "data").mkdir()
    detach(one_card, podman, "--restart=always", f"-v={one_card.folder}/data:/shared")
    first = followed(one_card)
    (one_card.folder / "data").rmdir()
    kill(first)
    assert one_card.hold().granted == uuid(0)
    assert not podman.inspect("job")["State"]["Running"]


def test_a_podman_container_left_down_by_a_reboot_is_unsure(one_card, podman):
    (one_card.folder / "data").mkdir()
    detach(one_card, podman, "--restart=always", f"-v={one_card.folder}/data:/shared")
    first = followed(one_card)
    (one_card.folder / "data").rmdir()
    kill(one_card.keeper(), first)
    one_card.edit_lease(reboot)
    eventually(lambda: "podman rm job" in " ".join(one_card.output("status").split()))
    assert not one_card.is_free()
    podman("rm", "job")
    assert one_card.is_free()


@pytest.mark.parametrize("keeper", ["alive", "killed"])
def test_nobody_frees_a_card_in_the_gap_of_a_restart(one_card, docker, keeper):
    detach(one_card, docker)
    followed(one_card)
    (stop if keeper == "alive" else kill)(one_card.keeper())
    docker("stop", "-t", "0", "job")
    # The gap is too short to hit by chance. This judge has it end just after its first look.
    judge = (
        "import subprocess, sys, gpuwrap.cli\n"
        "from gpuwrap.runtimes.docker.tracker import DockerTracker\n"
        "def find(*words, real=DockerTracker.find):\n"
        "    seen = real(*words)\n"
        "    subprocess.run(['docker', 'start', 'job'], check=True)\n"
        "    return seen\n"
        "DockerTracker.find = find; sys.exit(gpuwrap.cli.main())"
    )
    one_card.program = [sys.executable, "-c", judge]
    assert not one_card.is_free()


def test_who_cannot_ask_the_daemon_leaves_an_exit_to_the_keeper(one_card, docker, user):
    detach(one_card, docker)
    followed(one_card)
    one_card.stop(one_card.keeper())
    docker("restart", "-t", "0", "job")
    assert "unsure" in one_card.output("status", **user(4001))
    kill(one_card.keeper())
    docker("stop", "-t", "0", "job")
    assert one_card.is_free(**user(4001))


@pytest.mark.parametrize("recorded", [True, False], ids=["id recorded", "label only"])
def test_a_label_that_commit_copied_is_not_ours(one_card, oci_runtime, recorded):
    detach(one_card, oci_runtime)
    followed(one_card)
    kill(one_card.keeper())
    oci_runtime("commit", "--pause=false", "job", "localhost/copy")
    oci_runtime("create", "--network=none", "--name=idle", "localhost/copy", "true")
    oci_runtime("run", "-d", "--network=none", "localhost/copy", *LINGER)
    oci_runtime("kill", "job")
    oci_runtime("rm", "--force", "job")
    if not recorded:
        one_card.edit_lease(lambda lease: lease["container"].update(process=None, id=""))
    holder = one_card.hold("--no-wait")
    assert len(oci_runtime.containers()) == 2
    assert one_card.output(oci_runtime.name, "start", "idle") == "idle"
    assert holder.poll() is None


def test_a_podman_that_cannot_start_frees_the_card(one_card, podman):
    (one_card.folder / "bad.conf").write_text("[not toml")
    broken = {"CONTAINERS_CONF": one_card.folder / "bad.conf"}
    assert one_card.run(*podman.launch(), "true", env=broken).returncode != 0
    assert one_card.is_free()


def test_a_container_that_never_started_is_fenced(one_card, oci_runtime):
    """The client dies between `create` and `start`."""
    real = shutil.which(oci_runtime.name)
    client = script(
        one_card.folder / f"bin/{oci_runtime.name}",
        f'[ "$1" = run ] && shift && set -- create "$@"\nexec {real} "$@"',
    )
    assert one_card.output(client, *oci_runtime.launch()[1:], "true")
    assert one_card.is_free()
    assert oci_runtime.containers() == []


def test_a_client_that_outlives_its_wrapper_may_still_start_one(one_card, docker):
    gate = one_card.folder / "gate"
    os.mkfifo(gate)
    real = f'exec {shutil.which("docker")} "$@"'
    later = f"""[ "$1" = run ] || {real}\nsh -c 'read go <{gate}; {real}' sh "$@" &"""
    wrapper = script(one_card.folder / "bin/docker", later)
    job = one_card.start(wrapper, *docker.launch("--name=job")[1:], *LINGER)
    job.wait()
    assert not one_card.is_free()
    gate.write_text("go\n")
    assert job.line() == "ready"
    assert_held_until_it_stops(one_card, docker)


def test_another_podman_store_is_no_proof_that_a_container_ended(one_card, podman):
    detach(one_card, podman)
    followed(one_card)
    kill(one_card.keeper())
    one_card.edit_lease(lambda lease: lease["container"].update(process=None))
    other = one_card.folder / "storage.conf"
    other.write_text(f'[storage]\ndriver="vfs"\nrunroot="{other}.r"\ngraphroot="{other}.g"\n')
    assert not one_card.is_free(env={"CONTAINERS_STORAGE_CONF": other})


def test_the_users_name_and_cidfile_are_left_alone(one_card, oci_runtime):
    one_card.output(*oci_runtime.launch("--name=mine", "--cidfile=mine.cid"), "true")
    assert (one_card.folder / "mine.cid").read_text() == oci_runtime.inspect("mine")["Id"]


def test_killing_apptainer_frees_the_card(one_card, apptainer):
    job = one_card.start(*apptainer.launch(), *HOLD)
    job.line()
    assert not one_card.is_free()
    kill(one_card.keeper(), job.pid)
    assert one_card.is_free()
