"""The order of the queue, and the count of recent use on which it rests."""

from random import Random

import pytest
from rig.history import History
from rig.needs import need

from gpuwrap.placement import fair
from gpuwrap.placement.fair import Ticket
from gpuwrap.placement.need import LeaseSummary
from gpuwrap.placement.standing import HALF_LIFE, HOUR, Member, Standing, Standings
from gpuwrap.placement.usage import NODE
from gpuwrap.settings.request import NORMAL_PRIORITY, WHOLE

SECOND, DAY = 10**9, 24 * HOUR
NOW = 1000 * DAY
ANN, BEN, CAT = 1, 2, 3


def lease(name, user, cards=1, since=NOW, **more):
    held = {f"{name}{index}": WHOLE for index in range(cards)}
    return LeaseSummary(name, held, user=user, since=since, **more)


def having(hours, served=0):
    """Standings in which each user has this many hours of use."""
    members = {Member(NODE, u): Standing(int(h * HOUR), served, served) for u, h in hours.items()}
    return Standings(NOW, members)


def tickets(user, count=1, age=0, priority=NORMAL_PRIORITY):
    return [
        Ticket(f"{user}-{priority}-{at}", user, NOW - age - count + at, priority)
        for at in range(count)
    ]


def users(waiting, standings, leases=()):
    return [int(each[0]) for each in fair.order(waiting, leases, standings)]


def hours_used(leases, until, user=ANN):
    return Standings().at(until, leases).of(Member(NODE, user)).use / HOUR


# Recent use.


def test_use_halves_in_a_week():
    assert having({ANN: 8}).at(NOW + 2 * HALF_LIFE, []).of(Member(NODE, ANN)).use == 2 * HOUR


def test_use_is_the_same_however_often_it_is_counted():
    leases, standings = [lease("a", ANN, 3, due=NOW + 5 * HOUR + 1)], Standings()
    for hour in range(1, 49):
        standings = standings.at(NOW + hour * HOUR, leases)
    use = standings.of(Member(NODE, ANN)).use
    assert use / HOUR == pytest.approx(hours_used(leases, NOW + 2 * DAY))


