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
