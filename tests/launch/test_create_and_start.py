"""`create`, `start` and `restart`: a container holds its own cards just while it runs."""

import json
import os
import shutil
import signal

import pytest
from rig.driver import card, uuid
from rig.machine import HOLD, SHOW
from rig.processes import eventually, kill
from rig.runtimes import CARDS, script

SERVE = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]


def create(machine, oci_runtime, name="job", *, ours=(), options=(), program=SERVE):
    words = ["create", "--network=none", f"--name={name}", *options, oci_runtime.image, *program]
    return machine.output(*ours, oci_runtime.name, *words)


def granted(oci_runtime, name="job"):
    variables = dict(each.split("=", 1) for each in oci_runtime.inspect(name)["Config"]["Env"])
    return variables["GPUWRAP_GRANTED"]


def is_running(oci_runtime, name="job"):
    return oci_runtime.inspect(name)["State"]["Running"]


def followed(machine, oci_runtime):
    """Wait until one lease remains, with the container's present process and one keeper."""
    pid = oci_runtime.inspect("job")["State"]["Pid"]

    def recorded():
        return [(e["container"]["process"] or {}).get("pid") for e in machine.leases().values()]

    eventually(lambda: recorded() == [pid])
    return machine.keeper()


def assert_held_until_it_stops(machine, oci_runtime):
    assert not machine.is_free()
    waiter = machine.queue()
    oci_runtime("stop", "job")
    assert waiter.line() == uuid(0)


def test_create_neither_waits_nor_holds(one_card, oci_runtime):
    holder = one_card.hold()
    assert create(one_card, oci_runtime, ours=["--no-wait"]) == oci_runtime.inspect("job")["Id"]
    holder.finish()
    assert one_card.is_free() and granted(oci_runtime) == uuid(0)
    eventually(one_card.is_clean)
    assert len(oci_runtime.containers()) == 1


def test_containers_created_in_a_row_get_the_least_wanted_cards(machine, oci_runtime):
    machine.hold("--pool=0")
    for name in "abcde":
        create(machine, oci_runtime, name * 2, ours=["--pool=0,1,2"])
    assert [granted(oci_runtime, name * 2) for name in "abcde"] == list(map(uuid, [1, 2, 0, 1, 2]))


def test_create_avoids_a_drained_card_and_refuses_the_impossible(machine, docker):
    machine.output("drain", "0")
    create(machine, docker, ours=["--pool=0,1"])
    assert granted(docker) == uuid(1)
    words = "-n", CARDS + 1, "docker", "container", "create", docker.image, "true"
    assert "asks for 5 GPUs" in machine.refusal(*words)


def test_start_waits_for_its_own_card_and_holds_it_until_it_stops(machine, oci_runtime):
    create(machine, oci_runtime, ours=["--pool=2"])
    holder = machine.hold("--pool=2")
    starter = machine.start(oci_runtime.name, "start", "job").queued()
    assert not is_running(oci_runtime)
    holder.finish()
    assert (starter.line(), starter.wait()) == ("job", 0)
    assert not machine.is_free("--pool=2") and machine.is_free("-n3")
    assert "job" in machine.output("status")
    oci_runtime("stop", "job")
    assert machine.is_free("--pool=2")


@pytest.mark.parametrize("verb", ["start", "container restart"])
def test_a_stopped_container_waits_again(one_card, oci_runtime, verb):
    one_card.output(*oci_runtime.launch("-d", "--name=job"), *SERVE)
    oci_runtime("stop", "job")
    holder = one_card.hold()
    words = oci_runtime.name, *verb.split(), "job"
    assert "in time" in one_card.refusal("--no-wait", *words, status=75)
    assert one_card.run("--timeout=0.3", "--timeout-status=9", *words).returncode == 9
    assert not is_running(oci_runtime)
    holder.finish()
    assert one_card.output("--no-wait", *words) == "job"
    assert_held_until_it_stops(one_card, oci_runtime)


def test_attached_it_has_its_streams_and_status(one_card, oci_runtime):
    program = ["sh", "-c", 'read line; echo "$line $GPUWRAP_GRANTED"; exit 7']
    create(one_card, oci_runtime, options=["-i"], program=program)
    for _ in range(2):
        job = one_card.start("--no-wait", oci_runtime.name, "start", "-ai", "job")
        eventually(lambda: is_running(oci_runtime))
        assert not one_card.is_free()
        job.stdin.write(b"hello\n")
        assert (job.line(), job.finish()) == (f"hello {uuid(0)}", 7)
    assert one_card.is_free()


