"""Which jobs pass a waiter that cannot start yet. The clock counts in hours where it matters."""

from random import Random

import pytest
from rig.history import History
from rig.needs import CARDS, any_need, need

from gpuwrap.settings.request import WHOLE

HOUR = 3600 * 10**9


def timed(spec, hours=None, cards=CARDS, **more):
    return need(spec, cards)._replace(time=hours and int(hours * HOUR), **more)


def starts(history, asked, user=0):
    """The job, if it starts at once. If not, it leaves the queue again."""
    job = history.arrive(asked, user)
    history.settle()
    if job in history.running:
        return job
    history.waiting.remove(job)
    return None


def with_blocked(holders, waiter, user=0):
    history = History()
    jobs = [starts(history, asked) for asked in holders]
    return history, *jobs, history.arrive(waiter, user)


def test_a_service_and_a_request_for_all_idle_nothing():
    history, _, _ = with_blocked([need("1")], need("all"))
    for _ in range(50):
        history.now += HOUR
        job = starts(history, need("2"))
        del history.running[job]


@pytest.mark.parametrize(("spec", "expected"), [("all", 5 + 5), ("4", 3 + 3), ("3", 2)])
def test_without_times_a_waiter_is_passed_once_or_twice_over(spec, expected):
    history, *_, large = with_blocked([need("1")] * 6, need(spec))
    passers = 0
    while large not in history.running:
        history.end_oldest()
        passers += bool(starts(history, need("1")))
    # A round is over once the waiter would fit but for the jobs that passed it in that round.
    assert passers == expected


def test_a_service_on_another_card_does_not_starve_a_waiter():
    history, service, *_, large = with_blocked([need("1")] * 6, need("5"))
    for _ in range(20):
        del history.running[next(job for job in history.running if job != service)]
        starts(history, need("1"))
        if large in history.running:
            return
    pytest.fail("it never started")


def test_a_passer_that_proves_to_be_a_service_idles_cards_only_for_a_while():
    history, first, _ = with_blocked([need("1")], need("all"))
    second = starts(history, need("1"))
    del history.running[first]
    history.now += 2 * HOUR
    assert starts(history, need("1"))
    del history.running[second]
    history.now += 8 * HOUR
    assert not starts(history, need("1"))
    history.now += 1
    assert starts(history, need("1"))


@pytest.mark.parametrize(("hours", "passes"), [(1.5, True), (2, True), (2.1, False), (None, False)])
@pytest.mark.parametrize("spec", ["1", "0.25", "p100:2"])
def test_with_times_only_a_job_that_ends_in_time_passes(spec, hours, passes):
    history, _, large = with_blocked([timed("1", 2)], need("all"))
    assert bool(starts(history, timed(spec, hours))) == passes
    assert history.expected_start(large) == 1 + 2 * HOUR


def test_a_long_job_takes_a_card_that_the_waiter_will_not_need():
    history, *_ = with_blocked([timed("4", 2)], need("5"))
    assert starts(history, need("1"))
    assert not starts(history, need("1"))


@pytest.mark.parametrize(("hours", "grace"), [(2, HOUR // 12), (0.5, HOUR // 20)])
def test_an_overdue_lease_counts_as_having_no_time_after_a_grace(hours, grace):
    history, _, large = with_blocked([timed("1", hours)], need("all"))
    history.now += int(hours * HOUR) + grace - 1
    assert not starts(history, need("1"))
    history.now += 1
    assert history.expected_start(large) is None
    assert starts(history, need("1"))


def test_a_user_with_an_overdue_job_passes_nobody_on_a_stated_time():
    history = History()
    starts(history, timed("1", 9, CARDS[:1]))
    liar = starts(history, timed("1", 0.1, CARDS[5:]), user=1)
    history.now += HOUR
    history.arrive(need("5", CARDS[:5]))
    short = history.arrive(timed("1", 0.1), user=1)
    assert history.whole_plan().kept_from[short.id].doubts_time
    assert starts(history, timed("1", 0.1), user=2)
    del history.running[liar]
    short = history.arrive(timed("1", 0.1, CARDS[:5]), user=1)
    assert short in history.plan()


def test_a_waiter_for_a_named_card_does_not_cost_the_next_one_its_claim():
    holders = [timed("1", 100, CARDS[:1]), timed("1", 2)]
    history, *_ = with_blocked(holders, need("1", CARDS[:1]))
    history.arrive(need("5"))
    assert not starts(history, timed("1", 3))
    assert starts(history, timed("1", 1))


def test_the_calls_inside_a_lease_backfill_among_themselves():
    history = History()
    parent = history.held(starts(history, need("p100:3")))
    starts(history, need("1", parent=parent)._replace(time=2 * HOUR))
    history.arrive(need("3", parent=parent))
    assert not starts(history, need("1", parent=parent))
    assert starts(history, need("1", parent=parent)._replace(time=HOUR))
    assert starts(history, need("3"))


def test_a_reservation_ends_with_the_last_job_in_it():
    history, reservation, _ = with_blocked([timed("all", 2)], need("all"))
    history.reservations.add(reservation)
    history.waiting = []
    waiter = history.arrive(need("all"), user=2)
    assert history.expected_start(waiter) == 1 + 2 * HOUR
    inside = need("1")
    starts(history, inside._replace(time=5 * HOUR))
    assert history.expected_start(waiter) == 1 + 5 * HOUR
    starts(history, inside)
    assert history.expected_start(waiter) is None


def test_behind_a_reservation_only_a_job_known_to_delay_the_waiter_is_kept_back():
    history, reservation, _ = with_blocked([timed("1", 2)], need("all"), user=2)
    history.reservations.add(reservation)
    history.waiting = []
    history.arrive(need("all"), user=2)
    assert not starts(history, timed("1", 3), user=1)
    assert starts(history, timed("1", 1), user=1)
    assert starts(history, need("1"), user=1)


def test_a_users_own_job_of_lower_priority_does_not_pass():
    history, *_ = with_blocked([need("1")], timed("all", priority=2))
    assert not starts(history, need("1"))
    assert starts(history, need("1"), user=1)
    assert starts(history, timed("1", priority=2))


def test_a_forecast_reaches_as_far_as_the_times_do():
    history, _, first = with_blocked([timed("all", 1)], timed("all", 2))
    second, third = history.arrive(need("all")), history.arrive(timed("1", 9))
    expected = [history.expected_start(job) for job in (first, second, third)]
    assert expected == [1 + HOUR, 1 + 3 * HOUR, None]


@pytest.mark.parametrize("seed", range(20))
def test_where_times_are_true_no_passer_delays_the_first_waiter(seed):
    """Each first waiter starts when it would have, had all those behind it left the queue."""
    random, history, promised = Random(seed), History(), {}
    for history.now in range(1, 400):
        for job in [job for job in history.running if history.held(job).due == history.now]:
            del history.running[job]
        if random.random() < 0.3:
            history.arrive(any_need(random)._replace(time=random.randint(1, 25)))
        history.settle()
        if history.waiting and (first := history.waiting[0]) not in promised:
            promised[first] = alone_start(history, first)
        assert all(history.now < promised[job] for job in history.waiting if job in promised)
    assert len(promised) > 10


def alone_start(history, job):
    def fits(moment):
        leases = [e for e in map(history.held, history.running) if e.due > moment]
        free = [
            card
            for card in job.need.candidates
            if card.share + sum(each.cards.get(card.uuid, 0) for each in leases) <= WHOLE
        ]
        return len(free) >= job.need.least

    return next(filter(fits, range(history.now, history.now + 30)))
