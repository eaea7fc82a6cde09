"""A keeper's part in sampling: it sees that each card of its lease has a sampler.

A card's sampler is whoever has its FIFO open. Nothing here asks the driver or waits for a sampler.
"""

import math
import os
import time
from contextlib import suppress

from gpuwrap.errors import Refusal
from gpuwrap.ledger import fifo, files
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Lease
from gpuwrap.settings import intervals
from gpuwrap.system import children

_LONGEST_PAUSE = 300.0


class Samplers:
    def __init__(self, ledger: Ledger, lease: Lease) -> None:
        self._ledger = ledger
        age = max(time.time_ns() - lease.since, 0) / 10**9
        self._first = time.monotonic() + intervals.FIRST_SAMPLE - age
        """A job that ends before this costs no sampler."""
        self._has_begun = False
        self._starts: dict[str, tuple[float, float]] = {}
        """By card, when this keeper last started a sampler, and its pause before the next."""

    @property
    def seconds_until_first(self) -> float:
        return math.inf if self._has_begun else max(self._first - time.monotonic(), 0)

    def ensure(self, lease: Lease) -> None:
        """Start the samplers that are missing. The first time, tell the others of this lease."""
        if time.monotonic() < self._first:
            return
        for card in lease.cards:
            with suppress(Refusal, OSError):  # A job does not depend on being measured.
                if not fifo.has_reader(self._ledger.folder, files.sampler_fifo(card)):
                    self._start(card)
                if not self._has_begun:
                    fifo.wake(self._ledger.folder, files.sampler_fifo(card))
        self._has_begun = True

    def _start(self, card: str) -> None:
        """Fork a sampler, unless another keeper is first. If they keep dying, do so ever later."""
        now = time.monotonic()
        started, pause = self._starts.get(card, (-math.inf, 0))
        if now < started + pause:
            return
        has_lasted = now - started > 2 * _LONGEST_PAUSE
        pause = intervals.KEEPER_RETRY if has_lasted else min(2 * pause, _LONGEST_PAUSE)
        self._starts[card] = now, pause

        folder, name = self._ledger.folder, files.sampler_fifo(card)
        with self._ledger.change(deadline=0):
            if fifo.has_reader(folder, name):
                return
            own_fifo = fifo.create(folder, name)

        def main() -> None:
            from gpuwrap.ledger.sampling import sampler

            sampler.run(folder.path, card, own_fifo)

        try:
            children.detach(main, [own_fifo], "gpuwrap-sampler")
        finally:
            os.close(own_fifo)
