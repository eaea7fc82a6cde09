"""Behind the shims of `gpuwrap exec`: a container uses the cards of the job that starts it.

The container's lease *borrows* the job's cards. It never waits for anything else in the job, and it
keeps the cards if it outlives the job.
"""

import os
import re
from typing import Any

from gpuwrap.console import Console, quoted
from gpuwrap.gpus import probe, schedulers, vendors, visibility
from gpuwrap.gpus.device import CUDA_LIST, Device, Node, labels
from gpuwrap.gpus.pool import PoolChoice
from gpuwrap.ledger import folder
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.phrases import gpus
from gpuwrap.runtimes import Action, Command
from gpuwrap.runtimes.launch import Launch
from gpuwrap.settings.request import Request
from gpuwrap.settings.values import Settings
from gpuwrap.system import descendants, processes

_REMEDY = "Ask for them with -n or --pool before `exec`."


def leaves_alone(command: Command, variables: dict[str, str]) -> bool:
    """A job may itself give its cards to a command that gpuwrap cannot rewrite."""
    return command.action == Action.UNSUPPORTED or _is_submitted(variables)


def _is_submitted(variables: dict[str, str]) -> bool:
    """Whether this is a batch job that inherited the shims on PATH, but has its own cards."""
    if not schedulers.job(variables):
        return False
    if not re.fullmatch("[0-9a-f]{16}", lease := variables.get("GPUWRAP_LEASE", "")):
        return bool(variables.get(CUDA_LIST))  # A job with no card has left that empty.
    family = processes.ancestry(os.getpid())
    return descendants.can_tag() and not any(descendants.has_tag(pid, lease) for pid in family)


def apply(job: Launch[Any] | None, chosen: Settings) -> Settings:
    """Make the grant the pool, and turn what the line asks for into a part of it."""
    if (listed := chosen.environment.get("GPUWRAP_GRANTED")) is None:
        return chosen
    granted = visibility.entries(listed)
    # The job's own request and criteria have been met, and may still be in its variables.
    own = chosen.request if job and "GPUWRAP_GPUS" in job.variables else None
    chosen = chosen._replace(
        request=None,
        memory=0,
        models=(),
        capability=None,
        cuda=None,
        pool=PoolChoice(listed or ",", "the job's grant", ("the job's grant", _REMEDY)),
        borrows=True,
    )
    if not job:
        return chosen
    asked = own or job.spec.request or _inherited(job, granted)
    job.spec = job.spec._replace(request=None, for_all="")
    return chosen._replace(request=_part(asked, granted, chosen))


def _inherited(job: Launch[Any], granted: list[str]) -> Request:
    """For a line that asks for all. The job may have narrowed the list that the container gets."""
    passed = job.environment if job.inherits_variables else {}
    for name in (name for vendor in reversed(vendors.every()) for name in vendor.lists):
        text = job.variables.get(name, passed.get(name, ""))
        if len(names := visibility.entries(text)) not in (0, len(granted)):
            return Request(f"{name}={quoted(text)}", named=tuple(names))
    return Request("all", None)


def _part(asked: Request, granted: list[str], chosen: Settings) -> Request:
    console = Console(chosen.verbosity)
    if asked.size == 0:
        return asked
    if granted and (names := asked.named):
        node = _node(chosen.environment)
        cards, cut = visibility.select(granted, node)
        if cut:  # The launch explains it.
            return Request(asked.origin, None, share=None)
        named = [visibility.select([name], node).devices for name in dict.fromkeys(names)]
        given = _substitute(named, cards, node)
        if [(card,) for card in given] != named:
            console.note(f"{asked.origin} gets GPU {labels(given)}, of those that this job holds")
        return Request(asked.origin, share=None, named=tuple(card.uuid for card in given))
    wanted = len(asked.named) or asked.size or len(granted)
    if wanted > len(granted):
        console.note(
            f"{asked.origin} gets the {gpus(len(granted))} that this job holds;"
            " for more, use gpuwrap -n COUNT exec"
        )
    return Request(asked.origin, min(wanted, len(granted)), share=None)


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
