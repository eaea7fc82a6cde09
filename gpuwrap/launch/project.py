"""Divide the lease of a Compose project, which has all its cards, among its containers."""

import time
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.ledger import recovery
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Caller
from gpuwrap.placement.usage import Usage
from gpuwrap.runtimes.container import Container
from gpuwrap.settings import intervals
from gpuwrap.settings.request import Share

_PAUSE = 0.05


class Slot(NamedTuple):
    """The cards that are set aside for one container."""

    cards: dict[str, Share]
    lease: str = ""
    """The project's lease. There is none if the container is only to be created."""


def take(
    ledger: Ledger, slot: Slot, caller: Caller, container: Container | None = None
) -> OwnedLease | None:
    """Move a slot's cards to a lease of their own. None if the project no longer has them."""
    while True:
        with ledger.locked():
            snapshot = ledger.sweep(queue=False)
            if whole := next((e for e in snapshot.leases if e.caller.id == slot.lease), None):
                if any(whole.cards.get(card, 0) < share for card, share in slot.cards.items()):
                    return None
                own = whole._replace(caller=caller, cards=slot.cards, container=container)
                owned = OwnedLease(own, ledger.add(own))
                left = {c: share - slot.cards.get(c, 0) for c, share in whole.cards.items()}
                ledger.rewrite(whole._replace(cards={c: left[c] for c in left if left[c]}))
                if not any(left.values()):
                    ledger.mark_ended(whole)
                    ledger.sweep(queue=False)
                break
        if not snapshot.damage or snapshot.lasting_damage:
            return None
        time.sleep(_PAUSE)  # The project's keeper is about to restore its record.
    ledger.flush(own)
    return owned


def await_replaced(ledger: Ledger, key: str, environment: dict[str, str]) -> None:
    """A lease may be given the cards of containers that are about to go. Wait until they have."""
    deadline = time.monotonic() + intervals.REPLACEMENT
    while True:
        snapshot = ledger.read(queue=False)
        if not (own := next((each for each in snapshot.leases if each.caller.id == key), None)):
            return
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
        recovery.investigate(ledger, [each for each in rivals if each.lacks_keeper], environment)
        time.sleep(_PAUSE)