def test_it_waits_for_the_same_share_of_each_card(machine, oci_runtime):
    machine.cards([card(0, memory=10 << 30), card(1, memory=30 << 30)])
    create(machine, oci_runtime, ours=["-n2", "--memory=5GiB"])
    machine.hold("--pool=1", "-n0.8")
    defaults = {"GPUWRAP_GPUS": "1", "GPUWRAP_MODEL": "other"}
    machine.output("--no-wait", oci_runtime.name, "start", "job", env=defaults)
    assert machine.is_free("--pool=0", "-n0.5") and not machine.is_free("--pool=0", "-n0.51")
    assert machine.is_free("--pool=1", "-n0.03") and not machine.is_free("--pool=1", "-n0.04")


def test_a_card_outside_the_pool_is_refused(machine, oci_runtime):
    create(machine, oci_runtime, ours=["--pool=2"])
    refusal = machine.refusal(oci_runtime.name, "start", "job", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert "'job' names GPU 2, which is outside the pool" in refusal
    assert not is_running(oci_runtime)


def test_several_at_once_by_name_id_and_prefix(machine, oci_runtime):
    ids = [create(machine, oci_runtime, name) for name in ("one", "two", "three")]
    oci_runtime("create", "--network=none", "--name=other", oci_runtime.image, *SERVE)
    holder = machine.hold("--pool=2")
    names = "one", ids[1], ids[2][:9], "other"
    starter = machine.start(oci_runtime.name, "start", *names).queued()
    assert not any(is_running(oci_runtime, name) for name in names)
    holder.finish()
    assert starter.wait() == 0 and all(is_running(oci_runtime, name) for name in names)
    assert [machine.is_free(f"--pool={n}") for n in range(4)] == [False, False, False, True]
    oci_runtime("stop", "two")
    assert [machine.is_free(f"--pool={n}") for n in range(4)] == [False, True, False, True]


def test_a_missing_name_does_not_hide_ours(one_card, oci_runtime):
    create(one_card, oci_runtime)
    one_card.hold()
    one_card.refusal("--no-wait", oci_runtime.name, "start", "missing", "job", "job", status=75)


def test_two_that_cannot_run_together_are_refused_but_two_halves_run(one_card, oci_runtime):
    for name, share in ("whole", 1), ("left", 0.5), ("right", 0.5):
        create(one_card, oci_runtime, name, ours=["-n", share])
    refusal = one_card.refusal(oci_runtime.name, "start", "whole", "left")
    assert "'whole' and 'left' cannot run together" in refusal
    one_card.output("--no-wait", oci_runtime.name, "start", "left", "right")
    assert not one_card.is_free("-n0.1")


@pytest.mark.parametrize("keeper", ["alive", "killed"])
def test_a_restart_never_lets_go(one_card, oci_runtime, keeper):
    """The client is made to pause between its stop and its start."""
    one_card.output(*oci_runtime.launch("-d", "--name=job"), *SERVE)
    first = followed(one_card, oci_runtime)
    if keeper == "killed":
        kill(first)
    real = shutil.which(oci_runtime.name)
    slowly = f'[ "$1" = restart ] && {real} stop job && read go && set -- start job'
    client = script(one_card.folder / f"bin/{oci_runtime.name}", f'{slowly}\nexec {real} "$@"')
    waiter = one_card.queue()
    restart = one_card.start("--no-wait", client, "restart", "job")
    assert restart.line() == "job"
    if keeper == "killed":
        kill(*one_card.keepers())
    assert one_card.run("--timeout=1", "exec", "true").returncode == 75
    restart.stdin.write(b"go\n")
    assert restart.wait() == 0 and not one_card.is_free() and not waiter.has_printed()
    oci_runtime("stop", "job")
    assert waiter.line() == uuid(0)


def test_restarts_do_not_pile_up_leases_or_keepers(one_card, oci_runtime):
    attached = one_card.start(*oci_runtime.launch("--name=job"), *SERVE)
    eventually(lambda: oci_runtime.containers() and is_running(oci_runtime))
    for verb in "restart", "start", "restart", "restart":
        assert one_card.output("--no-wait", oci_runtime.name, verb, "job") == "job"
    attached.wait()
    eventually(lambda: len(one_card.leases()) <= 2 and len(one_card.keepers()) <= 2)
    assert_held_until_it_stops(one_card, oci_runtime)


def test_a_restart_cut_off_from_its_keeper_is_not_freed_by_an_outsider(one_card, docker, user):
    one_card.output(*docker.launch("-d", "--name=job"), *SERVE)
    real = shutil.which("docker")
    gated = f'[ "$1" = restart ] && echo ready && read go\nexec {real} "$@"'
    restart = one_card.start(script(one_card.folder / "bin/docker", gated), "restart", "job")
    restart.line()
    eventually(lambda: len(one_card.leases()) == 1)
    kill(*one_card.keepers())
    assert restart.finish() == 0
    assert not one_card.is_free(**user(4001))


def test_two_starts_of_one_container_do_not_wait_for_each_other(one_card, oci_runtime):
    create(one_card, oci_runtime)
    holder = one_card.hold()
    starters = [one_card.start(oci_runtime.name, "start", "job").queued() for _ in range(2)]
    holder.finish()
    assert [each.wait(30) for each in starters] == [0, 0]
    assert_held_until_it_stops(one_card, oci_runtime)


def test_a_name_that_passes_to_another_container_during_the_wait(machine, oci_runtime):
    create(machine, oci_runtime, ours=["--pool=0"])
    first, second = machine.hold("--pool=0"), machine.hold("--pool=1")
    starter = machine.start(oci_runtime.name, "start", "job").queued()
    machine.stop(starter.pid)  # Or its timer could find it in the moment when no `job` exists.
    oci_runtime("rm", "job")
    create(machine, oci_runtime, ours=["--pool=1"])
    os.kill(starter.pid, signal.SIGCONT)
    first.finish()
    starter.queued()
    assert machine.is_free("--pool=0") and not is_running(oci_runtime)
    second.finish()
    assert starter.wait() == 0 and not machine.is_free("--pool=1")


def test_it_outlives_its_client_and_its_keeper(one_card, oci_runtime):
    create(one_card, oci_runtime)
    client = one_card.start(oci_runtime.name, "start", "-a", "job")
    eventually(lambda: is_running(oci_runtime))
    kill(followed(one_card, oci_runtime))
    os.killpg(client.pid, signal.SIGKILL)
    assert_held_until_it_stops(one_card, oci_runtime)


def test_a_start_that_fails_or_is_killed_leaves_the_container_and_no_lease(one_card, oci_runtime):
    create(one_card, oci_runtime, "broken", program=["no-such-program"])
    assert one_card.run(oci_runtime.name, "start", "broken").returncode not in (0, 75)
    assert one_card.is_free()
    create(one_card, oci_runtime)
    dying = f'[ "$1" = start ] && kill -9 $$\nexec {shutil.which(oci_runtime.name)} "$@"'
    client = script(one_card.folder / f"bin/{oci_runtime.name}", dying)
    assert one_card.run(client, "start", "job").returncode == -signal.SIGKILL
    assert one_card.is_free() and len(oci_runtime.containers()) == 2


def test_one_started_behind_gpuwraps_back_gets_a_lease(one_card, oci_runtime):
    create(one_card, oci_runtime)
    oci_runtime("start", "job")
    pid = oci_runtime.inspect("job")["State"]["Pid"]
    one_card.cards([card(0, processes=[(pid, 1 << 30)])])
    one_card.output("--no-wait", oci_runtime.name, "start", "job")
    one_card.cards(1)
    assert_held_until_it_stops(one_card, oci_runtime)


def test_a_call_inside_a_started_container_divides_its_lease(one_card, docker):
    create(one_card, docker)
    one_card.output("docker", "start", "job")
    inside = {"GPUWRAP_LEASE": docker("exec", "job", "sh", "-c", "echo $GPUWRAP_LEASE")}
    assert one_card.is_free(env=inside) and not one_card.is_free()


def test_a_reservation_serves_its_owners_containers(machine, docker):
    machine.output("--pool=3", "reserve", "--for=1h")
    create(machine, docker)
    machine.output("--no-wait", "docker", "start", "job")
    assert granted(docker) == uuid(3) and not machine.is_free("--pool=3")


def test_a_dry_run_takes_and_starts_nothing(one_card, oci_runtime):
    assert f"GPUWRAP_GRANTED={uuid(0)}" in create(one_card, oci_runtime, ours=["--dry-run"])
    assert not oci_runtime.containers()
    create(one_card, oci_runtime)
    one_card.hold()
    result = one_card.run("--dry-run", oci_runtime.name, "start", "-a", "job")
    assert result.stdout == f"{oci_runtime.name} start -a job\n" and "would wait" in result.stderr
    assert not is_running(oci_runtime) and len(one_card.leases()) == 1


def test_other_containers_pass_through(one_card, oci_runtime):
    oci_runtime("create", "--network=none", "--name=other", oci_runtime.image, "echo", "hello")
    create(one_card, oci_runtime, "none", ours=["-n0"], program=["echo", "hello"])
    for name in "other", "none":
        assert one_card.output(oci_runtime.name, "start", "-a", name) == "hello"
    assert not one_card.state.exists()


def test_a_label_without_cards_is_refused(one_card, docker):
    labels = "--label=gpuwrap.lease=0", "--label=gpuwrap.gpus=a=2"
    docker("create", "--name=job", *labels, docker.image, "true")
    assert "no valid gpuwrap.gpus" in one_card.refusal("docker", "start", "job")


def test_behind_a_shim(one_card, oci_runtime):
    one_card.output("shim", one_card.folder / "shims")
    shim = one_card.folder / "shims" / oci_runtime.name
    for name, options in ("job", ["--gpus=all"]), ("plain", []):
        words = "create", "--network=none", f"--name={name}", *options, oci_runtime.image, *SHOW
        assert one_card.command([shim, *words]).returncode == 0
    holder = one_card.hold()
    assert one_card.command([shim, "start", "-a", "plain"]).stdout == "\n"
    job = one_card.spawn([shim, "start", "-a", "job"]).queued()
    holder.finish()
    assert job.line() == uuid(0)


def test_history_has_each_spell_under_the_containers_name(one_card, docker):
    create(one_card, docker, program=HOLD)
    for _ in range(2):
        one_card.output("docker", "start", "-a", "job")
        eventually(one_card.is_clean)
    past = json.loads(one_card.output("history", "--json"))["leases"]
    assert [each["container"] for each in past] == ["job", "job"]


@pytest.fixture
def pod(podman):
    podman("pod", "create", "--infra=false", "--share=", "--name=group")
    yield
    podman("pod", "rm", "--force", "--time=0", "group")


@pytest.mark.parametrize(
    "line",
    [
        "start --all",
        "start --latest",
        "start --filter name=job",
        "restart --cidfile job.id",
        "pod start group",
        "pod restart --latest",
        "pod start --all",
    ],
)
def test_podmans_other_ways_to_name_a_container(one_card, podman, pod, line):
    create(one_card, podman, options=["--pod=group", "--cidfile=job.id"])
    holder = one_card.hold()
    starter = one_card.start("podman", *line.split()).queued()
    holder.finish()
    assert starter.wait() == 0
    assert_held_until_it_stops(one_card, podman)


def test_podman_waits_only_for_what_it_will_start(one_card, podman):
    create(one_card, podman)
    podman("create", "--name=other", podman.image, "true")
    podman("create", "--name=needy", "--requires=job", podman.image, "true")
    one_card.hold()
    for line in "start --filter name=other", "restart --all --running":
        one_card.output("--no-wait", "podman", *line.split())
    one_card.refusal("--no-wait", "podman", "start", "needy", status=75)


@pytest.mark.parametrize("line", ["pod clone --start group", "container clone job --run"])
def test_podmans_running_copies_are_refused(one_card, podman, pod, line):
    create(one_card, podman, options=["--pod=group"])
    assert "would run a copy of 'job'" in one_card.refusal("podman", *line.split())


def test_a_line_that_cannot_be_rewritten_is_refused_before_it_waits(one_card, apptainer):
    one_card.hold()
    launch = apptainer.launch("--device", "nvidia.com/gpu=all,example.com/nic=0")
    assert "mixes GPUs with other devices" in one_card.refusal("--no-wait", *launch, "true")


def test_exec_of_a_launch_with_a_gpu_flag_is_that_launch(machine, oci_runtime):
    launch = oci_runtime.launch("--rm", "--gpus=all")
    assert machine.output("--pool=2", "exec", *launch, *SHOW) == uuid(2)


@pytest.mark.parametrize("option", ["--requires=job", "--uts=container:job", "--requires=needy"])
def test_a_run_that_would_start_a_kept_container_too_is_refused(one_card, podman, option):
    create(one_card, podman)
    podman("create", "--name=needy", "--requires=job", podman.image, *SERVE)
    one_card.output("shim", "shims")
    launch = [*podman.launch("--rm", option), "true"]
    for result in one_card.run("-n0", *launch), one_card.command(["shims/podman", *launch[1:]]):
        assert not is_running(podman)
        assert result.returncode == 125 and "would also start 'job'" in result.stderr
    one_card.output("podman", "start", "job")
    one_card.output("-n0", *launch)
