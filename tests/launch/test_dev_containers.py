"""A container that is kept for weeks: commands that enter it, and stopping and starting it."""

import json
import os
import shutil

import pytest
from rig.driver import uuid
from rig.processes import PATIENCE, eventually
from rig.runtimes import script

SEEN = 'echo "$GPUWRAP_GRANTED $CUDA_VISIBLE_DEVICES"'


def bare_box(runtime, *cards, options=()):
    """A container that gpuwrap did not make."""
    devices = [f"--device=nvidia.com/gpu={uuid(index)}" for index in cards]
    return runtime(*runtime.launch("-d", "--name=box", *devices, *options)[1:], "sleep", "600")


def inside(runtime, line, *options):
    return [runtime.name, "exec", *options, "box", "sh", "-c", line]


def test_a_command_gets_cards_that_the_container_has_as_it_numbers_them(machine, oci_runtime):
    bare_box(oci_runtime, 3, 1, 2)
    machine.hold("--pool=1")
    result = machine.run("-n2", *inside(oci_runtime, f"{SEEN}; exit 3"))
    assert (result.returncode, result.stdout) == (3, f"{uuid(2)},{uuid(3)} 1,2\n"), result.stderr
    assert machine.is_free("-n3")
    assert "what the container 'box' has" in machine.refusal("-n4", *inside(oci_runtime, SEEN))


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        (["--gpus=all"], f"{uuid(1)} 1"),
        (["--gpus=2"], f"{uuid(1)} 1"),
        (["--gpus=device=2"], f"{uuid(2)} 0"),
        (["--runtime=nvidia", "-eNVIDIA_VISIBLE_DEVICES=0,3"], f"{uuid(3)} 1"),
        (["--gpus=device=2", "-v/dev:/dev"], f"{uuid(2)} {uuid(2)}"),
    ],
)
def test_each_way_that_docker_attaches_cards(machine, docker, options, seen):
    docker(*docker.launch("-d", "--name=box", *options)[1:], "sleep", "600")
    machine.hold()
    assert machine.output("-n1", *inside(docker, SEEN)) == seen


def test_a_container_with_no_card_is_refused_and_a_bare_exec_passes(machine, oci_runtime):
    bare_box(oci_runtime)
    assert "started with no GPU" in machine.refusal("-n1", *inside(oci_runtime, SEEN))
    assert "is running" in machine.refusal("-n1", oci_runtime.name, "exec", "absent", "true")
    assert machine.output("-q", *inside(oci_runtime, SEEN)) == "7" and not machine.leases()


@pytest.mark.parametrize("how", ["killed", "detached", "cleared", "reset", "left"])
def test_the_cards_are_held_while_the_command_runs_in_there(one_card, oci_runtime, how):
    bare_box(oci_runtime, 0)
    work = "touch /began; until [ -e /end ]; do sleep 0.1; done"
    if how == "killed":
        client = one_card.start("-n1", *inside(oci_runtime, f"echo; {work}"))
        client.line()
        client.end()
    elif how == "left":
        one_card.output("-n1", *inside(oci_runtime, f"({work}) >/dev/null 2>&1 &"))
    else:
        prefix = {"cleared": ["env", "-i"], "reset": ["env", "-i", "PATH=/bin"]}.get(how, [])
        one_card.output(
            "-n1", oci_runtime.name, "exec", "-d", "box", *prefix, "/bin/sh", "-c", work
        )
    oci_runtime("exec", "-d", "box", "sleep", "600")  # Someone else's, which holds nothing.
    assert not one_card.is_free()
    waiter = one_card.queue()
    oci_runtime("exec", "box", "touch", "/end")
    assert waiter.line() == uuid(0)


def test_a_child_that_has_reset_its_variables_holds_the_cards_too(one_card, oci_runtime):
    bare_box(oci_runtime, 0)
    script = "env -i PATH=/bin tail -f /dev/null >/dev/null 2>&1 & echo; read line"
    client = one_card.start("-n1", *inside(oci_runtime, script, "-i"))
    client.line()
    (record,) = one_card.state.glob("*.lease")
    eventually(lambda: json.loads(record.read_text())["container"]["process"])
    client.finish()
    assert not one_card.is_free()
    oci_runtime("exec", "box", "killall", "tail")
    eventually(one_card.is_clean)


