"""Under `gpuwrap exec`, a container uses the cards of the job that starts it.

The container's lease *borrows* the job's cards. It never waits for anything else in the job, and it
keeps the cards if it outlives the job.
"""

from typing import Any

from gpuwrap.acquire.want import Want, from_settings
from gpuwrap.console import quoted
from gpuwrap.gpus import probe, vendors, visibility
from gpuwrap.gpus.device import Device, Node, labels
from gpuwrap.ledger import folder
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.phrases import gpus
from gpuwrap.runtimes import wishes
from gpuwrap.runtimes.launch import Launch
from gpuwrap.runtimes.spec import GpuSpec
from gpuwrap.settings.request import Criteria, Request
from gpuwrap.settings.values import PoolChoice, Settings


def want(launch: Launch[Any], spec: GpuSpec, settings: Settings) -> tuple[Want, tuple[str, ...]]:
    """Turn what a launch asks for into a part of the job's grant. Also returns any notes."""
    granted = visibility.entries(settings.environment["GPUWRAP_GRANTED"])
    # The job's own request has been met, and may still be in its variables.
    own = settings.request if "GPUWRAP_GPUS" in launch.variables else None
    if (
        launch.joins and granted and not own
    ):  # It gets all that both the job and the container have.
        request, note = Request("the job's grant", size=None, share=None), ""
    else:
        asked = own or wishes.within_grant(spec, settings.environment).request
        request, note = _part(asked or _inherited(launch, granted), granted, settings)
    return inside_grant(from_settings(settings, request)), (note,) if note else ()


def inside_grant(want: Want) -> Want:
    """Make the job's grant the pool. The job's own criteria have been met."""
    if (listed := want.settings.environment.get("GPUWRAP_GRANTED")) is None:
        return want
    remedy = "Ask for them with -n or --pool before `exec`."
    pool = PoolChoice(listed or ",", "the job's grant", source="the job's grant", remedy=remedy)
    return want._replace(
        criteria=Criteria(), settings=want.settings._replace(pool=pool), borrows=True
    )


def _inherited(launch: Launch[Any], granted: list[str]) -> Request:
    """What a line for all cards asks for. The job may have narrowed the list that it passes on."""
    passed = launch.environment if launch.inherits_variables else {}
    for name in (name for vendor in reversed(vendors.every()) for name in vendor.lists):
        text = launch.variables.get(name, passed.get(name, ""))
        names = visibility.entries(text)
        if len(names) not in (0, len(granted)):
            return Request(f"{name}={quoted(text)}", named=tuple(names))
    return Request("all", size=None)


def _part(asked: Request, granted: list[str], settings: Settings) -> tuple[Request, str]:
    """The nearest request that the grant can meet, and a line if that is not what was asked."""
    if asked.size == 0:
        return asked, ""
    if granted and asked.named:
        node = _node(settings.environment)
        cards, cut = visibility.select(granted, node)
        if cut:  # The launch explains it.
            return Request(asked.origin, size=None, share=None), ""
        named = [visibility.select([name], node).devices for name in dict.fromkeys(asked.named)]
        given = _substitute(named, cards, node)
        request = Request(asked.origin, share=None, named=tuple(card.uuid for card in given))
        if [(card,) for card in given] == named:
            return request, ""
        return request, f"{asked.origin} gets GPU {labels(given)}, of those that this job holds"
    wanted = len(asked.named) or asked.size or len(granted)
    request = Request(asked.origin, size=min(wanted, len(granted)), share=None)
    if wanted <= len(granted):
        return request, ""
    return request, (
        f"{asked.origin} gets the {gpus(len(granted))} that this job holds;"
        " for more, use gpuwrap -n COUNT exec"
    )


def _node(variables: dict[str, str]) -> Node:
    """The cached node is enough to choose among the job's cards."""
    return CardCache(folder.locate(variables), variables).load() or probe.discover()


def _substitute(
    named: list[tuple[Device, ...]], cards: tuple[Device, ...], node: Node
) -> tuple[Device, ...]:
    """Replace each named card that the job does not hold with one that it does.

    A script for two cards names 0 and 1, perhaps in separate launches. So each of the node's first
    cards is always replaced with the same granted card.
    """
    first = node.of(cards[0].vendor).devices[: len(cards)]
    absent = [card for card in first if card not in cards]
    standing = dict(zip(absent, [card for card in cards if card not in first], strict=False))
    standing |= {card: card for card in cards}
    given = [standing[card] for each in named for card in each if card in standing]
    return tuple(dict.fromkeys([*given, *cards]))[: len(named)]
