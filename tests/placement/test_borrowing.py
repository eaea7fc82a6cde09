"""The place in the queue of a container that a job starts on its own cards."""

from gpuwrap.placement.need import Candidate, LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.settings.request import WHOLE

JOB = LeaseSummary("job", {"a": WHOLE, "b": WHOLE})
BOTH = Candidate("a"), Candidate("b")


def plan(leases, queue):
    return [list(lease.cards) for lease in Plan(leases, queue, {}).grants.values()]


def borrower(name, count):
    return WaiterSummary(name, Need(count, count, BOTH, within=("job",), borrows=True))


def test_borrowers_never_wait_and_spread_over_the_cards():
    child = LeaseSummary("child", JOB.cards, ("job",))
    grants = plan([JOB, child], [borrower("1", 2), borrower("2", 1), borrower("3", 1)])
    assert grants == [["a", "b"], ["a"], ["b"]]


def test_a_borrower_holds_its_cards_only_once_the_job_has_ended():
    container = LeaseSummary("container", JOB.cards, ("job",), borrows=True)
    assert plan([JOB, container], [WaiterSummary("child", Need(2, 2, BOTH, within=("job",)))])
    assert not plan([container], [WaiterSummary("other", Need(1, 1, BOTH))])


def test_nothing_is_borrowed_from_a_job_that_has_ended():
    assert not plan([LeaseSummary("other", JOB.cards)], [borrower("late", 1)])
