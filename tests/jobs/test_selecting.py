"""IDs and --name select the same jobs in every command, and a mistake changes nothing."""

import json
import shlex

import pytest
from rig.machine import GPUWRAP
from rig.processes import PATIENCE, eventually

from gpuwrap.errors import Refusal
from gpuwrap.jobs import known_jobs
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger.ledger import open_ledger

ALICE, BOB = 4321, 4322
COMMANDS = "wait", "cancel", "kill", "logs", "rerun"


def row(number, name, **more):
    times = {"started_ms": number, "ended_ms": number, "waited_ms": 0}
    fields = {"format": 1, "id": f"{number:016x}", "uid": 0, "program": "sh", "cards": {}, **times}
    fields |= {"outcome": "finished", "exit_status": 0, "name": name, **more}
    return json.dumps(fields, separators=(",", ":")) + "\n"


def test_wait_by_name_covers_past_present_and_later_jobs(machine, jobs):
    past = jobs.script("exit 3", "--name=lr-1")
    machine.run("wait", past)
    jobs.gated("present", "--name=lr-2")
    jobs.gated("unrelated", "--name=other")
    waiting = machine.start("wait", "--name", "lr-*")
    later = jobs.gated("later", "--name=lr-3")
    jobs.finish("present")
    assert machine.run("--timeout=0.5", "wait", "--name", " lr-? ").returncode == 75
    assert waiting.poll() is None
    jobs.finish("later", 4)
    assert waiting.wait(PATIENCE) == 3
    assert (
        waiting.stderr.read().decode()
        == f"gpuwrap: {past} failed (3)\ngpuwrap: {later} failed (4)\n"
    )


def test_cancel_by_name_leaves_running_jobs_and_other_names(one_card, jobs):
    running, waiting = (jobs.gated(n, "--name=sweep") for n in "12")
    other = jobs.gated("3", "--name=sweeper")
    result = one_card.run("--name=sweep", "cancel")
    assert (result.returncode, result.stdout) == (0, f"cancelled {waiting}\n")
    assert "left alone" in result.stderr
    assert (jobs.running(), jobs.waiting()) == ({running}, {other})


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_selection_changes_nothing(one_card, jobs, command):
    running, waiting = (jobs.gated(n, "--name=sweep") for n in "12")
    for words, message in [
        ([waiting, running, "0123abcd"], "'0123abcd' is not the id of one job"),
        (["sweep"], "write: --name 'sweep'"),
        (["--name=absent*"], "has a name that matches 'absent*'"),
        (["--name=sweep", waiting], "both --name and the ID"),
        (["--name= "], "--name is empty"),
        ([], "--name"),
    ]:
        assert message in one_card.refusal(command, *words)
    assert (jobs.running(), jobs.waiting()) == ({running}, {waiting})


def test_kill_refuses_a_reservation_and_a_wrong_grace(machine, jobs):
    machine.output("reserve", "--for=1h")
    (reservation,) = jobs.running()
    assert "gpuwrap release" in machine.refusal("kill", reservation)
    assert "--grace: 'soon'" in machine.refusal("kill", "--grace=soon", reservation)
    machine.output("kill", "--name=*")
    assert jobs.running() == {reservation}


def test_a_name_means_ones_own_jobs_but_wait_can_follow_anothers(one_card, user):
    one_card.run("--name=sweep", "exec", "false", **user(ALICE))
    assert one_card.run("wait", "--name=sweep", **user(BOB)).returncode == 1
    one_card.output("--name=sweep", "exec", "true", **user(BOB))
    assert one_card.run("wait", "--name=sweep", **user(BOB)).returncode == 0
    one_card.hold()
    waiter = one_card.queue("--name=sweep", **user(ALICE))
    assert "no job of yours" in one_card.refusal("cancel", "--name=sweep")
    assert one_card.still_waits(waiter)


def test_wait_covers_a_task_that_outlives_its_job(machine, jobs):
    task = shlex.join([GPUWRAP, "exec", "sh", "-c", "touch began; cat gate"])
    text = f"mkfifo gate; {task} & until [ -e began ]; do sleep 0.05; done"
    job = jobs.submit("pipeline", "sh", "-c", text)
    jobs.has_printed(job, "ended")
    assert machine.run("--no-wait", "wait", job).returncode == 75
    (machine.folder / "gate").write_text("")
    assert machine.run("wait", job).returncode == 0


def test_wait_on_stopped_and_packed_jobs(machine):
    machine.output("exec", "true")
    eventually(machine.is_clean)
    (machine.state / "history.1.jsonl").write_text(
        row(1, "service", outcome="stopped", exit_status=137)
        + row(2, "small", outcome="failed", exit_status=9, packed=True)
    )
    assert machine.run("wait", f"{1:016x}").returncode == 0
    result = machine.run("wait", f"{2:016x}")
    assert result.returncode == 9 and "packing may be the cause" in result.stderr


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("sweep", [1]),
        ("s*p", [1]),
        ("lr[0]", [2, 3]),
        ("lr?", [3]),
        ('é "q"*', [4]),
        ("[st]*", [1, 5]),
        ("*", [1, 2, 3, 4, 5]),
    ],
)
def test_patterns_in_the_history(tmp_path, pattern, expected):
    lines = [row(1, "sweep"), row(2, "lr[0]"), row(3, "lr0"), row(4, 'é "q" \\')]
    lines += [row(5, "", task="task"), row(6, "sweep", uid=7), '{"format":1,"id":"sweep\n[]']
    (tmp_path / "history.1.jsonl").write_text("".join(lines[:2]))
    (tmp_path / "history.jsonl").write_text("".join(lines[2:]))
    with open_ledger(str(tmp_path)) as ledger:
        found = known_jobs.with_name(ledger, {}, Selection.of([], pattern), uid=0)
    assert [int(job_id, 16) for job_id in found] == expected


@pytest.mark.parametrize(
    ("text", "remedy"), [("abc", "at least 4"), ("ffff", "No id starts"), ("ABCD", "2 ids start")]
)
def test_a_refusal_says_what_is_wrong_with_an_id(text, remedy):
    with pytest.raises(Refusal) as caught:
        Selection.of([text], None).choose({"abcd0": "one", "abcd1": "other"})
    assert remedy in caught.value.remedy


def test_only_the_lines_that_can_match_are_parsed(tmp_path, monkeypatch):
    lines = [row(number, "other") for number in range(1, 2000)]
    (tmp_path / "history.jsonl").write_text("".join([row(0, "sweep"), *lines]))
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda e: parsed.append(e) or loads(e))
    with open_ledger(str(tmp_path)) as ledger:
        for selection in Selection(pattern="sw*"), Selection(typed_ids=("0" * 16,)):
            assert [job.name for job in known_jobs.select(ledger, selection, uid=0)] == ["sweep"]
    assert len(parsed) == 2
