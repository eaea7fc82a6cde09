"""Backfill and priority, with real processes. tests/placement has the policy's finer points."""

import pytest
from rig.driver import uuid
from rig.machine import HOLD, set_intervals
from rig.processes import eventually, kill

ME, NEIGHBOUR = 4321, 4322


def test_a_service_and_a_request_for_all_idle_no_card(machine):
    machine.hold()
    machine.queue("-n", "all")
    for _ in range(3):
        assert machine.is_free("-n", "3")


def test_only_a_job_that_will_end_in_time_passes(machine):
    holder = machine.hold("--time=1h")
    large = machine.start("-n", "all", "exec", *HOLD)
    assert "expected to start in 59m" in large.says("\n")
    message = machine.refusal("--no-wait", "--time=2h", "exec", "true", status=75)
    assert "(sh, 4 GPUs); only a --time under 59m" in message
    assert not machine.is_free()
    assert machine.is_free(env={"GPUWRAP_TIME": "0:30:00"})
    holder.finish()
    assert large.line().count("GPU-") == 4


def test_a_stream_of_small_jobs_passes_twice_over_and_is_then_kept_back(machine):
    holder = machine.hold()
    large = machine.queue("-n", "all")
    for _ in range(2):
        passer = machine.hold()
        holder.finish()
        holder = passer
    small = machine.start("exec", *HOLD)
    assert "free GPUs are kept for" in small.says("\n")
    holder.finish()
    assert large.line().count("GPU-") == 4 and machine.still_waits(small)


def test_status_shows_times_and_for_whom_cards_are_kept(machine):
    machine.hold("--time=1h")
    machine.queue("-n", "all", "--time=2h")
    machine.queue("--priority=low")
    now = machine.status()
    (lease,), (large, small) = now["leases"], now["queue"]
    assert lease["expected_end"] == pytest.approx(lease["since"] + 3600, abs=0.01)
    assert (large["expected_start"], large["time_seconds"]) == (lease["expected_end"], 7200)
    assert small["expected_start"] == pytest.approx(lease["expected_end"] + 7200, abs=0.01)
    assert (small["cause"], small["priority"], lease["overdue"]) == ("queue", "low", False)
    screen = " ".join(machine.output("status").split())
    for part in large["id"], "4 GPUs for 2h00m", "expected to end in 59m", "a lower --priority":
        assert part in screen


def test_an_overdue_job_runs_on_and_a_waiter_far_back_passes(machine):
    holder = machine.hold("--time=6s")
    machine.queue("-n", "all")
    set_intervals(machine, RECHECK=3600)
    machine.queue("-n", "all")
    assert machine.start("exec", *HOLD).line() == uuid(1)
    assert machine.status()["leases"][0]["overdue"] and "overdue by" in machine.output("status")
    assert holder.finish() == 0


def test_a_claim_that_leaves_wakes_a_passer_behind_one_that_still_cannot_start(machine):
    set_intervals(machine, RECHECK=3600)
    machine.hold("--pool=0", "--time=1h")
    machine.hold("--pool=3")
    claimant = machine.queue("--pool=0,1,2", "-n3")
    machine.queue("-n", "all")
    small = machine.queue()
    kill(claimant.pid)
    assert small.line() == uuid(1)


def test_a_release_wakes_a_passer(machine):
    set_intervals(machine, RECHECK=3600)
    machine.hold()
    holder = machine.hold("-n3")
    machine.queue("-n", "all")
    small = machine.queue()
    holder.finish()
    assert small.line() == uuid(1)


def order_served(holder, **waiters):
    names = []
    while waiters:
        holder.finish()
        names.append(eventually(lambda: next((n for n in waiters if waiters[n].has_printed()), "")))
        holder = waiters.pop(names[-1])
    return " ".join(names)


def test_priority_orders_a_users_own_jobs(one_card):
    holder = one_card.hold()
    levels = {
        "low": "low",
        "a": "normal",
        "b": "normal",
        "high": " HIGH ",
        "c": "normal",
        "next": "high",
    }
    waiters = {name: one_card.queue("--priority", level) for name, level in levels.items()}
    assert order_served(holder, **waiters) == "high next a b c low"


def test_priority_costs_a_neighbour_nothing(one_card, user):
    one_card.hold()
    owners = {"a1": ME, "n1": NEIGHBOUR, "n2": NEIGHBOUR, "a2": ME, "n3": NEIGHBOUR}
    for name, uid in owners.items():
        one_card.queue("--name", name, **user(uid))
    for name in "h1", "h2":
        one_card.queue("--name", name, "--priority=high", **user(ME))
    assert " ".join(each["name"] for each in one_card.status()["queue"]) == "h1 n1 h2 n2 a1 n3 a2"


def test_an_urgent_launch_that_gives_up_at_once_moves_nobody(one_card):
    one_card.hold()
    one_card.queue()
    (record,) = one_card.state.glob("*.wait")
    before = record.read_text()
    assert not one_card.is_free("--priority=high")
    assert record.read_text() == before


@pytest.mark.parametrize(
    ("option", "fault"),
    [
        ("--time=1:30", "is not a duration"),
        ("--time=-1", "is not a duration"),
        ("--time=400d", "more than a year"),
        ("--priority=urgent", "Give low, normal or high."),
    ],
)
def test_a_bad_value_is_refused(machine, option, fault):
    assert fault in machine.refusal(option, "exec", "true")
