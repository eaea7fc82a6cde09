"""A request of several parts is granted whole, and only if each part gets what it asks for."""

import random
from itertools import combinations, product

import pytest
from rig.needs import CARDS, NODE, any_need, need

from gpuwrap.gpus.pool import Pool
from gpuwrap.placement.matching import Impossible, Match, combine
from gpuwrap.placement.need import LeaseSummary, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.settings.request import WHOLE, Criteria, Request, total


def project(*needs, cards=CARDS):
    match = Match(Request("it"), Criteria(), Pool(tuple(cards), ""), NODE)
    return combine([match] * len(needs), needs).of_parts(tuple(each.as_part() for each in needs))


def can_fit(needs, taken):
    """By trying every assignment."""
    choices = [combinations(each.candidates, each.least) for each in needs]
    return any(
        max(total([taken, *({c.uuid: c.share for c in own} for own in chosen)]).values()) <= WHOLE
        for chosen in product(*choices)
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_project_is_granted_exactly_if_it_can_fit(seed):
    rng = random.Random(seed)
    for _ in range(100):
        needs = [any_need(rng) for _ in range(rng.randint(1, 3))]
        try:
            whole = project(*needs)
        except Impossible:
            assert not can_fit(needs, {})
            continue
        taken = {card.uuid: rng.choice([WHOLE, WHOLE // 2]) for card in rng.sample(CARDS, 2)}
        grant = Plan([LeaseSummary("held", taken)], [WaiterSummary("me", whole)], {}).grants.get(
            "me"
        )
        assert bool(grant) == can_fit(needs, taken)
        if grant:
            assert all(map(lambda n, cards: n.as_part().is_met_by(cards), needs, grant.parts))
            assert max(total([taken, *grant.parts]).values()) <= WHOLE


def test_shares_that_the_first_choice_would_strand_still_fit():
    needs = [need(share, CARDS[:2]) for share in ("0.4", "0.4", "0.3", "0.3", "0.3", "0.3")]
    grant = Plan([], [WaiterSummary("me", project(*needs))], {}).grants["me"]
    assert grant.cards == {"k0": WHOLE, "k1": WHOLE}


def test_a_project_that_needs_a_services_card_idles_no_other():
    waiting = WaiterSummary("project", project(need("1", CARDS[:1]), need("1")))
    plan = Plan(
        [LeaseSummary("service", {"k0": WHOLE})], [waiting, WaiterSummary("job", need("1"))], {}
    )
    assert list(plan.grants) == ["job"]
