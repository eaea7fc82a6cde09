"""`--memory auto`, with jobs that really use the stand-in driver's cards."""

import json

import pytest
from rig.driver import GIB, card, uuid
from rig.loads import HOLD
from rig.machine import GPUWRAP, SHOW
from rig.processes import eventually

ALICE, BOB = 61001, 61002
AUTO = "--memory", " Auto", "--name=sweep"
TENTH = 4096


def has_been_sampled(machine, job):
    lease = next(each for each in machine.status()["leases"] if each["pid"] == job.pid)
    return lease["peak_memory_bytes"] and lease["mean_utilization_percent"] is not None


def start(machine, mebibytes=TENTH, busy=20, **more):
    return machine.start(*AUTO, "exec", *machine.load.command(mebibytes, busy, HOLD), **more)


def learn(machine, *load, **more):
    first = start(machine, *load, **more)
    first.line()
    eventually(lambda: has_been_sampled(machine, first))
    assert first.finish() == 0
    eventually(lambda: not machine.leases())


def shares(machine):
    return sorted(
        share for each in machine.status()["leases"] for share in each["devices"].values()
    )


def test_the_first_job_is_alone_and_those_that_wait_then_share(one_card):
    first = start(one_card)
    first.line()
    later = [start(one_card).queued() for _ in range(4)]
    eventually(lambda: has_been_sampled(one_card, first))
    assert shares(one_card) == [1] and one_card.still_waits(*later)
    first.finish()
    for job in later[:3]:
        assert "0.3 of a GPU" in job.says("packing may be the cause")
    assert shares(one_card) == [0.3] * 3 and one_card.still_waits(later[3])


@pytest.mark.parametrize(("mebibytes", "busy"), [(TENTH, 95), (9 * TENTH, 20)])
def test_a_kind_that_fills_the_card_stays_alone(one_card, mebibytes, busy):
    learn(one_card, mebibytes, busy)
    start(one_card, mebibytes, busy).line()
    assert shares(one_card) == [1]


def test_jobs_that_crowd_a_card_get_more_of_it_next_time(one_card):
    learn(one_card)
    busier = [start(one_card, TENTH, 100) for _ in range(3)]
    for job in busier:
        job.line()
    (record,) = eventually(lambda: list(one_card.state.glob("*.use")))

    def crowded_for_long():
        usages = json.loads(record.read_text())["usages"].values()
        return sum(each["crowded_ms"] > 0.8 * len(each["parts"]) * 1000 for each in usages) == 3

    eventually(crowded_for_long)
    busier[0].finish()
    eventually(lambda: len(one_card.leases()) == 2)
    for job in busier[1:]:
        job.finish()
    start(one_card).line()
    assert max(shares(one_card)) > 0.4


def test_a_kind_whose_utilization_is_unknown_stays_alone(one_card):
    one_card.cards([card(0, utilisation=None)])
    first = start(one_card)
    first.line()
    eventually(lambda: one_card.status()["leases"][0]["peak_memory_bytes"])
    first.finish()
    start(one_card).line()
    assert shares(one_card) == [1]


def test_only_the_same_name_under_the_option_is_packed_and_gets_no_limit(one_card):
    learn(one_card)
    for options in AUTO[2:], (*AUTO, "--name=other"), (*AUTO, "-n0.7"):
        assert "packing" not in one_card.run(*options, "exec", "true").stderr
    packed = one_card.run(*AUTO, "exec", "env")
    assert "packing" in packed.stderr
    assert "FRACTION" not in packed.stdout and "GPUWRAP_SHARE" not in packed.stdout


def test_a_larger_peak_raises_the_estimate_while_its_job_runs(one_card):
    learn(one_card)
    large = start(one_card, 5 * TENTH)
    large.line()
    eventually(lambda: f"{20 * GIB}" in (one_card.state / "estimates.json").read_text())
    assert shares(one_card) == [0.3]
    waiter = start(one_card).queued()
    large.finish()
    waiter.line()
    assert shares(one_card) == [0.625]


def test_the_retry_of_a_packed_job_gets_a_whole_card_and_its_siblings_do_not(one_card):
    learn(one_card)
    line = "exec", "sh", "-c", "test -e mended"
    failed = one_card.output(*AUTO, "--detach", *line)
    assert "packing may be the cause" in one_card.run("wait", failed).stderr
    assert "0.3 of a GPU" in one_card.run(*AUTO, "exec", "true").stderr
    (one_card.folder / "mended").touch()
    assert "this retry gets a whole GPU" in one_card.run(*AUTO, *line).stderr
    rows = json.loads(one_card.output("history", "--json"))["leases"]
    assert [row["devices"][uuid(0)] for row in rows] == [1, 0.3, 0.3, 1]


def test_a_packed_job_shares_only_with_its_owner(one_card, user):
    one_card.load.command()  # Build it as root.
    learn(one_card, **user(ALICE))
    packed = start(one_card, **user(ALICE))
    packed.line()
    assert one_card.is_free("-n0.1", **user(ALICE))
    stranger = one_card.queue("-n0.1", **user(BOB))
    packed.finish()
    assert stranger.line() == uuid(0)
    assert not one_card.is_free(*AUTO, **user(ALICE))


def test_a_packed_container_can_be_restarted(one_card, docker):
    load = one_card.load
    line = docker.launch("-d", "--name=box", *load.mount(docker))
    one_card.output(*AUTO, *line, *load.command(TENTH, 20, 2.5))
    one_card.output("wait", "--name=sweep")
    docker("rm", "box")
    assert "0.3 of a GPU" in one_card.run(*AUTO, *line, "sleep", "600").stderr
    one_card.output("--timeout=30", "docker", "restart", "-t0", "box")
    assert eventually(lambda: shares(one_card) == [0.3])


@pytest.mark.parametrize("damage", ["", "[]", '{"x": 1', '{"00000000": {"peaks": "x"}}'])
def test_damaged_estimates_give_whole_cards(one_card, damage):
    one_card.output("exec", "true")
    (one_card.state / "estimates.json").write_text(damage)
    assert one_card.output(*AUTO, "exec", *SHOW) == uuid(0)


def test_calls_inside_a_packed_job_divide_it_as_they_would_a_whole_card(one_card):
    learn(one_card)
    for inner in "-n1", "--memory=30G":
        packed = one_card.run(*AUTO, "exec", GPUWRAP, inner, "exec", "env")
        assert packed.returncode == 0 and "0.3 of a GPU" in packed.stderr
        assert "FRACTION" not in packed.stdout
