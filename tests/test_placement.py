"""Placement's promises, on generated ledgers."""

from hypothesis import given
from hypothesis import strategies as st

from gpuwrap.placement import queue
from gpuwrap.placement.need import Candidate, Held, Need
from gpuwrap.placement.queue import next_turn
from gpuwrap.request import WHOLE

CARDS = st.lists(st.sampled_from("abcdef"), min_size=1, unique=True).map(tuple)
NEEDS = CARDS.flatmap(
    lambda pool: st.integers(1, len(pool)).map(lambda n: Need(n, n, tuple(map(Candidate, pool))))
)


def plan(leases, waiters):
    return queue.plan(
        [Held(key, dict.fromkeys(cards, WHOLE)) for key, cards in leases], waiters, {}
    )


@given(CARDS, st.lists(NEEDS))
def test_grants_are_whole_exclusive_and_inside_the_pool(held, needs):
    grants = plan([("lease", held)], [(str(i), need) for i, need in enumerate(needs)])
    taken = [*held, *(card for cards in grants.values() for card in cards)]
    assert len(taken) == len(set(taken))
    for key, cards in grants.items():
        assert len(cards) == needs[int(key)].least
        assert set(cards) <= set(needs[int(key)].uuids)


@given(CARDS, st.lists(NEEDS))
def test_a_free_card_goes_to_a_later_waiter_only_if_no_earlier_one_could_use_it(held, needs):
    grants = plan([("lease", held)], [(str(i), need) for i, need in enumerate(needs)])
    unserved = set()
    for index, need in enumerate(needs):
        if cards := grants.get(str(index)):
            assert unserved.isdisjoint(cards)
        else:
            unserved |= set(need.uuids)


@given(CARDS, NEEDS)
def test_the_first_waiter_is_served_whenever_enough_cards_are_free(held, need):
    enough = len(set(need.uuids) - set(held)) >= need.least
    assert bool(plan([("lease", held)], [("first", need)])) == enough


def test_a_newcomer_goes_after_the_next_of_a_long_line():
    line = list(range(8, 508))
    assert next_turn(served=[7], waiting=line, own=[]) == 8
    assert next_turn(served=[7], waiting=line, own=line) == 508
    assert next_turn(served=[1], waiting=line, own=[]) == 8
