"""A lease may be given the cards of containers that are about to go. Wait until those have gone."""

import time

from gpuwrap.acquire.waiting import Waiting
from gpuwrap.errors import Refusal
from gpuwrap.ledger import recovery
from gpuwrap.ledger.records import Lease
from gpuwrap.placement.usage import Usage
from gpuwrap.settings import intervals

_PAUSE = 0.05


def await_gone(own: Lease, waiting: Waiting) -> None:
    deadline = time.monotonic() + intervals.REPLACEMENT
    while True:
        snapshot = waiting.ledger.read(queue=False)
        usage = Usage([lease.summary for lease in snapshot.leases], {}, ())
        inside = usage.scope(own.within)
        if all(usage.used[inside or own.job, c] <= usage.capacity(inside, c) for c in own.cards):
            return
        if time.monotonic() > deadline:
            raise Refusal(
                "this container was given the GPUs of one that it replaces, which still runs",
                "Stop that one, and try again.",
            )
        rivals = [each for each in snapshot.statuses if each.lease.cards.keys() & own.cards.keys()]
        unkept = [each for each in rivals if each.lacks_keeper]
        recovery.investigate(waiting.ledger, unkept, waiting.settings.environment)
        time.sleep(_PAUSE)
