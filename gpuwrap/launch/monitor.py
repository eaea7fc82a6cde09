"""Rewrite a monitor's launch. It sees the cards, but a variable masks them from its programs."""

from gpuwrap.gpus import probe
from gpuwrap.gpus.grant import GrantedCards, monitor_variables
from gpuwrap.runtimes.launch import Launch, Rewritten
from gpuwrap.settings.values import Settings


def rewrite(launch: Launch[Rewritten], settings: Settings) -> Rewritten:
    """Keep its own GPU flags, since only `all` also shows failed cards and MIG's parents.

    A launch that has none gets every working card of one vendor, in the pool or not.
    """
    if not settings.dry_run:
        launch.check_extras()
    if launch.spec.has_gpu_flag or launch.joins:
        return launch.with_variables(monitor_variables())
    node = probe.discover()
    working = [card for card in node.devices if not card.fault]
    cards = tuple(card for card in working if card.vendor == working[0].vendor)
    grant = GrantedCards(cards, vendors=node.vendors, is_monitor=True)
    return launch.rewrite(grant, settings.patterns, settings.cdi)
