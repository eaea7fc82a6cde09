"""Several Unix users on one node."""

import pytest
from rig.driver import uuid
from rig.processes import eventually, kill

ALICE, BOB = 61001, 61002


@pytest.mark.parametrize("umask", [0o000, 0o022, 0o077, 0o777], ids=oct)
def test_users_share_cards_whatever_their_umask(one_card, user, umask):
    holder = one_card.hold(**user(ALICE, umask))
    assert one_card.state.stat().st_mode & 0o7777 == 0o777
    second, third = one_card.queue(**user(BOB, umask)), one_card.queue(**user(ALICE, umask))
    assert f"uid {ALICE}" in one_card.output("status", **user(BOB, umask))
    holder.finish()
    assert second.line() == uuid(0)
    second.finish()
    assert third.line() == uuid(0)


def test_the_job_keeps_the_callers_umask(machine, user):
    assert machine.output("exec", "sh", "-c", "umask", **user(ALICE, 0o027)) == "0027"


@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=oct)
def test_one_user_gets_past_anothers_ended_lease(one_card, user, mode):
    one_card.state.mkdir()
    one_card.state.chmod(mode)
    holder = one_card.hold(**user(ALICE, 0o077))
    assert not one_card.is_free(**user(BOB))
    kill(one_card.keeper(), holder.pid)
    assert one_card.is_free(**user(BOB))


def test_users_take_turns(one_card, user):
    holder = one_card.hold(**user(ALICE))
    many = [one_card.queue(**user(ALICE)) for _ in range(4)]
    single = one_card.queue(**user(BOB))
    for job in single, many[0], many[1]:  # Alice has just had her turn.
        holder.finish()
        assert job.line() == uuid(0)
        holder = job


def test_a_user_who_cannot_reach_the_runtime_judges_by_the_pid(one_card, oci_runtime, user):
    one_card.output(*oci_runtime.launch("-d", "--name=job"), "sleep", "600")
    eventually(lambda: any(each["container"]["process"] for each in one_card.leases().values()))
    kill(one_card.keeper())
    assert not one_card.is_free(**user(BOB))
    oci_runtime("stop", "-t", "0", "job")
    assert one_card.is_free(**user(BOB))


def test_such_a_user_finds_the_card_free_straight_after_a_container(one_card, oci_runtime, user):
    one_card.output(*oci_runtime.launch("--rm"), "true")
    assert one_card.is_free(**user(BOB))


def test_such_a_user_stays_unsure_of_a_restart_policy(one_card, docker, user):
    one_card.output(*docker.launch("-d", "--name=job", "--restart=always"), "sleep", "600")
    kill(one_card.keeper())
    docker("rm", "-f", "job")
    assert not one_card.is_free(**user(BOB))
    assert "stays held because" in one_card.output("status", **user(BOB))
    one_card.output("status")
    assert one_card.is_free(**user(BOB))


def test_a_user_without_the_daemons_group_is_told_so(machine, docker, user):
    assert "no permission" in machine.refusal(*docker.launch(), "true", **user(BOB))


def test_hidepid_proves_nothing(one_card, user, unshare):
    holder = one_card.hold(**user(ALICE))
    kill(one_card.keeper())
    hide = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    as_bob = ["setpriv", f"--reuid={BOB}", f"--regid={BOB}", "--clear-groups"]
    words = ["unshare", "--mount", "sh", "-c", hide, "sh", *as_bob, *one_card.program]
    assert one_card.command([*words, "--no-wait", "exec", "true"]).returncode == 75
    holder.finish()
    assert one_card.command([*words, "--no-wait", "exec", "true"]).returncode == 0


def test_an_unwritable_state_folder_is_refused(machine, user):
    machine.state.mkdir(mode=0o755)
    message = machine.refusal("exec", "echo", "ran", **user(BOB))
    assert f"cannot use the state folder {machine.state}: Permission denied" in message
