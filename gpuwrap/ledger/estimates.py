"""What `--memory auto` has learnt about each kind of job. Without it, jobs get whole cards."""

import json
import time
from contextlib import suppress
from functools import cached_property

from gpuwrap.ledger import codec, files
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.measurements import Measured
from gpuwrap.ledger.records import Lease
from gpuwrap.placement.estimate import Estimate
from gpuwrap.system.ending import FAILURES, FINISHED, UNKNOWN

_MOST_KINDS = 250
# On a card with no time to spare, a job's utilisation shows only what it got, not what it wanted.
_CROWDED_FACTOR = 1.25
_DECODER = codec.Decoder()


class Estimates:
    """Few launches need these, so they are decoded at their first use."""

    def __init__(self, data: bytes = b"{}") -> None:
        self._data = data
        self._decoded: dict[str, Estimate] = {}

    @cached_property
    def _by_kind(self) -> dict[str, object]:
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self._data), dict):
                return found
        return {}

    def of(self, kind: str) -> Estimate:
        if kind not in self._decoded:
            self._decoded[kind] = Estimate()
            with suppress(codec.Malformed):
                self._decoded[kind] = _DECODER.decode(Estimate, self._by_kind.get(kind))
        return self._decoded[kind]

    def encoded_with(self, kind: str, estimate: Estimate) -> bytes:
        """The file's new content. The kinds that were used last are kept longest."""
        others = [pair for pair in self._by_kind.items() if pair[0] != kind]
        kept = [*others, (kind, codec.to_json(estimate))][-_MOST_KINDS:]
        return json.dumps(dict(kept), separators=(",", ":")).encode()


def read(folder: Folder) -> Estimates:
    with suppress(OSError, ValueError):
        return Estimates(folder.read(files.ESTIMATES, listed=False)[0])
    return Estimates()


def retried(estimate: Estimate, caller: Caller, queued_at: int) -> str:
    """The key of the packed job that this call repeats, if that has failed or may have."""
    if caller.is_retry:
        return caller.retry_key
    keys = caller.retry_key, _key_in_run(caller)
    return next((key for key in keys if estimate.retries.get(key, queued_at) < queued_at), "")


def learnt(estimate: Estimate, lease: Lease, outcome: str, used: Measured) -> Estimate:
    """The estimate once this lease has ended."""
    caller, peak = lease.caller, used.peak_memory
    if lease.is_packed and outcome in FAILURES:
        estimate = estimate.with_retry(caller.retry_key, time.time_ns())._replace(successes=0)
    elif lease.is_packed and outcome == UNKNOWN:
        # Older kernels seldom tell a foreground job's status. Within one run, a repeat is a retry.
        estimate = estimate.with_retry(_key_in_run(caller), time.time_ns())
    if outcome not in (FINISHED, UNKNOWN):
        return estimate.with_peak(peak or 0)
    if not lease.is_packed:
        estimate = estimate.without_retry(retried(estimate, caller, lease.since - lease.waited))
    factor = _CROWDED_FACTOR if used.was_crowded else 1
    utilization = None if used.utilization is None else round(used.utilization * factor)
    # A job that was never seen on its card may have come and gone between two samples.
    return estimate.with_success(peak, utilization) if peak else estimate


def _key_in_run(caller: Caller) -> str:
    return caller.retry_key + caller.pipeline
