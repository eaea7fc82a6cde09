"""From samples to a job's figures and traces, with a clock of the test's own."""

import time

import pytest

from gpuwrap.ledger import measurements
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.measurements import CardFile, Usage
from gpuwrap.ledger.records import Caller, Lease
from gpuwrap.ledger.sampling.portions import Portion
from gpuwrap.ledger.sampling.totals import add_to_usage
from gpuwrap.settings.request import WHOLE
from gpuwrap.system.processes import Process, this_boot

SECOND = 10**9
BUSY, IDLE, UNKNOWN = Portion(900, 100, 300), Portion(300, 0, 100), Portion()


@pytest.fixture
def figures(tmp_path):
    """A function from the samples of a run that ends now, by their second, to its figures."""

    def measure(samples, seconds):
        since = time.time_ns() - seconds * SECOND
        caller = Caller("0" * 16, 0, "train", this_boot(), Process.current())
        lease = Lease(caller, {"GPU-a": WHOLE}, within=(), turn=0, since=since, container=None)
        usage = Usage(sampled=since)
        for second, portion in samples.items():
            usage = add_to_usage(usage, portion, since, since + second * SECOND)
        with Folder(str(tmp_path / "state"), create=True) as folder:
            measurements.save(folder, "GPU-a", CardFile(usages={lease.id: usage}))
            return measurements.of_lease(folder, lease)

    return measure


def test_a_sample_counts_for_the_time_since_the_last(figures):
    found = figures({1: BUSY, 2: BUSY, 7: IDLE, 10: IDLE}, 10)
    assert (found.peak_memory, found.utilization) == (900, 20)
    assert found.energy == pytest.approx(1400, rel=0.5) and found.energy >= 1400
    assert (found.memory_trace, found.utilization_trace) == ("9933333333", "9900000000")


def test_a_long_run_has_a_short_trace(figures):
    found = figures({t: BUSY if t <= 4096 else IDLE for t in range(4, 8193, 4)}, 8192)
    assert found.utilization == 50 and found.utilization_trace == "9" * 32 + "0" * 32


def test_a_gap_shows_in_the_trace_and_is_not_counted(figures):
    found = figures({10: BUSY, 30: BUSY}, 30)
    assert found.utilization == 100 and found.utilization_trace == "9" * 10 + "?" * 5 + "9" * 15


def test_a_run_that_was_mostly_not_sampled_has_only_a_peak(figures):
    found = figures({1: BUSY, 2: BUSY}, 3600)
    assert (found.peak_memory, found.utilization, found.energy) == (900, None, None)
    assert found.memory_trace.startswith("9??") and len(found.memory_trace) <= 64


def test_zero_counts_only_if_no_sample_left_it_open(figures):
    nothing = Portion(0, 0, 50)
    assert figures({9: nothing, 10: nothing}, 10)[:2] == (0, 0)
    assert figures({9: nothing, 10: UNKNOWN}, 10)[:2] == (None, None)
