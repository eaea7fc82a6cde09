"""Reservations, drains, `release` and the administrator's policy."""

import json
import time

import pytest
from rig.driver import card, sliced, uuid
from rig.machine import GPUWRAP, SHOW
from rig.processes import PATIENCE, eventually, kill

ALICE, BOB = 61001, 61002


def reserve(machine, *options, **more):
    return machine.output(*options, "reserve", "--for", "2h", **more).split()[-1]


def edit_reservation(machine, **changes):
    ((path, lease),) = [each for each in machine.leases().items() if each[1]["until"]]
    path.write_text(json.dumps(lease | changes))


def test_reserved_cards_serve_their_user_alone(machine, user):
    reserve(machine, "--pool=1,3", "-n2", **user(ALICE))
    assert machine.output("-n", "1-4", "exec", *SHOW, **user(BOB)) == f"{uuid(0)},{uuid(2)}"
    first, second = (machine.hold(**user(ALICE)) for _ in range(2))
    assert (first.granted, second.granted) == (uuid(1), uuid(3))
    assert machine.output("exec", *SHOW, **user(ALICE)) == uuid(0)
    machine.hold("-n2", **user(BOB))
    other, third = machine.queue(**user(BOB)), machine.queue(**user(ALICE))
    second.finish()
    assert third.line() == uuid(3)
    assert machine.still_waits(other)


def test_a_reservations_id_lets_nobody_else_in(one_card, user):
    key = reserve(one_card, **user(ALICE))
    assert not one_card.is_free(env={"GPUWRAP_LEASE": key}, **user(BOB))


def test_a_waiter_for_reserved_cards_holds_nothing_back(machine, user):
    reserve(machine, **user(ALICE))
    large = machine.start("-n4", "exec", *SHOW, **user(BOB))
    assert f"reserved by uid {ALICE} (1h59m more)" in large.says("more)")
    assert machine.is_free(**user(BOB))
    machine.output("release", **user(ALICE))
    assert large.line().count("GPU-") == 4


def test_expiry_frees_idle_cards_and_never_takes_one_from_running_work(machine, user):
    reserve(machine, "-n2", **user(ALICE))
    job = machine.hold(**user(ALICE))
    idle, busy = (machine.queue(f"--pool={index}", **user(BOB)) for index in (1, 0))
    edit_reservation(machine, until=time.time_ns())
    assert idle.line() == uuid(1)
    assert not machine.is_free("--pool=0") and not busy.has_printed()
    job.finish()
    assert busy.line() == uuid(0)


def test_a_reservation_outlasts_a_reboot(one_card, user):
    reserve(one_card, **user(ALICE))
    one_card.edit_lease(lambda lease: lease["caller"]["boot"].update(id="an earlier boot"))
    assert not one_card.is_free(**user(BOB))
    assert one_card.is_free(**user(ALICE))


def test_reserving_waits_its_turn(one_card, user):
    holder = one_card.hold(**user(BOB))
    one_card.refusal("reserve", "--for=1h", "--no-wait", status=75)
    waiter = one_card.start("reserve", "--for=1h").queued()
    holder.finish()
    assert waiter.line().startswith("reserved GPU 0 until ")


def test_a_second_call_moves_the_end(machine, user):
    key = reserve(machine, **user(ALICE))
    for more in "-n2", "--compute-capability=8.0":
        said = machine.refusal(more, "reserve", "--for=1h", **user(ALICE))
        assert f"already have the reservation {key}" in said
    machine.output("reserve", "--for", " 1 Day", **user(ALICE))
    (lease,) = machine.leases().values()
    assert round((lease["until"] - lease["since"]) / 3600e9) == 24


def test_of_two_waiting_reservations_of_one_user_only_one_is_made(machine, user):
    holder = machine.hold("-n4", **user(BOB))
    waiters = [machine.start("reserve", "--for=1h", **user(ALICE)).queued() for _ in range(2)]
    holder.finish()
    assert sorted(waiter.wait(PATIENCE) for waiter in waiters) == [0, 125]
    assert sum(lease["until"] is not None for lease in machine.leases().values()) == 1
    machine.output("release", **user(ALICE))
    assert machine.is_free("-n4")


def test_a_released_reservation_leaves_running_work_its_card(machine):
    reserve(machine, "-n2")
    job = machine.hold()
    machine.output("release")
    assert machine.output("-n", "1-4", "exec", *SHOW) == ",".join(map(uuid, (1, 2, 3)))
    job.finish()
    assert machine.is_free("-n4")


