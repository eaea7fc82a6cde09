"""Fair shares, with real users. Timers are set to an hour, so only events can move these queues."""

import json
from pathlib import Path

import pytest
from rig.driver import uuid
from rig.machine import set_intervals
from rig.processes import eventually, kill

from gpuwrap.acquire.blockers import Blockers
from gpuwrap.ledger import records, standings
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.reader import Reader
from gpuwrap.placement.standing import HOUR, Member, Standing, Standings
from gpuwrap.placement.usage import NODE

ANN, BEN, CAT = 4321, 4322, 4323


@pytest.fixture(autouse=True)
def no_timers(machine):
    set_intervals(machine, RECHECK=3600, NEIGHBOUR_CHECK=3600)


def has_had(machine, uid, hours):
    """Give a user an earlier use. Call this while a job runs."""
    since = max(lease["since"] for lease in machine.leases().values())
    stored = Standings(since, {Member(NODE, uid): Standing(use=int(hours * HOUR))})
    (machine.state / "standings.json").write_bytes(standings.encode(stored))


def seconds_of(machine, uid):
    with Folder(str(machine.state), create=False) as folder:
        return standings.read(folder).of(Member(NODE, uid)).use / 10**9


def queued_users(machine):
    return [each["uid"] for each in machine.status()["queue"]]


def test_a_freed_card_does_not_go_back_to_the_user_who_holds_the_rest(machine, user):
    held = [machine.hold(**user(ANN)) for _ in range(4)]
    more = machine.queue(**user(ANN))
    other = machine.queue(**user(BEN))
    assert queued_users(machine) == [BEN, ANN]
    assert "fair share: its user holds 4 GPUs" in machine.status()["queue"][1]["why"]
    held[2].finish()
    assert other.line() == uuid(2) and machine.still_waits(more)
    held[0].finish()
    assert more.line() == uuid(0)


def test_a_single_job_goes_after_the_next_of_a_sweep(one_card, user):
    holder = one_card.hold()
    first, *rest = (one_card.queue(**user(ANN)) for _ in range(4))
    single = one_card.queue(**user(BEN))
    assert queued_users(one_card) == [ANN, BEN, ANN, ANN, ANN]
    for ending, following in (holder, first), (first, single), (single, rest[0]):
        ending.finish()
        assert following.line() == uuid(0)


def test_a_job_that_has_ended_still_counts(one_card, user):
    earlier = one_card.hold(**user(ANN))
    holder = one_card.queue()
    earlier.finish()
    holder.line()
    assert seconds_of(one_card, ANN) > 0
    has_had(one_card, ANN, hours=50)
    heavy, light = one_card.queue(**user(ANN)), one_card.queue(**user(BEN))
    ahead, behind = one_card.status()["queue"]
    assert [round(each["recent_use_gpu_seconds"] / 3600) for each in (ahead, behind)] == [0, 50]
    assert "fair share: its user has lately had" in behind["why"] and "fair" not in ahead["why"]
    holder.finish()
    assert light.line() == uuid(0) and one_card.still_waits(heavy)


def test_a_waiter_that_is_overtaken_says_why(one_card, user):
    one_card.hold(**user(ANN))
    one_card.queue(**user(ANN))
    one_card.queue(**user(BEN))
    with Folder(str(one_card.state), create=False) as folder:
        snapshot = Reader(folder).read()
    light, overtaken = snapshot.queue
    assert "fair share: you hold 1 GPU" in Blockers(snapshot, overtaken, []).describe()
    assert "fair share" not in Blockers(snapshot, light, []).describe()


def test_running_past_a_stated_time_costs_more(machine, user):
    honest = machine.hold("--time=1h", **user(ANN))
    liar = machine.hold("--time=0.01s", **user(BEN))
    machine.run("--timeout=3", "-n4", "exec", "true")
    assert liar.finish() == honest.finish() == 0
    eventually(machine.is_clean)
    assert seconds_of(machine, BEN) > seconds_of(machine, ANN) > 3


def test_a_user_who_is_overdue_is_told_why_a_time_does_not_help(machine, user):
    machine.hold("--pool=0", "--time=1h")
    machine.hold("--pool=3", "--time=0.01s", **user(BEN))
    machine.queue("--pool=0,1,2", "-n3", **user(ANN))
    refusal = machine.refusal("--no-wait", "--time=2s", "exec", "true", status=75, **user(BEN))
    assert "another job of its user's is overdue" in refusal
    assert machine.is_free("--time=2s", **user(CAT))


def test_a_grant_that_reorders_the_queue_wakes_whoever_can_now_start(machine, user):
    """Ann's large job claims the idle cards only until her first job has started."""
    machine.cards(5)
    machine.hold("--pool=0", "--time=1h")
    holder = machine.hold("--pool=3,4", "-n2")
    first = machine.queue("--pool=3,4", "-n2", **user(ANN))
    machine.queue("--pool=0,1,2", "-n3", **user(ANN))
    has_had(machine, BEN, hours=0.2)
    small = machine.queue("--pool=1,2", **user(BEN))
    assert queued_users(machine) == [ANN, ANN, BEN]
    holder.finish()
    assert first.line() and small.line() == uuid(1)


