"""The share that a kind's history gives its next job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig.driver import GIB

from gpuwrap.placement.estimate import Estimate
from gpuwrap.settings.request import WHOLE

CARD = 40 * GIB


def after(*jobs):
    estimate = Estimate()
    for gibibytes, busy in jobs:
        estimate = estimate.with_success(gibibytes * GIB, busy)
    return estimate


@pytest.mark.parametrize(
    ("jobs", "share"),
    [
        ([], 1),
        ([(4, None)], 1),
        ([(4, 5)], 0.3),
        ([(4, 5)] * 4, 0.2),
        ([(4, 5)] * 12, 0.125),
        ([(4, 20)] * 12, 0.2),
        ([(12, 5)], 0.5),
        ([(4, 5), (12, 5)], 0.375),
        ([(30, 5)], 1),
        ([(4, 91)], 1),
        ([(30, 5), *[(4, 5)] * 32], 0.125),
        ([(1, 1)] * 12, 0.05),
    ],
)
def test_shares(jobs, share):
    assert after(*jobs).share_of(CARD) / WHOLE == share


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 100)), min_size=1, max_size=8))
def test_a_share_covers_every_recent_job(jobs):
    share = after(*jobs).share_of(CARD) / WHOLE
    assert all(share >= gibibytes / 40 and share >= busy / 100 for gibibytes, busy in jobs)


def test_a_job_that_fails_early_does_not_narrow_the_margin():
    crashed = Estimate().with_peak(GIB // 2)
    assert crashed.share_of(CARD) == WHOLE
    assert crashed.with_success(4 * GIB, 5).share_of(CARD) / WHOLE == 0.3


def test_a_growing_job_counts_once_and_is_forgotten_like_any_other():
    estimate = after(*[(4, 5)] * 12)
    for gibibytes in range(5, 21):
        estimate = estimate.with_peak(gibibytes * GIB)
    assert estimate.share_of(CARD) / WHOLE == 0.625
    shares = []
    for _ in range(33):
        estimate = estimate.with_success(4 * GIB, 5)
        shares.append(estimate.share_of(CARD) / WHOLE)
    assert shares == [0.625] * 32 + [0.125]


def test_a_large_job_is_not_forgotten_while_it_runs():
    estimate = after((4, 5))
    for _ in range(100):
        estimate = estimate.with_peak(20 * GIB).with_success(4 * GIB, 5)
        assert estimate.share_of(CARD) / WHOLE == 0.625