def test_a_job_may_need_more_than_its_user_has_reserved(machine, user):
    reserve(machine, "--pool=2,3", "-n2", **user(ALICE))
    large = machine.hold("-n3", **user(ALICE))
    assert large.granted == ",".join(map(uuid, (0, 2, 3)))
    assert not machine.is_free("--pool=0,2,3", **user(ALICE))
    assert not machine.is_free("--pool=0,2,3", **user(BOB))
    assert machine.is_free(**user(BOB))


def test_a_job_can_reserve_its_own_cards(machine):
    assert "reserved GPU 0 " in machine.output("exec", GPUWRAP, "reserve", "--for=1h")
    eventually(lambda: len(machine.leases()) == 1)
    assert machine.status()["devices"][0]["state"] == "reserved"


def test_a_reservation_ends_by_the_clock_alone(one_card, user):
    one_card.output("reserve", "--for=2s", **user(ALICE))
    (lease,) = one_card.leases().values()
    assert int(one_card.output("exec", "date", "+%s%N", **user(BOB))) >= lease["until"]


def test_only_its_owner_or_root_releases_a_reservation(one_card, user):
    key = reserve(one_card, **user(ALICE))
    assert "no reservation" in one_card.refusal("release", **user(BOB))
    assert "Only they or root" in one_card.refusal("release", key, **user(BOB))
    assert one_card.output("--dry-run", "release", key) == f"would release {key}"
    assert not one_card.is_free()
    assert one_card.output("release", key[:6].upper()) == f"released {key}"
    assert one_card.is_free()


@pytest.mark.parametrize("trouble", ["another host", "damage"])
def test_release_clears_a_lease_only_if_it_cannot_be_judged(one_card, trouble):
    def move(lease):
        lease["caller"]["boot"] = {"host": "node7", "id": "its boot"}
        lease["caller"]["process"]["view"] = "its boot"

    one_card.hold()
    (record,) = one_card.leases()
    assert "still running" in one_card.refusal("release", record.stem)
    kill(one_card.keeper())
    waiter = one_card.queue()
    one_card.edit_lease(move) if trouble == "another host" else record.write_text("{")
    one_card.output("release", record.stem)
    assert waiter.line() == uuid(0)


def test_a_drained_card_finishes_its_work_and_takes_no_more(machine):
    holder = machine.hold()
    said = machine.output("drain", "0", "--reason", "fan\x1b[2J")
    assert said == "GPU 0 is drained; the work on it runs on"
    holder.finish()
    assert machine.output("-n", "all", "exec", *SHOW) == ",".join(map(uuid, (1, 2, 3)))
    large = machine.start("-n4", "exec", *SHOW)
    large.says("1 GPU drained (fan\\x1b[2J)")
    assert machine.is_free()
    assert machine.output("resume", uuid(0)[:12]) == "GPU 0 is back in service"
    assert large.line().count("GPU-") == 4
    assert machine.output("resume", "0") == "GPU 0 was not drained"
    eventually(machine.is_clean)


def test_draining_lets_those_behind_a_waiter_go(machine):
    machine.hold("--time=1h")
    machine.queue("-n4")
    small = machine.queue()
    machine.output("drain", "3")
    assert small.line() == uuid(1)


def test_a_job_keeps_a_drained_card_for_its_children(one_card):
    children = 'echo "$GPUWRAP_GRANTED"; read line; exec "$@"'
    job = one_card.start("exec", "sh", "-c", children, "sh", *one_card.program, "exec", *SHOW)
    job.line()
    one_card.output("drain", "0")
    job.stdin.close()
    assert job.line() == uuid(0)


def test_a_card_that_has_left_the_machine_can_be_resumed(machine):
    machine.output("drain", "3")
    machine.cards(1)
    machine.output("resume", uuid(3))
    assert machine.is_clean()


@pytest.mark.parametrize("beside", [sliced(0, {0: "7g.40gb"}), card(0), card(0, error=15)])
def test_a_number_drains_all_the_slices_of_that_gpu(machine, beside):
    machine.cards([beside, sliced(1, {0: "3g.20gb", 1: "3g.20gb"})])
    assert machine.output("drain", "1") == "GPU 1:0 is drained\nGPU 1:1 is drained"
    assert machine.output("resume", "1:1") == "GPU 1:1 is back in service"
    assert "out of range" in machine.refusal("drain", "2")


