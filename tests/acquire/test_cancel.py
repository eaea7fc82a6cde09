"""`gpuwrap cancel`."""

import fcntl
import json
import signal
from pathlib import Path

import pytest
from rig.driver import uuid
from rig.machine import set_intervals
from rig.processes import PATIENCE, eventually

ME, NEIGHBOUR = 4321, 4322


def ids(machine):
    return [each["id"] for each in machine.status()["queue"]]


def never_ran(waiter):
    return (waiter.wait(PATIENCE), waiter.stdout.read()) == (143, b"")


def test_a_cancelled_waiter_never_runs_and_the_next_does(one_card):
    holder = one_card.hold()
    first, second = one_card.queue(), one_card.queue()
    key = ids(one_card)[0]
    assert one_card.output("cancel", f" {key[:4].upper()}", key) == f"cancelled {key}"
    assert never_ran(first) and b"was cancelled" in first.stderr.read()
    holder.finish()
    assert second.line() == uuid(0)
    second.finish()
    eventually(one_card.is_clean)


def test_all_leaves_running_work_and_other_users_alone(one_card, user):
    holder = one_card.hold(**user(ME))
    mine = [one_card.queue(**user(ME)) for _ in range(3)]
    other = one_card.queue(**user(NEIGHBOUR))
    result = one_card.run("cancel", "--all", **user(ME))
    assert (result.returncode, result.stdout.count("cancelled")) == (0, 3)
    assert "running jobs are left alone" in result.stderr
    assert all(map(never_ran, mine))
    assert one_card.output("cancel", "--all") == ""  # Even root's --all is only its own.
    assert holder.finish() == 0 and other.line() == uuid(0)


def test_only_root_cancels_anothers_waiter(one_card, user):
    holder = one_card.hold()
    waiter = one_card.queue(**user(NEIGHBOUR))
    (key,) = ids(one_card)
    assert "Only they or root" in one_card.refusal("cancel", key, **user(ME))
    one_card.command(["touch", one_card.state / f"{key}.cancel"], **user(ME))
    assert ids(one_card) == [key]
    one_card.output("cancel", key)
    holder.finish()
    assert never_ran(waiter)


def test_a_job_that_has_started_does_not_spare_the_others(one_card):
    holder, waiter = one_card.hold(), one_card.queue()
    running = one_card.status()["leases"][0]["id"]
    assert "'nonsense' is not" in one_card.refusal("cancel", "nonsense", *ids(one_card))
    assert one_card.still_waits(waiter)  # An unknown ID changes nothing.
    result = one_card.run("cancel", running, *ids(one_card))
    assert result.returncode == 125 and never_ran(waiter)
    assert "is running, and is left alone" in result.stderr and "gpuwrap kill" in result.stderr
    assert holder.finish() == 0


def test_a_stopped_waiter_is_cancelled_too(one_card):
    holder, waiter = one_card.hold(), one_card.queue()
    one_card.stop(waiter.pid)
    one_card.output("cancel", "--all")
    assert not ids(one_card)
    holder.finish()
    assert one_card.is_free()
    waiter.send_signal(signal.SIGCONT)
    assert never_ran(waiter)


def test_cancelling_a_claim_frees_its_cards(machine):
    machine.hold("--time=1h")
    machine.queue("-n", "all")
    small = machine.queue()
    machine.output("cancel", ids(machine)[0])
    assert small.line() == uuid(1)


def test_a_dry_run_and_a_wrong_line_cancel_nothing(one_card):
    assert "no launch in the queue" in one_card.run("cancel", "--all").stderr
    one_card.hold()
    one_card.queue()
    (key,) = ids(one_card)
    assert one_card.output("cancel", "--dry-run", key) == f"would cancel {key}"
    for words in [], ["--all", key], [key[:3]], [""]:
        one_card.refusal("cancel", *words)
    assert ids(one_card) == [key]


def test_a_cancellation_outlasts_the_waiters_own_files(one_card):
    holder, waiter = one_card.hold(), one_card.queue()
    one_card.stop(waiter.pid)
    (key,) = ids(one_card)
    one_card.output("cancel", key)
    for kind in "bell", "wait":
        (one_card.state / f"{key}.{kind}").unlink(missing_ok=True)
    holder.finish()
    assert one_card.is_free()  # This sweeps the folder.
    waiter.send_signal(signal.SIGCONT)
    assert never_ran(waiter)
    eventually(one_card.is_clean)


def test_a_cancelled_waiter_that_is_killed_leaves_only_its_history(one_card):
    holder, waiter = one_card.hold(), one_card.queue()
    one_card.stop(waiter.pid)
    one_card.output("cancel", "--all")
    waiter.end()
    holder.finish()
    assert one_card.is_free()
    eventually(one_card.is_clean)
    assert one_card.output("history", "--csv").count('"cancelled"') == 1


def outcomes(machine):
    lines = (machine.state / "history.jsonl").read_text().splitlines()
    return [(row["id"], row["outcome"]) for row in map(json.loads, filter(None, lines))]


def test_each_waiter_of_a_cancelled_queue_has_one_line_in_the_history(one_card):
    one_card.hold()
    waiters = [one_card.start("exec", "true") for _ in range(24)]
    for waiter in waiters:
        waiter.queued()
    queued = ids(one_card)
    one_card.output("cancel", "--all")
    assert all(map(never_ran, waiters))
    assert sorted(outcomes(one_card)) == sorted((each, "cancelled") for each in queued)


@pytest.mark.parametrize("outcome", ["cancelled", "killed"])
def test_a_waiter_leaves_and_enters_the_history_while_the_lock_is_stuck(one_card, outcome):
    set_intervals(one_card, RECHECK=3600)
    one_card.hold()
    waiter = one_card.queue()
    (waiter_id,) = ids(one_card)
    eventually(lambda: "poll" in Path(f"/proc/{waiter.pid}/wchan").read_text())
    one_card.stop(waiter.pid)
    if outcome == "cancelled":
        one_card.output("cancel", waiter_id)
    else:
        waiter.send_signal(signal.SIGTERM)
    with (one_card.state / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiter.send_signal(signal.SIGCONT)
        waiter.wait(PATIENCE)
        assert outcomes(one_card) == [(waiter_id, outcome)]
        assert not list(one_card.state.glob(f"{waiter_id}.*"))