def test_whoever_has_come_to_be_first_notices_an_end_that_no_keeper_reports(one_card, user):
    holder = one_card.hold()
    first, second, _ = (one_card.queue(**user(ANN)) for _ in range(3))
    has_had(one_card, BEN, hours=1)
    other = one_card.queue(**user(BEN))
    assert queued_users(one_card) == [ANN, ANN, ANN, BEN]
    holder.finish()
    first.line()
    assert queued_users(one_card) == [BEN, ANN, ANN]
    eventually(lambda: not list(one_card.state.glob("*.ended")))
    eventually(lambda: "poll" in Path(f"/proc/{other.pid}/wchan").read_text())
    kill(one_card.keeper(), first.pid)
    assert second.line() == uuid(0)


def test_the_calls_inside_a_lease_cost_nothing_more(machine, user):
    outer = machine.start("-n2", "exec", "sh", "-c", "echo $GPUWRAP_LEASE; read line")
    inner = machine.hold(env={"GPUWRAP_LEASE": outer.line()})
    (granted,) = (each["since"] for each in machine.leases().values() if not each["within"])
    inner.finish()
    stored = eventually(lambda: next(machine.state.glob("standings.json"), None))
    held_for = (json.loads(stored.read_text())["clock"] - granted) / 10**9
    assert seconds_of(machine, 0) == pytest.approx(2 * held_for, rel=0.001)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 9999,
        '{"clock": -1}',
        '{"clock": 1, "members": [[{"scope": "", "user": 4321}, {"use": 1e400}]]}',
        json.dumps(
            {"clock": 2**63 - 1, "members": [[{"scope": "", "user": 0}, {"use": 2**63 - 1}]]}
        ),
    ],
    ids=["empty", "deep", "negative", "infinite", "largest"],
)
def test_damaged_standings_stop_nothing_and_are_replaced(one_card, user, text):
    holder = one_card.hold(**user(CAT))
    first, second = one_card.queue(**user(ANN)), one_card.queue(**user(BEN))
    (one_card.state / "standings.json").write_text(text)
    assert queued_users(one_card) == [ANN, BEN]
    for ending, following in (holder, first), (first, second):
        ending.finish()
        assert following.line() == uuid(0)
    assert seconds_of(one_card, ANN) > 0


def test_the_standings_keep_only_the_latest_users(tmp_path):
    count = standings.MOST_MEMBERS
    members = {Member(NODE, uid): Standing(2**70, uid, uid) for uid in range(count + 9)}
    (tmp_path / "standings.json").write_bytes(standings.encode(Standings(1, members)))
    with Folder(str(tmp_path), create=False) as folder:
        assert {each.user for each in standings.read(folder).members} == set(range(9, count + 9))


def test_a_waiter_reads_again_only_those_ahead_and_those_that_have_changed(one_card, user):
    one_card.hold()
    for uid in ANN, ANN, ANN, BEN, BEN:
        one_card.queue(**user(uid))
    with Folder(str(one_card.state), create=False) as folder:
        reader = Reader(folder)
        queue = reader.read().queue
        ids = [each.id for each in queue]

        def is_spared():
            snapshot = reader.read(up_to=ids[1])
            return [each.id for each in snapshot.queue] == ids[:2] and len(snapshot.unread) == 3

        eventually(is_spared)  # Once they all sleep, and so leave their records alone.
        urgent = queue[-1]._replace(need=queue[-1].need._replace(priority=2))
        (one_card.state / urgent.file).write_bytes(records.encode(urgent))
        assert [each.id for each in reader.read(up_to=ids[1]).queue] == [urgent.id, ids[1]]


def test_a_raised_quota_lets_new_launches_start_at_once(machine, user, system_config):
    system_config("[policy]\nmax_gpus_per_user = 1\n")
    machine.hold(**user(ANN))
    machine.queue(**user(ANN))
    system_config("[policy]\nmax_gpus_per_user = 3\n")
    assert machine.is_free(**user(ANN))


@pytest.mark.parametrize("raised", ["[policy]\nmax_gpus_per_user = 2\n", ""])
def test_a_waiter_starts_once_its_quota_is_raised(machine, user, system_config, raised):
    set_intervals(machine, RECHECK=0.2)
    system_config("[policy]\nmax_gpus_per_user = 1\n")
    machine.hold(**user(ANN))
    waiter = machine.queue(**user(ANN))
    system_config(raised)
    assert waiter.line() == uuid(1)


def test_a_quota_that_is_lowered_below_a_waiters_size_does_not_strand_it(machine, system_config):
    system_config("[policy]\nmax_gpus_per_user = 4\n")
    holder = machine.hold("-n4")
    waiter = machine.queue("-n2")
    system_config("[policy]\nmax_gpus_per_user = 1\n")
    holder.finish()
    assert waiter.line().count("GPU-") == 2
