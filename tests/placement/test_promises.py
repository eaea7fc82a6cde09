"""Placement's promises, through seeded histories of arrivals and exits."""

from collections import Counter
from random import Random

import pytest
from rig.history import History
from rig.needs import CARDS, any_need, need

from gpuwrap.settings.request import WHOLE
from gpuwrap.settings.units import GIB

QUOTA = 3
MINUTE = 60 * 10**9

seeds = pytest.mark.parametrize("seed", range(10))


def moments(seed, steps=300):
    """One history after each event. Waiters wake in any order, and some give up."""
    random, history = Random(seed), History()
    for _ in range(steps):
        event = random.choices(["arrive", "start", "end", "leave", "stranger"], [6, 12, 6, 1, 1])[0]
        if event == "arrive":
            asked = any_need(random)._replace(time=random.choice([None, 5, 30]))
            history.arrive(asked, user=random.randrange(3))
        elif event == "start" and (grants := history.plan()):
            history.start(random.choice(list(grants)))
        elif event == "end" and history.running:
            history.end(random.choice(list(history.running)))
        elif event == "leave" and history.waiting:
            history.waiting.remove(random.choice(history.waiting))
        elif event == "stranger":
            history.loads = {} if history.loads else {random.choice(CARDS).uuid: GIB}
        history.now += 1
        yield history


@seeds
def test_capacity_is_never_exceeded_and_grants_are_what_was_asked(seed):
    for history in moments(seed):
        grants = history.plan()
        for card in CARDS:
            shares = [cards.get(card.uuid) for cards in (history.running | grants).values()]
            shares = list(filter(None, shares))
            assert sum(shares) <= WHOLE and (card.shareable or len(shares) <= 1)
        for job, cards in grants.items():
            assert job.need.least <= len(cards) <= job.need.most
            assert cards.items() <= {(each.uuid, each.share) for each in job.need.candidates}
            assert cards.keys().isdisjoint(history.loads)


@seeds
def test_no_card_idles_for_a_waiter_unless_an_earlier_one_has_claimed_it(seed):
    for history in moments(seed):
        plan = history.whole_plan()
        room = {card.uuid: WHOLE - history.used(card.uuid) for card in CARDS}
        room |= dict.fromkeys(history.loads, 0)
        blocked = set()
        for job in history.queue:
            free = [each for each in job.need.candidates if each.share <= room[each.uuid]]
            if not blocked:
                entitled = min(len(free), job.need.most) if len(free) >= job.need.least else 0
                assert len(plan.cards(job.id)) == entitled
            elif len(free) >= job.need.least and not plan.cards(job.id):
                assert plan.kept_from[job.id].waiter.id in blocked
            blocked |= set() if plan.cards(job.id) else {job.id}
            for card, share in plan.cards(job.id).items():
                room[card] -= share


@seeds
def test_every_request_is_served_although_new_ones_never_stop(seed):
    *_, history = moments(seed, steps=100)
    random, history.loads = Random(seed), {}
    watched = {*history.waiting, history.arrive(need("all"))}
    for _ in range(60 + 30 * len(watched)):  # A user's recent use first has to be waited out.
        while len(set(history.waiting) - watched) < 4:
            # Their times are as wrong as can be.
            asked = any_need(random)._replace(time=random.choice([None, 1, 10**6 * MINUTE]))
            history.arrive(asked, user=random.randrange(6))
        history.now += MINUTE
        history.settle()
        history.end_oldest()
        if watched.isdisjoint(history.waiting):
            return
    pytest.fail(f"starved: {watched.intersection(history.waiting)}")


def administered(seed):
    """A history that also has nested calls, reservations, drains, and a quota for user 0."""
    random = Random(-seed)
    for history in moments(seed):
        event = random.choices(["nest", "reserve", "drain", None], [3, 1, 1, 10])[0]
        jobs = [job for job in history.running if job not in history.reservations]
        if event == "nest" and jobs:
            parent = random.choice(jobs)
            history.arrive(any_need(random, history.held(parent)), parent.user)
        elif event == "reserve":
            history.reservations.add(history.arrive(need("1")._replace(reserves=True), user=1))
        elif event == "drain":
            history.drained = {card.uuid for card in random.sample(CARDS, random.randint(0, 2))}
        history.waiting = [
            job._replace(need=job.need._replace(quota=QUOTA)) if job.user == 0 else job
            for job in history.waiting
        ]
        yield history


