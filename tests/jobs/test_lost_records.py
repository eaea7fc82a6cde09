"""A job whose files are deleted or damaged has not ended, for those that wait for it."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from rig.machine import set_intervals
from rig.processes import PATIENCE, eventually, kill


@pytest.fixture(autouse=True)
def frequent_looks(machine):
    set_intervals(machine, RECHECK=0.1, NEIGHBOUR_CHECK=0.1)


def lose_files(machine, job_id, how):
    for path in machine.state.glob(f"{job_id}.*"):
        if how == "deleted":
            path.unlink()
        elif path.is_file():
            os.truncate(path, 60)


def looks_again(machine, waiter_id):
    """Wait for three more tries of a waiter, each of which touches its record."""
    path, times = machine.state / f"{waiter_id}.wait", set()

    def count_times():
        times.add(path.stat().st_mtime_ns)
        return len(times)

    eventually(lambda: count_times() > 3)


def has_open(pid, name):
    with suppress(FileNotFoundError):
        return any(name in os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir())
    return False


@pytest.mark.parametrize("how", ["deleted", "damaged"])
@pytest.mark.parametrize("by", ["id", "name"])
@pytest.mark.parametrize("option", ["--after", "--after-any"])
def test_a_chain_keeps_its_order(one_card, jobs, option, by, how):
    holder = one_card.hold()
    first = one_card.start("--name=first", "exec", "sh", "-c", "echo first >>order").queued()
    (first_id,) = jobs.waiting()
    reference = first_id if by == "id" else "first"
    second = jobs.script("echo second >>order", "-n0", f"{option}={reference}")
    one_card.stop(first.pid)  # So that it cannot write its record again yet.
    lose_files(one_card, first_id, how)
    looks_again(one_card, second)

    first.send_signal(signal.SIGCONT)
    holder.finish()
    assert one_card.run("wait", second).returncode == 0
    assert (one_card.folder / "order").read_text().split() == ["first", "second"]


@pytest.mark.parametrize("option", ["--after", "--after-any"])
def test_such_a_job_is_not_forgotten_while_others_of_its_name_run(one_card, jobs, option):
    running = jobs.gated("a", "--name=sweep")
    queued = one_card.queue("--name=sweep")
    (queued_id,) = jobs.waiting()
    report = jobs.script("true", "-n0", f"{option}=sweep")
    one_card.stop(queued.pid)
    lose_files(one_card, queued_id, "deleted")
    looks_again(one_card, report)
    jobs.finish("a")
    assert one_card.run("wait", running).returncode == 0
    looks_again(one_card, report)
    assert jobs.waiting() == {report}


@pytest.mark.parametrize(("option", "status"), [("--after", 143), ("--after-any", 0)])
def test_a_job_that_leaves_no_trace_has_ended_but_not_succeeded(one_card, jobs, option, status):
    one_card.hold()
    first = one_card.queue("--name=first")
    (first_id,) = jobs.waiting()
    second = jobs.script("true", "-n0", f"{option}=first")
    one_card.stop(first.pid)
    lose_files(one_card, first_id, "deleted")
    looks_again(one_card, second)
    kill(first.pid)
    assert one_card.run("wait", second).returncode == status


def test_wait_goes_on_waiting(one_card, jobs):
    one_card.hold()
    first = one_card.queue()
    (first_id,) = jobs.waiting()
    one_card.stop(first.pid)
    waiting = one_card.start("wait", "--timeout=5", first_id)
    eventually(lambda: has_open(waiting.pid, first_id))
    lose_files(one_card, first_id, "deleted")
    waiting.says("has not ended in time")
    assert waiting.wait(PATIENCE) != 0


def test_wait_does_not_report_success_for_a_name_that_leaves_no_trace(one_card, jobs):
    one_card.hold()
    first = one_card.queue("--name=first")
    (first_id,) = jobs.waiting()
    one_card.stop(first.pid)
    waiting = one_card.start("wait", "--name=first")
    eventually(lambda: has_open(waiting.pid, first_id))
    lose_files(one_card, first_id, "deleted")
    kill(first.pid)
    assert waiting.wait(PATIENCE) == 125
