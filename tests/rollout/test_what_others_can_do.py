"""The table in docs/administration.md. What other users cannot do is also in test_planted.py."""

import json

import pytest
from rig.processes import eventually

ALICE, BOB = 61001, 61002


@pytest.fixture
def replace(machine, user):
    """A function with which Bob replaces a file of the state folder, or deletes it."""

    def as_bob(path, text=None):
        line = 'rm -f "$1"' if text is None else 'rm -f "$1"; cat >"$1"'
        done = machine.command(["sh", "-c", line, "sh", path], input=text or "", **user(BOB))
        assert done.returncode == 0, done.stderr

    return as_bob


def test_they_can_remove_a_drain_that_they_may_not_resume(one_card, user, system_config, replace):
    system_config("[policy]\ndrainers = []")
    one_card.output("drain", "0")
    one_card.refusal("resume", "0", **user(BOB))
    assert not one_card.is_free(**user(BOB))
    replace(*one_card.state.glob("*.drain"))
    assert one_card.is_free(**user(BOB))


def test_they_can_change_their_time_of_arrival(one_card, user, replace):
    one_card.hold()
    one_card.queue(**user(ALICE))
    one_card.stop(one_card.queue(**user(BOB)).pid)  # Or it might write its record again.
    assert [each["uid"] for each in one_card.waiters()] == [ALICE, BOB]
    path = one_card.state / f"{one_card.waiters()[1]['id']}.wait"
    replace(path, json.dumps(json.loads(path.read_text()) | {"since": 1}))
    assert [each["uid"] for each in one_card.waiters()] == [BOB, ALICE]


def test_they_can_write_history_in_anothers_name_but_no_lease(one_card, user, replace):
    one_card.output("exec", "true", **user(BOB))
    eventually(one_card.is_clean)
    path = one_card.state / "history.jsonl"
    replace(path, json.dumps(json.loads(path.read_text()) | {"uid": ALICE}) + "\n")
    assert [e["uid"] for e in json.loads(one_card.output("history", "--json"))["users"]] == [ALICE]

    one_card.hold(**user(BOB))
    one_card.edit_lease(lambda lease: lease["caller"].update(uid=ALICE, sudo_uid=ALICE))
    assert [each["uid"] for each in one_card.status()["leases"]] == [BOB]


def test_they_can_erase_their_recent_use(one_card, user, replace):
    one_card.output("exec", "sleep", "1", **user(BOB))
    eventually(one_card.is_clean)
    one_card.hold()
    for uid in BOB, ALICE:
        one_card.queue(**user(uid))
    assert [each["uid"] for each in one_card.waiters()] == [ALICE, BOB]
    replace(one_card.state / "standings.json")
    assert [each["uid"] for each in one_card.waiters()] == [BOB, ALICE]


def test_they_cannot_kill_your_job_or_read_its_line(one_card, user):
    home = one_card.folder / "alice"
    one_card.command(["mkdir", home], **user(ALICE))
    line = "sh", "-c", "exec sleep 600", "a-secret"
    job = one_card.output(
        "--detach", "--name=job", "exec", *line, env={"HOME": home}, **user(ALICE)
    )
    for command in "kill", "logs", "rerun":
        one_card.refusal(command, job, **user(BOB))
    assert [each["id"] for each in one_card.status()["leases"]] == [job]
    search = ["grep", "-rl", "--devices=skip", "a-secret", home, one_card.state]
    assert one_card.command(search, **user(ALICE)).stdout
    assert not one_card.command(search, **user(BOB)).stdout
    one_card.output("kill", job, **user(ALICE))