@pytest.mark.parametrize(
    ("leases", "hours"),
    [
        ([lease("a", ANN, 2)], 2),
        ([lease("a", ANN)._replace(cards={"a0": WHOLE // 4})], 0.25),
        ([lease("a", ANN, 0)], 0),
        ([lease("a", ANN, due=NOW + DAY)], 1),
        ([lease("a", ANN, due=NOW + HOUR // 2)], 2.5),
        ([lease("a", ANN, reserved=True, due=NOW + HOUR // 2)], 0.5),
        ([lease("a", ANN, reserved=True), lease("a", ANN, within=("a",))._replace(id="b")], 1),
        ([lease("a", ANN), lease("a", ANN, within=("a",))._replace(id="b")], 1),
        ([lease("a", ANN, within=("gone",), borrows=True)], 1),
        ([lease("a", ANN, is_of_project=True)._replace(id=name) for name in "ab"], 1),
    ],
)
def test_what_an_hour_costs(leases, hours):
    assert hours_used(leases, NOW + HOUR) == pytest.approx(hours, rel=0.01)


def test_a_clock_that_is_set_back_leaves_nothing_in_the_future():
    standings = having({ANN: 1}, served=NOW).at(NOW - DAY, [lease("a", ANN)])
    assert standings == Standings(NOW - DAY, {(NODE, ANN): (HOUR, NOW - DAY, NOW - DAY)})


# The order.


def test_who_has_had_less_goes_first_until_the_other_has_waited_long_enough():
    standings = having({ANN: 100})
    assert users(tickets(ANN, age=2 * DAY) + tickets(BEN), standings) == [BEN, ANN]
    assert users(tickets(ANN, age=3 * DAY) + tickets(BEN), standings) == [ANN, BEN]


def test_a_running_job_counts():
    waiting, standings = tickets(ANN, age=HOUR) + tickets(BEN), having({})
    leases = [lease("c", CAT, 4), lease("b", BEN)]
    assert users(waiting, standings, [*leases, lease("a", ANN)]) == [ANN, BEN]
    long_running = lease("a", ANN, since=NOW - DAY)
    assert users(waiting, Standings(), [*leases, long_running]) == [BEN, ANN]


@pytest.mark.parametrize("age", [SECOND, HOUR, 30 * DAY])
@pytest.mark.parametrize("run", [SECOND, HOUR])
@pytest.mark.parametrize("earlier_use", [0, 5])
def test_a_single_job_goes_after_at_most_the_next_of_500(age, run, earlier_use):
    history, whole_node = History(), need("all")
    history.now, history.standings = NOW, having({ANN: earlier_use * 2, BEN: earlier_use})
    history.arrive(whole_node, CAT)
    history.settle()
    for _ in range(500):
        history.arrive(whole_node, ANN)
    history.now += age
    single = history.arrive(whole_node, BEN)
    assert history.queue.index(single) <= 1
    for _ in range(2):
        if single not in history.running:
            history.now += run
            history.end_oldest()
            history.settle()
    assert single in history.running


@pytest.mark.parametrize("age", [SECOND, 30 * DAY])
@pytest.mark.parametrize("earlier_use", [0, 5000])
def test_a_freed_card_does_not_go_back_to_the_user_who_holds_seven(age, earlier_use):
    eight = [lease(name, ANN, since=NOW - age) for name in "abcdefgh"]
    standings = having({BEN: earlier_use})._replace(clock=NOW - age).at(NOW, eight, ending={"h"})
    waiting = tickets(ANN, 9, age=age) + tickets(BEN, 9, age=1)
    assert users(waiting, standings, eight[:7])[0] == BEN


def test_a_users_own_small_jobs_do_not_restart_the_wait_of_their_large_one():
    waiting, others = tickets(ANN, age=DAY) + tickets(BEN, age=HOUR), lease("c", CAT, 4)
    for is_out_of_turn, first in (True, ANN), (False, BEN):
        small = lease("a", ANN, is_out_of_turn=is_out_of_turn)
        assert users(waiting, having({}), [others, small])[0] == first


def test_a_job_that_cannot_start_does_not_starve_its_users_next():
    history = History()
    history.now = NOW
    history.drained = {"k0"}
    _, second = history.arrive(need("all"), ANN), history.arrive(need("5"), ANN)
    history.arrive(need("5"), BEN)
    for _ in range(50):
        history.arrive(need("5"), BEN)
    for _ in range(3):
        history.settle()
        if second in history.running:
            return
        history.now += HOUR
        history.end_oldest()
    pytest.fail("it never started")


def test_the_calls_inside_a_lease_neither_wait_for_nor_push_back_those_outside():
    inside = [each._replace(id=f"9{each.id}", within=("a",)) for each in tickets(ANN, 50, DAY)]
    outside = tickets(ANN, 2, age=HOUR) + tickets(BEN, 2)
    leases = [lease("a", ANN), lease("b", BEN)]
    with_inside = [each for each in users(inside + outside, having({}), leases) if each != 9]
    assert with_inside == users(outside, having({}), leases)


def test_a_call_that_a_job_has_inherited_comes_after_the_nodes_queue():
    (inherited,) = (each._replace(within=("a", "ended")) for each in tickets(ANN, age=DAY))
    assert users([inherited, *tickets(BEN)], having({BEN: 99}), [lease("a", ANN)]) == [BEN, ANN]


def any_queue(seed):
    random = Random(seed)
    members = {
        Member(NODE, user): Standing(
            random.choice([0, 1, 30, 900]) * HOUR,
            *sorted(random.choices(range(NOW - DAY, NOW), k=2)),
        )
        for user in range(1, 5)
    }
    leases = [lease(name, random.randint(1, 4), random.randint(1, 4)) for name in "abc"]
    waiting = [
        Ticket(
            f"{user}-{at}", user, random.randrange(NOW - 9 * DAY, NOW + DAY), random.randrange(3)
        )
        for at, user in enumerate(random.choices(range(1, 7), k=20))
    ]
    return waiting, leases[: random.randint(0, 3)], Standings(NOW, members)


@pytest.mark.parametrize("seed", range(50))
def test_priority_orders_a_users_own_jobs_and_gains_nothing_against_others(seed):
    waiting, leases, standings = any_queue(seed)
    ordered = fair.order(waiting, leases, standings)
    by_priority = sorted(waiting, key=lambda each: (-each.priority, each.since))
    for user in "123456":
        expected = [each.id for each in by_priority if each.id[0] == user]
        assert [each for each in ordered if each[0] == user] == expected
    all_normal = [each._replace(priority=NORMAL_PRIORITY) for each in waiting]
    assert users(waiting, standings, leases) == users(all_normal, standings, leases)


@pytest.mark.parametrize("seed", range(50))
def test_every_process_finds_the_same_order_whichever_file_it_reads_first(seed):
    waiting, leases, standings = any_queue(seed)
    expected = fair.order(waiting, leases, standings)
    assert fair.order(waiting[::-1], leases[::-1], standings) == expected
