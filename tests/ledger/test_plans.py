"""Reservations and drains that begin later, are made for others, or take over held cards."""

import json
import time

import pytest
from rig.driver import card, uuid
from rig.machine import SHOW
from rig.processes import eventually

ALICE, BOB = 61001, 61002
HOUR = 3600
PLANS = {"reserve": ("reserve", f"--user={BOB}"), "drain": ("drain", "0")}


def at(seconds):
    return "--at=" + time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time.time() + seconds))


def edit_plan(machine, **changes):
    """Stand in for the passing of time."""
    with machine.locked():  # The keeper of an ended job may be about to remove its lease.
        for path in *machine.state.glob("*.lease"), *machine.state.glob("*.drain"):
            if (record := json.loads(path.read_text()))["until"]:
                path.write_text(json.dumps(record | changes))


@pytest.mark.parametrize("plan", PLANS)
def test_before_a_plan_only_jobs_that_end_in_time_start(one_card, user, plan):
    one_card.output(*PLANS[plan], at(HOUR), "--for=2h")
    alice = user(ALICE)
    assert one_card.is_free("--time=50m", **alice)
    assert not one_card.is_free("--time=61m", **alice)
    waiter = one_card.queue(**alice)
    assert "only a job with a --time under that" in waiter.says("before it")
    assert [each["cause"] for each in one_card.waiters()] == ["planned"]
    assert one_card.is_free("--time=1m", **alice)
    assert one_card.is_free(**user(BOB)) == (plan == "reserve")

    edit_plan(one_card, since=time.time_ns())
    assert not one_card.is_free("--time=1s", **alice)
    edit_plan(one_card, until=time.time_ns())
    assert waiter.line() == uuid(0)
    waiter.finish()
    eventually(one_card.is_clean)


def test_a_job_with_no_time_may_start_until_a_day_before_and_prefers_other_cards(machine):
    machine.output("drain", "0", at(25 * HOUR))
    assert machine.output("exec", *SHOW) == uuid(1)
    assert machine.is_free("--pool=0")
    assert not machine.is_free("--pool=0", "--time=2d")
    machine.output("resume", "0")
    assert machine.is_free("--pool=0", "--time=2d")


def test_a_job_that_overruns_into_a_reservation_keeps_its_card(one_card, user):
    late = one_card.hold(**user(ALICE))
    said = one_card.run("reserve", f"--user={BOB}", at(HOUR), "--for=2h").stderr
    assert "may still run there by then" in said
    edit_plan(one_card, since=time.time_ns())
    other, holder = one_card.queue(**user(ALICE)), one_card.queue(**user(BOB))
    assert one_card.still_waits(other, holder)
    late.finish()
    assert holder.line() == uuid(0)


def test_a_group_shares_its_reservation(one_card, user):
    assert "for the group 61500 until" in one_card.output("reserve", "--group=61500", "--for=1h")
    assert not one_card.is_free(**user(ALICE))
    members = [user(each) | {"extra_groups": [61500]} for each in (ALICE, BOB)]
    first, second = one_card.hold(**members[0]), one_card.queue(**members[1])
    first.finish()
    assert second.line() == uuid(0)


def test_root_has_several_reservations_and_no_two_have_a_card_at_once(machine):
    def book(start, count=3):
        return machine.run(f"-n{count}", "reserve", f"--user={BOB}", at(start * HOUR), "--for=2h")

    first = book(10).stdout.split()[-1]
    assert "too many are reserved or drained then" in book(11).stderr
    assert book(11, count=1).stdout.startswith("reserved GPU 3 for ")
    assert book(13).stdout.startswith("reserved GPU 0,1,2 for ")
    assert "its GPUs are booked from" in machine.refusal("reserve", first, "--for=4h")
    assert "which reservation is meant" in machine.refusal("reserve", "--for=4h")
    assert "several reservations" in machine.refusal("release")
    machine.output("reserve", first, "--for=2.5h")
    machine.output("release", first)
    assert len(machine.leases()) == 2
    assert json.loads(machine.output("history", "--json"))["leases"] == []


def test_a_planned_drain_leaves_a_current_one_alone(one_card):
    one_card.output("drain", "0")
    assert "will be drained from" in one_card.output("drain", "0", at(99 * HOUR), "--for=1h")
    assert not one_card.is_free("--time=1m")
    one_card.output("resume", "0")
    assert one_card.is_clean()


def test_a_drain_ends_by_the_clock_alone(one_card):
    one_card.output("drain", "0", "--for=2s")
    (record,) = one_card.state.glob("*.drain")
    until = json.loads(record.read_text())["until"]
    assert int(one_card.output("exec", "date", "+%s%N")) >= until


