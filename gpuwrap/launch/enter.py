"""A command that enters a running container: `docker exec`, or Apptainer's `exec instance://NAME`.

It can have only cards that the container has, and must be told them as they are numbered in there.
If the container holds a lease, the command's own lease is inside that one.
"""

import math
import os
from typing import Any, NamedTuple

from gpuwrap.acquire.want import Reach, Want
from gpuwrap.console import Console, quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import pool, probe, schedulers, vendors, visibility
from gpuwrap.gpus.device import Device, Node
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.ledger import folder
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.phrases import gpus
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.launch import Box, Launch
from gpuwrap.settings.values import Settings

_ADD_CARDS = "A running container cannot be given more. Make it anew, with --gpus all."


class Entered(NamedTuple):
    name: str
    grant: GrantedCards
    """All the container's cards, as it numbers them. It has the lease's mark, if it holds one."""

    def limit(self, want: Want) -> Want:
        """Confine a want to this container's cards."""
        reach = Reach(quoted(self.name), tuple(card.uuid for card in self.grant.cards))
        return want._replace(reach=reach, enclosing=self.grant.lease or want.enclosing)

    def renumber(self, part: GrantedCards) -> GrantedCards:
        inside = {card.uuid: card.ordinal for card in self.grant.cards}
        return part._replace(cards=tuple(c._replace(ordinal=inside[c.uuid]) for c in part.cards))


def find(launch: Launch[Any], settings: Settings) -> Entered | None:
    """None for an instance that holds no cards. The command is then a launch like any other."""
    if box := launch.box():
        return Entered(box.name, _of_box(box, settings.environment))
    grant = _of_instance(launch, settings)
    return grant and Entered(launch.joins, grant)


def find_if_any(launch: Launch[Any], environment: dict[str, str]) -> Entered | None:
    """Like `find` for `docker exec`. None if the container is a monitor, is down or has no card."""
    try:
        box = launch.box()
    except Unreachable:
        raise
    except Refusal:  # The runtime will say so itself.
        return None
    if not box or box.cards == () or box.is_monitor:
        return None
    if box.cards is None and not _all_cards(_read_node(environment), environment):
        return None  # A privileged container, on a machine with no GPU.
    return Entered(box.name, _of_box(box, environment))


def shares_all(entered: Entered, launch: Launch[Any], want: Want, console: Console) -> bool:
    """Whether a command simply shares all of an instance's cards, and needs no lease."""
    if launch.container():
        return False
    asked, count = want.request, len(entered.grant.cards)
    if asked.named or (asked.size or 0) > count:
        console.note(
            f"the instance {launch.joins} has {gpus(count)}, and what enters it gets the same,"
            f" whatever {asked.origin} asks for"
        )
        return True
    return not (
        want.borrows or want.settings.request or want.criteria.memory or want.criteria.models
    )


def _read_node(environment: dict[str, str]) -> Node:
    return CardCache(folder.locate(environment), environment).load() or probe.discover()


def _all_cards(node: Node, environment: dict[str, str]) -> tuple[Device, ...]:
    """The node's cards or, with no driver, the stand-ins that the caller's variables name."""
    return node.devices or pool.resolve(node, environment, None).devices


def _of_box(box: Box, environment: dict[str, str]) -> GrantedCards:
    node = _read_node(environment)
    if box.cards is None:
        cards, cut = _all_cards(node, environment), ""
    else:
        cards, cut = visibility.select(list(box.cards), node)
    if cut or not cards:
        why = f"its GPU {cut}" if cut else "it was started with no GPU"
        raise Refusal(f"cannot give a GPU to a command in {quoted(box.name)}: {why}", _ADD_CARDS)
    # A scheduler's job may see only some of the node's cards, which a container is not confined to.
    is_confined = not all(vendors.device_files().values()) or bool(schedulers.job(environment))
    if is_confined and box.cards and any(map(str.isdigit, box.cards)):
        raise Refusal(
            f"{quoted(box.name)} numbers its GPUs as the node does, and this job does not"
        )
    has_our_view = (
        box.sees_all
        and not is_confined
        and all(vendors.get(card.vendor).sees_every_card() and not card.parent for card in cards)
    )
    if (
        (box.is_exposed and not has_our_view)
        or (is_confined and box.cards is None)
        or any(c.ordinal is None for c in cards)
    ):
        cards = tuple(card._replace(ordinal=None) for card in cards)
    elif not (box.is_exposed or cannot_hide(cards)):
        in_order = sorted(cards, key=lambda card: card.ordinal or 0)
        cards = tuple(card._replace(ordinal=at) for at, card in enumerate(in_order))
    leases = read_snapshot(folder.locate(environment), queue=False).leases
    is_held = any(lease.mark == box.mark for lease in leases)
    return GrantedCards(cards, vendors=node.vendors, lease=box.mark if is_held else "")


def _of_instance(launch: Launch[Any], settings: Settings) -> GrantedCards | None:
    if not (lease := lease_of(launch, settings.environment)):
        return None
    node = probe.discover() if settings.dry_run else _confirmed(lease, settings.environment)
    seen = {device.uuid: device for device in node.devices}
    if node.vendors and (unseen := [uuid for uuid in lease.cards if uuid not in seen]):
        raise Refusal(
            f"the instance {launch.joins} holds {unseen[0]}, which the driver does not show here",
            "Enter it from the job that started it, or give gpuwrap -n 0 to do without its GPUs.",
        )
    cards = tuple(seen.get(uuid, Device(uuid)) for uuid in lease.cards)
    assert lease.container
    held = GrantedCards(cards, min(lease.cards.values()), node.vendors, lease.caller.id)
    return launch.as_seen_inside(lease.container, held)


def lease_of(launch: Launch[Any], environment: dict[str, str]) -> Lease | None:
    """The lease of the container that the job enters."""
    leases = read_snapshot(folder.locate(environment), queue=False).leases
    same_name = {
        lease.caller.id: container
        for lease in leases
        if (container := lease.container)
        and lease.cards
        and (container.runtime, container.name) == (launch.runtime, launch.joins)
        and lease.caller.uid == os.geteuid()
        and lease.caller.process.in_view
    }
    if not same_name or not (found := launch.find_joined(same_name)):
        return None
    return next(e for e in leases if e.caller.id == found[0])._replace(container=found[1])


def _confirmed(lease: Lease, environment: dict[str, str]) -> Node:
    """Read the node. If the lease's cards are in the cache, ask the driver about only those."""
    cache = CardCache(folder.locate(environment), environment, deadline=math.inf)
    known = cache.load()
    devices = known.devices if known else ()
    held = [device for device in devices if device.uuid in lease.cards]
    return cache.check(known, held if len(held) == len(lease.cards) else devices)
