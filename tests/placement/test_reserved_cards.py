"""How reservations combine with the quota, with claims, and with an earlier release's waiters."""

import pytest

from gpuwrap.placement.need import Candidate, LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.settings.request import WHOLE

ANN, BOB = 1, 2
HOUR = 3600 * 10**9


def job(cards, user=ANN, **more):
    return LeaseSummary(f"job {cards}", dict.fromkeys(cards, WHOLE), user=user, **more)


def reservation(cards):
    return job(cards, reserved=True, due=100 * HOUR)._replace(id="reservation")


def waiter(name, count=1, cards="abcd", user=ANN, **more):
    return WaiterSummary(name, Need(count, count, tuple(map(Candidate, cards)), **more), user)


def grants(leases, queue, drained=()):
    found = Plan(leases, queue, {}, drained, now=HOUR).grants
    return {name: "".join(sorted(lease.cards)) for name, lease in found.items()}


def test_batch_jobs_at_the_quota_do_not_keep_a_service_off_its_reserved_card():
    queue = [waiter("batch", cards="cd", quota=2), waiter("service", quota=2)]
    assert grants([reservation("a"), job("c")], queue) == {"service": "a"}


def test_a_larger_job_at_the_quota_keeps_the_reserved_card_that_it_needs():
    queue = [waiter("large", 2, quota=2), waiter("small", quota=2)]
    assert grants([reservation("a"), job("c")], queue) == {}


def test_a_reserved_card_does_not_let_a_job_take_others_past_a_waiter_at_the_quota():
    queue = [waiter("large", 2, "bcd", quota=3), waiter("later", 2, quota=3)]
    assert grants([reservation("a"), job("c")], queue) == {}


@pytest.mark.parametrize("group", [None, 7])
def test_a_drained_reserved_card_does_not_lift_the_quota(group):
    leases = [reservation("a")._replace(for_group=group), job("b"), job("c")]
    queue = [waiter("third", quota=2)._replace(groups=(7,))]
    assert grants(leases, queue, drained="a") == {}
    assert grants(leases, queue) == {"third": "a"}


def test_an_outsider_ahead_does_not_leave_the_holders_large_job_to_starve():
    leases = [reservation("ab"), job("a", passed={"large": 2}), job("cd", user=3)]
    leases[2] = leases[2]._replace(passed={"outsider": 1})
    queue = [waiter("outsider", user=BOB), waiter("large", 2, "ab"), waiter("small")]
    assert grants(leases, queue) == {}
    assert grants(leases, [queue[0], queue[2]]) == {"small": "b"}


def test_a_waiter_of_an_earlier_release_keeps_the_reservation_that_confines_it():
    leases = [reservation("ab"), job("a", within=("reservation",))]
    old = waiter("old", 2, "ab", within=("reservation",))
    assert grants(leases, [old, waiter("new", 3)]) == {}
    assert grants(leases, [old, waiter("new", 2)]) == {"new": "cd"}
