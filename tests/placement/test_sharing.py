"""A project's containers overlap only where they must, and stated shares stay exact."""

import random
from collections import Counter
from itertools import combinations, pairwise, product

import pytest

from gpuwrap.placement.sharing import arrange
from gpuwrap.settings.request import WHOLE, Part, total

CARDS = "abcd"
POOL = dict.fromkeys(CARDS, WHOLE)


def part(count=1, share=1.0, cards=CARDS):
    return Part(count, count, dict.fromkeys(cards, round(share * 100) * WHOLE // 100))


def can_fit(parts, held):
    """By trying every assignment."""
    choices = [combinations(each.shares.items(), each.least) for each in parts]
    return any(
        max(total([*held, *map(dict, chosen)]).values(), default=0) <= WHOLE
        for chosen in product(*choices)
    )


def is_share(cards):
    return min(cards.values()) < WHOLE


@pytest.mark.parametrize("seed", range(3))
def test_only_shares_that_cannot_fit_are_refused_and_nothing_is_overbooked(seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(300):
        parts = []
        for _ in range(rng.randint(1, 5)):
            cards = rng.sample(CARDS, rng.choice([1, 1, 2, 4]))
            count = rng.randint(1, min(len(cards), 2))
            parts.append(part(count, rng.choice([1, 1, 0.3, 0.6, 0.7]), cards))
        held = {
            f"on {card}": part(1, rng.choice([1, 0.5]), card).shares for card in "ab"[: seed % 3]
        }
        found = arrange(parts, held, POOL, ())
        shares = [each for each in parts if is_share(each.shares)]
        assert bool(found) == can_fit(shares, list(filter(is_share, held.values())))
        if not found:
            outcomes["refused"] += 1
            continue
        outcomes["shared" if found.overfull else "apart"] += 1
        assert bool(found.overfull) != can_fit(parts, list(held.values()))
        for at, cards in found.pinned.items():
            assert parts[at].is_met_by(cards)
        # What the queue grants covers all that the project then has on those cards.
        overlapped = [held[lease_id] for lease_id in found.overlaps]
        loads = total([*found.pinned.values(), *overlapped])
        for card in total(found.pinned.values()):
            assert found.parts[-1].shares[card] == min(loads[card], WHOLE)
        assert can_fit(found.parts, [held[each] for each in held if each not in found.overlaps])
    assert min(outcomes[each] for each in ("refused", "shared", "apart")) >= 10, outcomes


def test_services_are_spread_evenly_and_not_onto_a_drained_card():
    found = arrange([part()] * 6, {}, POOL, ["d"])
    assert Counter(card for cards in found.pinned.values() for card in cards) == dict.fromkeys(
        "abc", 2
    )


def test_a_service_that_need_not_share_keeps_its_choice():
    found = arrange([part(cards="a"), part(cards="a"), part()], {}, POOL, ())
    assert found.pinned.keys() == {0, 1} and found.parts[0].shares.keys() >= set("bcd")


@pytest.mark.parametrize("seed", range(10))
def test_shares_that_fill_the_pool_exactly_fit(seed):
    rng, hundredths = random.Random(seed), []
    for _ in CARDS:
        cuts = [0, *sorted(rng.sample(range(10, 91), 3)), 100]
        hundredths += [high - low for low, high in pairwise(cuts)]
    rng.shuffle(hundredths)
    found = arrange([part(share=each / 100) for each in hundredths], {}, POOL, ())
    assert found and not found.overfull
