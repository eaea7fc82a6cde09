"""Look for jobs that compute on cards which have no sampler, since nobody has leased them."""

from gpuwrap.gpus import probe, vendors
from gpuwrap.gpus.device import NO_DRIVER, Device, Node
from gpuwrap.ledger import fifo, files, strangers
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.sampling.leases import Leases


def cards_for(own: Device, node: Node, folder: Folder) -> list[Device]:
    """The cards that the sampler of `own` is to look at. Only a vendor's first sampler has any."""
    cards = [card for card in node.of(own.vendor).devices if not card.fault]
    sampled = [card for card in cards if fifo.has_reader(folder, files.sampler_fifo(card.uuid))]
    if sampled[:1] != [own]:
        return []
    # Without persistence mode, the driver would take seconds to wake each one.
    return [card for card in cards if card not in sampled and card.persistent is not False]


def visitors(cards: list[Device], node: Node, leases: Leases) -> list[tuple[str, str]]:
    """Each lease that computes on one of these cards with no grant, and that card's UUID.

    The driver is asked in a child, so the caller must have no session with it.
    """
    vendor = vendors.get(cards[0].vendor)
    known = node.of(vendor.name)
    uses = probe.ask(lambda progress: vendor.recheck(progress, known, cards) or NO_DRIVER).uses
    leases.refresh()
    found = []
    for stranger in strangers.among(strangers.identify(uses, leases.every), leases.every):
        if lease := strangers.lease_of(stranger, leases.every):
            found.append((lease.id, stranger.card))
    return found