def test_a_user_who_cannot_see_into_the_container_is_served_too(one_card, docker, user):
    bare_box(docker, 0)
    member = user(61001) | {"extra_groups": [docker.socket.stat().st_gid]}
    one_card.output("-n1", *inside(docker, "tail -f /dev/null", "-d"), **member)
    assert not one_card.is_free()
    docker("exec", "box", "killall", "tail")
    eventually(one_card.is_clean)


@pytest.mark.parametrize(
    ("variable", "neighbour"),
    [
        ("KEPT=1", "exec sleep 600"),
        ("NEVER_SET", "exec sleep 600"),
        ("log.level=1", "exec env -u log.level sleep 600"),
        ("DROPPED=1", "GPUWRAP_LEASE=0123456789abcdef exec env -u DROPPED sleep 600"),
    ],
)
def test_a_neighbour_does_not_hold_the_card_of_a_command_that_ends_at_once(
    one_card, oci_runtime, variable, neighbour
):
    bare_box(oci_runtime, 0, options=[f"--env={variable}"])
    # The neighbour starts between the grant and the command.
    real = shutil.which(oci_runtime.name)
    script(
        one_card.folder / "ahead" / oci_runtime.name,
        f'[ "$1" != exec ] || {real} exec -d box sh -c "{neighbour}"\nexec {real} "$@"',
    )
    path = {"PATH": f"{one_card.folder}/ahead:{os.environ['PATH']}"}
    one_card.output("-n1", *inside(oci_runtime, "true"), env=path)
    eventually(one_card.is_clean)


def test_commands_take_turns_on_the_lease_that_their_container_holds(machine, oci_runtime):
    machine.output("--pool=1,3", "-n2", *oci_runtime.launch("-d", "--name=box"), "sleep", "600")
    machine.queue("-n4")
    commands = [machine.start("-n1", *inside(oci_runtime, f"{SEEN}; cat", "-i")) for _ in range(2)]
    assert sorted(each.line() for each in commands) == sorted([f"{uuid(1)} 0", f"{uuid(3)} 1"])
    third = machine.start("-n1", *inside(oci_runtime, SEEN)).queued()
    commands[0].finish()
    assert third.wait(PATIENCE) == 0 and not machine.is_free("--pool=1,3")


def test_behind_a_shim_only_a_request_on_the_line_takes_a_card(machine, docker):
    bare_box(docker, 0, 1)
    machine.output("-n2", "shim", "shims")
    path = {"PATH": f"{machine.folder}/shims:{os.environ['PATH']}"}
    assert machine.command(inside(docker, SEEN), env=path).stdout == " 7\n"
    asking = inside(docker, SEEN, "-eGPUWRAP_GPUS=1")
    assert machine.command(asking, env=path).stdout == f"{uuid(0)} 0\n"


def test_new_jobs_avoid_a_stopped_containers_card_while_others_are_free(machine, oci_runtime):
    machine.output(*oci_runtime.launch("-d", "--name=box"), "sleep", "600")
    oci_runtime("kill", "box")
    eventually(machine.is_clean)
    holders = [machine.hold() for _ in range(4)]
    assert [each.granted for each in holders] == [uuid(1), uuid(2), uuid(3), uuid(0)]
    holders[0].finish()
    start = machine.start(oci_runtime.name, "start", "box")
    assert "is tied to the GPUs that it was made for" in start.says("remove it and run it again")
    start.end()
    holders[3].finish()
    oci_runtime("rm", "box")
    machine.status()
    assert machine.hold().granted == uuid(0)


def test_a_container_that_runs_without_a_lease_is_shown_until_it_gets_one(machine, oci_runtime):
    machine.output(
        oci_runtime.name, "create", *oci_runtime.launch("--name=box")[2:], "sleep", "600"
    )
    oci_runtime("start", "box")
    assert "The container box runs on GPU 0 without a lease" in machine.output("status")
    assert "box runs on GPUs without a lease" in machine.run("doctor", env={"COLUMNS": 200}).stdout
    assert machine.status()["unleased"][0]["devices"] == [uuid(0)]
    assert machine.hold().granted == uuid(1)
    machine.output(oci_runtime.name, "start", "box")
    assert not machine.status()["unleased"] and not machine.is_free("--pool=0")
