"""A card is held for as long as its container lives, and no longer."""

import os
import shutil
import signal

import pytest
from rig.driver import uuid
from rig.machine import HOLD
from rig.processes import eventually, kill, stop
from rig.runtimes import script

LINGER = ["sh", "-c", "echo ready; exec sleep 600"]


def followed(machine):
    """Wait until the keeper has recorded the container's process, and return its PID."""

    def recorded():
        return [each["container"]["process"] for each in machine.leases().values()]

    return eventually(lambda: next(filter(None, recorded()), None))["pid"]


def detach(machine, engine, *options, program=LINGER):
    machine.output(*engine.launch("-d", "--name=job", *options), *program)


def assert_held_until_it_stops(machine, engine):
    assert not machine.is_free()
    waiter = machine.queue()
    engine("stop", "-t", "0", "job")
    assert waiter.line() == uuid(0)


def test_detached(one_card, engine):
    detach(one_card, engine)
    assert_held_until_it_stops(one_card, engine)


def test_paused(one_card, docker):
    detach(one_card, docker)
    docker("pause", "job")
    assert not one_card.is_free()
    docker("unpause", "job")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP], ids=lambda n: n.name)
def test_client_killed_with_its_process_group(one_card, engine, number):
    client = one_card.start(*engine.launch("--rm", "--name=job", "--sig-proxy=false"), *LINGER)
    client.line()
    os.killpg(client.pid, number)
    client.wait()
    assert one_card.keepers()
    assert_held_until_it_stops(one_card, engine)


@pytest.mark.parametrize("recorded", [True, False], ids=["pid recorded", "label only"])
def test_every_gpuwrap_process_killed(one_card, engine, recorded):
    client = one_card.start(*engine.launch("--rm", "--name=job"), *LINGER)
    client.line()
    assert followed(one_card) == engine.inspect("job")["State"]["Pid"]
    kill(one_card.keeper(), client.pid)
    if not recorded:
        one_card.edit_lease(lambda lease: lease["container"].update(process=None))
    assert_held_until_it_stops(one_card, engine)


def test_a_stopped_keeper_delays_nobody(one_card, engine):
    detach(one_card, engine)
    followed(one_card)
    stop(one_card.keeper())
    engine("stop", "-t", "0", "job")
    assert one_card.is_free()


@pytest.mark.parametrize("keeper", ["alive", "killed"])
def test_held_across_restarts(one_card, engine, keeper):
    detach(one_card, engine, "--restart=always")
    first = followed(one_card)
    if keeper == "killed":
        kill(one_card.keeper())
    waiter = one_card.queue()
    kill(first)
    assert not one_card.is_free()
    eventually(lambda: engine.inspect("job")["State"]["Pid"] not in (0, first))
    assert not one_card.is_free() and not waiter.has_printed()
    engine("stop", "-t", "0", "job")
    assert waiter.line() == uuid(0)


def test_free_once_the_restarts_run_out(one_card, engine):
    detach(one_card, engine, "--restart=on-failure:2", program=["false"])
    one_card.hold()
    found = engine.inspect("job")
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


def test_a_reboot_frees_a_container_only_without_a_restart_policy(one_card, engine):
    def reboot(lease):
        lease["caller"]["boot"]["id"] = "an earlier boot"
        lease["caller"]["process"]["view"] = lease["container"]["process"]["view"] = "earlier"

    detach(one_card, engine, "--restart=always")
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
def test_a_failed_start_frees_the_card_and_keeps_its_status(one_card, engine, options, program):
    words = [*engine.launch(*options), program]
    bare = one_card.command(words)
    left_by_bare = len(engine.containers())
    assert one_card.run(*words).returncode == bare.returncode != 0
    assert one_card.is_free()
    assert len(engine.containers()) == 2 * left_by_bare


def test_with_no_daemon_the_client_speaks_for_itself(one_card, docker):
    nowhere = {"DOCKER_HOST": f"unix://{one_card.folder}/nothing"}
    bare = one_card.command([*docker.launch(), "true"], env=nowhere)
    wrapped = one_card.run(*docker.launch(), "true", env=nowhere)
    assert (wrapped.returncode, wrapped.stderr) == (bare.returncode, bare.stderr)
    assert one_card.is_free()


def test_a_podman_that_cannot_start_frees_the_card(one_card, podman):
    (one_card.folder / "bad.conf").write_text("[not toml")
    broken = {"CONTAINERS_CONF": one_card.folder / "bad.conf"}
    assert one_card.run(*podman.launch(), "true", env=broken).returncode != 0
    assert one_card.is_free()


def test_a_container_that_never_started_is_fenced(one_card, engine):
    """The client dies between `create` and `start`."""
    real = shutil.which(engine.name)
    client = script(
        one_card.folder / f"bin/{engine.name}",
        f'[ "$1" = run ] && shift && set -- create "$@"\nexec {real} "$@"',
    )
    assert one_card.output(client, *engine.launch()[1:], "true")
    assert one_card.is_free()
    assert engine.containers() == []


def test_a_client_that_outlives_its_wrapper_may_still_start_one(one_card, docker):
    gate = one_card.folder / "gate"
    os.mkfifo(gate)
    later = f'sh -c \'read go <{gate}; exec {shutil.which("docker")} "$@"\' sh "$@" &'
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


def test_the_users_name_and_cidfile_are_left_alone(one_card, engine):
    one_card.output(*engine.launch("--name=mine", "--cidfile=mine.cid"), "true")
    assert (one_card.folder / "mine.cid").read_text() == engine.inspect("mine")["Id"]


def test_killing_apptainer_frees_the_card(one_card, apptainer):
    job = one_card.start(*apptainer.launch(), *HOLD)
    job.line()
    assert not one_card.is_free()
    kill(one_card.keeper(), job.pid)
    assert one_card.is_free()


@pytest.mark.parametrize(
    "words", [["start", "job"], ["container", "restart", "job", "-t", "0"]], ids=" ".join
)
def test_starting_our_container_again_is_refused(one_card, engine, words):
    one_card.output(*engine.launch("--name=job"), "true")
    started = engine.inspect("job")["State"]["StartedAt"]
    assert "would run 'job' on the GPUs" in one_card.refusal(engine.name, *words)
    assert engine.inspect("job")["State"]["StartedAt"] == started


def test_podman_start_all_is_refused_if_one_is_ours(one_card, podman):
    one_card.output(*podman.launch("--name=job"), "true")
    assert "'job'" in one_card.refusal("podman", "start", "--all")


def test_starting_any_other_container_passes_through(one_card, engine):
    engine("create", "--network=none", "--name=other", engine.image, "echo", "hello")
    assert one_card.output(engine.name, "start", "-a", "other") == "hello"
    assert not one_card.state.exists()
