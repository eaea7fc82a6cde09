"""The cards that a Compose project sets aside for each container, before Compose creates any."""

from typing import NamedTuple

from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import OldLease, Takeover, Want
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger.folder import despite_deletion
from gpuwrap.ledger.records import Lease
from gpuwrap.settings.request import Share


class Slot(NamedTuple):
    grant: GrantedCards
    """Its lease is held by Compose's process. It has none if the container is only created."""

    @property
    def cards(self) -> dict[str, Share]:
        return dict(zip((card.uuid for card in self.grant.cards), self.grant.shares, strict=True))


def use(slot: Slot, want: Want, waiting: Waiting, *, fits: bool) -> Want:
    """Have the want take over the slot's lease, if that still lives.

    A slot that does not fit the want is given up, since the want could wait for those very cards.
    """
    leases = waiting.ledger.read(queue=False).leases
    lease = next((each for each in leases if each.id == slot.grant.lease), None)
    if lease and fits:
        return want._replace(takeover=Takeover(lease.id, OldLease.IS_WITHDRAWN))
    if lease:
        despite_deletion(lambda: _withdraw(lease, waiting))
    return want


def _withdraw(lease: Lease, waiting: Waiting) -> None:
    with waiting.ledger.change(waiting.deadline) as change:
        change.withdraw(lease)