def test_all_means_what_can_be_drained_or_resumed(machine):
    machine.cards([card(0), card(1, error=15), card(2)])
    assert machine.output("resume", "all") == "no GPU is drained"
    assert machine.output("drain", " ALL") == "GPU 0 is drained\nGPU 2 is drained"
    machine.cards(2)
    said = machine.output("resume", "all")
    assert said == f"GPU 0 is back in service\nGPU {uuid(2)} is back in service"
    assert machine.is_clean()


def test_a_drain_outranks_a_reservation(one_card):
    reserve(one_card)
    one_card.output("drain", "0")
    waiter = one_card.queue()
    one_card.output("resume", "0")
    assert waiter.line() == uuid(0)


def test_a_dry_run_changes_nothing(machine):
    assert machine.output("--dry-run", "reserve", "--for=1h") == "would reserve GPU 0"
    assert machine.output("--dry-run", "drain", "1") == "GPU 1 would be drained"
    assert machine.is_clean()
    machine.output("drain", "1")
    assert machine.output("--dry-run", "resume", "1") == "GPU 1 would be back in service"
    assert not machine.is_free("--pool=1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("reserve", "needs --for"),
        ("reserve --for soon", "is not a duration"),
        ("reserve --for 0", "between a second and a year"),
        ("reserve --for 999999d", "between a second and a year"),
        ("reserve 2 --for 1h", "not the id of one reservation"),
        ("-n0 reserve --for 1h", "nothing to reserve"),
        ("-n9 reserve --for 1h", "asks for 9 GPUs"),
        ("release", "no reservation"),
        ("release abcd", "no leases in"),
        ("drain 0,9", "out of range"),
        ("drain", "needs an argument"),
        ("drain 9", "out of range"),
        ("drain ,", "names no GPU"),
        ("drain 1", "does not tell its UUID"),
        ("drain 0 bad fan", "takes one argument"),
        (f"drain 0 --reason {'x' * 501}", "longer than 500"),
        ("resume x", "neither an index"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_changes_nothing(machine, words, message):
    machine.cards([card(0), card(1, error=15)] if words == "drain 1" else 4)
    assert message in machine.refusal(*words.split())
    assert machine.is_clean()


def test_a_user_at_the_quota_waits_and_holds_nothing_back(machine, user, system_config):
    system_config("[policy]\nmax_gpus_per_user = 2\n")
    assert "one user may hold 2 GPUs" in machine.refusal("-n3", "exec", "true", **user(ALICE))
    both = machine.hold("-n", "1-4", **user(ALICE))
    assert both.granted.count("GPU-") == 2
    third = machine.start("exec", *SHOW, **user(ALICE))
    third.says("one user may hold 2 GPUs here")
    assert machine.is_free("-n2", **user(BOB))
    both.finish()
    assert third.line() == uuid(0)


def test_reservations_count_towards_the_quota_once(machine, user, system_config):
    system_config("[policy]\nmax_gpus_per_user = 1\n")
    reserve(machine, **user(ALICE))
    assert not machine.is_free("--pool=2", **user(ALICE))
    assert machine.is_free(**user(ALICE))


def test_shares_count_towards_the_quota_by_their_size(machine, system_config):
    system_config("[policy]\nmax_gpus_per_user = 1\n")
    machine.hold("--pool=0", "-n0.5")
    assert machine.is_free("--pool=1", "-n0.5")
    assert not machine.is_free("--pool=1", "-n0.6")
    assert "one user may hold 1 GPU" in machine.refusal("-n2", "reserve", "--for=1h")


def test_an_empty_list_of_drainers_leaves_only_root(machine, user, system_config):
    system_config("[policy]\ndrainers = []\n")
    assert "only root may" in machine.refusal("drain", "0", **user(ALICE))
    assert machine.output("drain", "0") == "GPU 0 is drained"


def test_the_longest_reservation_counts_from_its_start(machine, system_config):
    system_config('[policy]\nmax_reservation = "3h"\n')
    assert "the longest is 3h00m" in machine.refusal("reserve", "--for=4h")
    reserve(machine)
    edit_reservation(machine, since=time.time_ns() - 7200 * 10**9)
    assert "would last 4h00m in all" in machine.refusal("reserve", "--for=2h")


@pytest.mark.parametrize("drainer", [str(ALICE), f"@{ALICE}"])
def test_who_may_drain(machine, user, system_config, drainer):
    system_config(f'[policy]\ndrainers = ["{drainer}"]\n')
    machine.output("drain", "0", **user(ALICE))
    for verb in "drain", "resume":
        assert f"only root, {drainer} may" in machine.refusal(verb, "0", **user(BOB))
    machine.output("resume", "0")
