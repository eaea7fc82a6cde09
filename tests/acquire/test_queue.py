"""The order in which waiters are served, and what becomes of those who leave."""

import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from rig.driver import uuid
from rig.machine import GPUWRAP, HOLD, job_files, set_intervals
from rig.processes import eventually, kill

import gpuwrap


def test_waiters_are_served_in_order_of_arrival(one_card):
    holder = one_card.hold()
    waiters = [one_card.queue() for _ in range(5)]
    while waiters:
        holder.finish()
        holder = waiters.pop(0)
        assert holder.line() == uuid(0)
        assert one_card.still_waits(*waiters)


def test_a_large_request_is_not_overtaken_by_small_ones(machine):
    holder = machine.hold("--time=1h")
    large = machine.queue("-n", "all")
    small = machine.queue()
    assert not machine.is_free()
    holder.finish()
    assert large.line() == ",".join(map(uuid, range(4)))
    large.finish()
    assert small.line() == uuid(0)


def test_a_later_request_takes_cards_that_an_earlier_one_cannot_use(machine):
    machine.hold("--pool=0", "--time=1h")
    machine.queue("--pool=0,1", "-n2")
    assert machine.hold("--pool=1,2").granted == uuid(2)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_waiter_dies_of_its_signal_and_blocks_nobody(machine, name):
    machine.hold("--time=1h")
    large = machine.queue("-n", "all", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    small = machine.queue()
    large.send_signal(signal.Signals[name])
    assert large.wait() == -signal.Signals[name]
    assert b"Traceback" not in large.stderr.read()
    assert small.line() == uuid(1)
    assert not list(machine.state.glob("*.wait"))


def test_a_stopped_waiter_is_passed_at_a_release_and_keeps_its_place(one_card):
    holder = one_card.hold()
    first, second, third = (one_card.queue() for _ in range(3))
    one_card.stop(first.pid)
    holder.finish()
    assert second.line() == uuid(0)
    first.send_signal(signal.SIGCONT)
    second.finish()
    assert first.line() == uuid(0)
    assert one_card.still_waits(third)


def test_a_stopped_waiter_keeps_cards_back_until_someone_reads_the_queue(machine):
    machine.hold("--time=1h")
    large = machine.queue("-n", "all")
    set_intervals(machine, RECHECK=3600, NEIGHBOUR_CHECK=3600)
    small = machine.queue()
    eventually(lambda: "poll" in Path(f"/proc/{small.pid}/wchan").read_text())
    machine.stop(large.pid)
    assert len(machine.leases()) == 1
    assert machine.is_free()
    assert small.line() == uuid(1)


def test_a_release_does_not_wake_those_far_back(one_card):
    def wakings(waiter):
        status = Path(f"/proc/{waiter.pid}/status").read_text()
        return status.partition("\nvoluntary_ctxt_switches:")[2].split()[0]

    holder = one_card.hold()
    waiters = [one_card.queue() for _ in range(12)]
    eventually(lambda: "poll" in Path(f"/proc/{waiters[-1].pid}/wchan").read_text())
    before = wakings(waiters[-1])
    holder.finish()
    waiters[0].line()
    assert wakings(waiters[-1]) == before


def test_a_waiter_is_woken_by_events_and_not_by_its_timer(one_card):
    """With the timer set to an hour, only events can move this queue."""
    set_intervals(one_card, RECHECK=3600)
    holder = one_card.hold("--time=1h")
    large = one_card.queue("--pool=0,1", "-n2")
    beside, behind = one_card.queue("--pool=1"), one_card.queue()
    kill(large.pid)
    assert beside.line() == uuid(1)
    holder.finish()
    assert behind.line() == uuid(0)


def test_one_far_back_notices_that_the_waiter_it_relies_on_has_stopped(one_card):
    """The second waiter's timer is too long to matter, so only its check of the first helps."""
    holder = one_card.hold()
    first = one_card.queue()
    set_intervals(one_card, RECHECK=3600, NEIGHBOUR_CHECK=0.1)
    second = one_card.queue()
    one_card.stop(first.pid)
    kill(one_card.keeper(), holder.pid)
    assert second.line() == uuid(0)


def test_the_first_waiter_notices_an_end_that_no_keeper_reports(one_card):
    holder = one_card.hold()
    waiter = one_card.queue()
    kill(one_card.keeper(), holder.pid)
    assert waiter.line() == uuid(0)


def test_a_waiter_is_one_process(one_card):
    one_card.hold()
    waiter = one_card.queue()
    eventually(lambda: "poll" in Path(f"/proc/{waiter.pid}/wchan").read_text())
    name = Path(f"/proc/{waiter.pid}/cmdline").read_bytes()
    keeper, same_command = one_card.keeper(), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_here = f"HOME={one_card.folder}\0".encode() in (process / "environ").read_bytes()
            if is_here and (process / "cmdline").read_bytes() == name:
                same_command.append(int(process.name))
    assert sorted(same_command) == sorted([keeper, waiter.pid])


def test_a_waiter_and_its_keeper_import_nothing_after_an_upgrade_in_place(one_card):
    package = shutil.copytree(Path(gpuwrap.__file__).parent, one_card.folder / "site/gpuwrap")
    holder = one_card.hold()
    first = one_card.queue()
    second = one_card.queue(env={"PYTHONPATH": package.parent})
    for module in package.rglob("*.py"):
        module.write_text("raise ImportError")
    assert "ImportError" in one_card.run("status", env={"PYTHONPATH": package.parent}).stderr
    assert holder.finish() == first.finish() == 0
    assert second.line() == uuid(0)
    second.finish()
    eventually(one_card.is_clean)


def test_a_waiter_whose_record_is_lost_queues_again(one_card):
    holder = one_card.hold()
    waiter = one_card.queue()
    (record,) = one_card.state.glob("*.wait")
    record.write_text("{")
    eventually(lambda: record.exists() and "candidates" in record.read_text())
    holder.finish()
    assert waiter.line() == uuid(0)


def test_no_wait_names_the_holder_and_leaves_nothing(one_card):
    holder = one_card.hold()
    before = sorted(job_files(one_card.state))
    assert f"(sh, PID {holder.pid})" in one_card.refusal("--no-wait", "exec", "true", status=75)
    assert sorted(job_files(one_card.state)) == before


def test_a_timeout_is_waited_out(one_card):
    one_card.hold()
    began = time.monotonic()
    message = one_card.refusal("-q", "--timeout=0.5", "exec", "true", status=75)
    assert time.monotonic() - began >= 0.5
    assert "could not get 1 GPU in time" in message
    assert not list(one_card.state.glob("*.wait"))


def test_a_wait_costs_one_line_and_a_plain_launch_none(one_card):
    holder = one_card.hold()
    waiter = one_card.start("exec", "true")
    assert waiter.says("\n").startswith("gpuwrap: waiting for 1 GPU: held by ")
    holder.finish()
    assert (waiter.finish(), waiter.stderr.read(), holder.stderr.read()) == (0, b"", b"")


def test_a_dry_run_shows_the_free_card_and_waits_for_nothing(machine):
    machine.hold()
    assert f"GPUWRAP_GRANTED={uuid(1)} " in machine.output("--dry-run", "exec", "true")
    result = machine.run("--dry-run", "-n", "all", "exec", "true")
    assert (result.returncode, result.stderr) == (0, "gpuwrap: this launch would wait for 4 GPUs\n")
    assert len(machine.leases()) == 1


OWN_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


def hidden_waiter(machine, *options):
    """A waiter whose process the others cannot look at, and its PID out here."""
    waiter = machine.spawn([*OWN_NAMESPACE, GPUWRAP, *options, "exec", *HOLD]).queued()
    return waiter, int(Path(f"/proc/{waiter.pid}/task/{waiter.pid}/children").read_text())


@pytest.fixture
def impatient(machine):
    """Later callers take a hidden waiter for stopped after a second."""
    set_intervals(machine, UNREAD_BY_UNSEEN=1, RECHECK=0.2)


def test_a_hidden_waiter_that_is_stopped_keeps_no_cards_back(machine, unshare, impatient):
    holder = machine.hold("--time=1h")
    large, pid = hidden_waiter(machine, "-n", "all")
    machine.refusal("-q", "--timeout=3", "exec", "true", status=75)
    machine.stop(pid)
    small = machine.start("exec", *HOLD)
    assert small.line() == uuid(1)
    assert holder.finish() == small.finish() == 0
    os.kill(pid, signal.SIGCONT)
    assert large.line().count("GPU-") == 4


def test_a_hidden_waiter_that_is_stopped_is_passed_at_its_turn(one_card, unshare, impatient):
    holder = one_card.hold()
    first, pid = hidden_waiter(one_card)
    second = one_card.queue()
    one_card.stop(pid)
    holder.finish()
    assert second.line() == uuid(0)
    os.kill(pid, signal.SIGCONT)
    second.finish()
    assert first.line() == uuid(0)