def test_a_service_keeps_its_card_through_a_restart(machine, user):
    machine.hold("-n3", **user(BOB))
    service, batch = machine.hold(**user(ALICE)), machine.queue(**user(BOB))
    made = machine.run("reserve", "--for=1h", "--no-wait", **user(ALICE))
    assert made.stdout.startswith("reserved GPU 3 ") and "takes over" in made.stderr
    assert not machine.is_free(**user(ALICE))
    service.finish()
    assert machine.hold("--timeout=30", **user(ALICE)).granted == uuid(3)
    assert machine.still_waits(batch)


def test_root_may_reserve_more_than_the_quota(machine, user, system_config):
    system_config('[policy]\nmax_gpus_per_user = 1\nmax_reservation = "1h"\n')
    machine.output("-n3", "reserve", f"--user={ALICE}", "--for=2h")
    assert machine.is_free("-n3", **user(ALICE))
    assert not machine.is_free("--pool=3", **user(ALICE))


def test_the_quota_does_not_catch_up_with_roots_reservation_while_it_waits(
    machine, user, system_config
):
    system_config("[policy]\nmax_gpus_per_user = 1\n")
    machine.output("--pool=0", "reserve", f"--user={ALICE}", "--for=1h")
    holder = machine.hold("--pool=1", **user(BOB))
    second = machine.start("--pool=1", "reserve", f"--user={ALICE}", "--for=1h").queued()
    holder.finish()
    assert second.line().startswith("reserved GPU 1 for ")


def test_root_must_name_a_reservation_for_others_to_release_it(machine):
    key = machine.output("reserve", "--group=61500", at(HOUR), "--for=1h").split()[-1]
    assert f"gpuwrap release {key}" in machine.refusal("release")
    assert machine.output("release", key) == f"released {key}"


def test_a_booking_gets_round_neither_the_quota_nor_the_queue(machine, user, system_config):
    system_config("[policy]\nmax_gpus_per_user = 2\n")
    book = "-n2", "reserve", "--for=1h"
    machine.hold("-n2", "--time=1h", **user(ALICE))
    assert "your jobs may still hold others" in machine.refusal(*book, at(60), **user(ALICE))
    machine.queue("--pool=0", **user(BOB))
    said = machine.refusal(*book, "--pool=0,1", at(2 * HOUR), **user(ALICE))
    assert "only from a day ahead" in said
    machine.output(*book, "--pool=0,1", at(25 * HOUR), **user(ALICE))


def test_a_user_can_give_back_what_root_has_reserved_for_them(machine, user):
    ids = [
        machine.output("-n1", "reserve", f"--user={ALICE}", "--for=1h").split()[-1] for _ in "ab"
    ]
    assert "Only they or root" in machine.refusal("release", ids[0], **user(BOB))
    assert machine.output("release", ids[0], **user(ALICE)) == f"released {ids[0]}"


def test_a_job_under_sudo_counts_for_its_caller(machine, user, system_config):
    system_config("[policy]\nmax_gpus_per_user = 2\n")
    machine.hold("-n2", env={"SUDO_UID": ALICE})
    assert not machine.is_free(**user(ALICE))
    assert machine.is_free() and machine.is_free(env={"SUDO_UID": ALICE}, **user(BOB))


def test_a_card_that_fails_under_a_job_can_be_drained_and_resumed(machine):
    job = machine.hold("--pool=1")
    machine.cards([card(0), card(1, error=15)])
    assert machine.output("drain", "1") == "GPU 1 is drained; the work on it runs on"
    job.finish()
    machine.cards(2)
    assert not machine.is_free("--pool=1")
    machine.cards([card(0), card(1, error=15)])
    assert machine.output("resume", "1") == "GPU 1 is back in service"


@pytest.mark.parametrize("text", ["9:05", " 23:59 ", "{year}-01-01", "{year}-01-01t0:00"])
def test_times_as_people_type_them(machine, text):
    typed = text.format(year=time.localtime().tm_year + 1)
    assert "would be drained from" in machine.output("--dry-run", "drain", "0", "--at", typed)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("drain 0 --at soon", "is not a date and time"),
        ("drain 0 --at 2020-01-01", "has passed"),
        ("drain 0 --at 9999-01-01", "more than a year away"),
        ("drain 0 --for 0", "between a second and a year"),
        ("reserve --for 1h --group no-such", "has no group"),
        ("reserve --for 1h --user 1 --group 1", "exclude each other"),
    ],
)
def test_bad_plans_change_nothing(machine, words, message):
    assert message in machine.refusal(*words.split())
    assert machine.is_clean()


def test_only_root_reserves_for_others(machine, user):
    assert "only root" in machine.refusal("reserve", "--for=1h", f"--user={BOB}", **user(ALICE))