@seeds
def test_nested_calls_stay_within_their_lease_even_after_it_ends(seed):
    for history in administered(seed):
        capacities = {job.id: cards for job, cards in history.running.items()}
        used = Counter()
        for job, cards in (history.running | history.plan()).items():
            if job in history.reservations:
                continue
            parent = next((key for key in job.need.within[::-1] if key in capacities), None)
            for card, share in cards.items():
                used[parent, card] += share
                assert used[parent, card] <= (capacities[parent][card] if parent else WHOLE)


@seeds
def test_a_reserved_card_goes_to_nobody_else_and_to_no_other_reservation(seed):
    for history in administered(seed):
        reserved = {c for job in history.reservations for c in history.running.get(job, ())}
        for job, cards in history.plan().items():
            if not job.need.within and (job.user != 1 or job.need.reserves):
                assert reserved.isdisjoint(cards)


@seeds
def test_drains_and_quotas_are_kept_and_their_waiters_hold_nothing_back(seed):
    for history in administered(seed):
        grants = history.plan()
        outermost = [job for job in grants if not job.need.within]
        assert all(history.drained.isdisjoint(grants[job]) for job in outermost)
        if any(job.user == 0 for job in outermost):
            own = [
                c for j, c in (history.running | grants).items() if not (j.user or j.need.within)
            ]
            assert sum(sum(cards.values()) for cards in own) <= QUOTA * WHOLE

        assert history.plan(without=history.parked()) == grants


def exits_before(history, job, stream=None):
    """How many jobs end before this one starts, while others may keep arriving."""
    for exits in range(100):
        history.settle()
        if job in history.running:
            return exits
        if stream:
            history.arrive(stream, user=10 + exits)
        history.end_oldest()
    pytest.fail("it never started")


def busy(spec, tasks):
    history = History()
    for _ in range(tasks):
        history.arrive(need(spec))
        history.settle()
    return history


def test_a_single_job_does_not_wait_behind_anothers_500():
    history, task = busy("1", 6), need("1")
    for _ in range(500):
        history.arrive(task)
    assert exits_before(history, history.arrive(task, user=1)) == 1


def test_a_single_job_does_not_wait_behind_500_whose_last_took_other_cards():
    history = busy("p100:1", 50)
    for _ in range(2):
        history.arrive(need("1"))
    history.settle()
    job = history.arrive(need("1"), user=1)
    assert history.queue.index(job) == 0


@pytest.mark.parametrize(("large", "small", "tasks"), [("4", "1", 6), ("1", "0.25", 21)])
def test_a_stream_of_small_requests_starves_no_large_one(large, small, tasks):
    history = busy(small, tasks)
    job = history.arrive(need(large), user=1)
    assert exits_before(history, job, stream=need(small)) <= 3 * tasks


def test_a_newcomer_has_a_run_of_turns_only_until_it_would_hold_as_much():
    history = History()
    history.arrive(need("1"), user=2)
    history.settle()
    history.arrive(need("all"))
    for _ in range(30):
        history.arrive(need("1"))
    for _ in range(15):
        history.settle()
        history.running.popitem()
    for _ in range(8):
        history.arrive(need("1"), user=1)
    assert [job.user for job in history.running].count(0) == 4
    assert [job.user for job in history.queue[:10]] == [1, 1, 1, 1, 0, 1, 0, 1, 0, 1]


def test_a_stream_of_newcomers_does_not_hold_up_a_users_second_job():
    history = busy("all", 1)
    _, second = (history.arrive(need("all"), user=1) for _ in range(2))
    assert exits_before(history, second, stream=need("all")) <= 3


def test_users_with_long_queues_alternate():
    history = History()
    for user in [0] * 9 + [1] * 9 + [2] * 9:
        history.arrive(need("all"), user)
    assert [job.user for job in history.queue] == [0, 1, 2] * 9
