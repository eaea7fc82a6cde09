"""`gpuwrap drain GPU`: take cards out of service. `resume` uses these helpers too."""

import grp
import os
import time
from contextlib import suppress

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.console import printable, quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe, visibility
from gpuwrap.gpus.device import Device, Node
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Drain
from gpuwrap.settings import config
from gpuwrap.settings.config import Policy
from gpuwrap.system.processes import user_name

_LONGEST_REASON = 500
_HINT = "Give an index or a UUID from `gpuwrap status`."


def run(call: Call) -> None:
    chosen = call.sources.settings()
    check_permission(chosen.policy)
    reason = call.options.get("reason", "").strip()
    if len(reason) > _LONGEST_REASON:
        raise Refusal(f"--reason is longer than {_LONGEST_REASON} characters", "Shorten it.")
    cards = named_cards(call.operands[0])
    if chosen.dry_run:
        report(cards, "would be drained")
        return

    ledger = Ledger(folder.Folder(folder.locate(call.environment), create=True))
    now, me = time.time_ns(), os.geteuid()
    drains = [Drain(card=card.uuid, reason=reason, since=now, uid=me) for card in cards]
    snapshot = ledger.change_service(drains, [])
    busy = {card for lease in snapshot.leases if not lease.is_reservation for card in lease.cards}
    report([card for card in cards if card.uuid not in busy], "is drained")
    report([card for card in cards if card.uuid in busy], "is drained; the work on it runs on")


def report(cards: list[Device], outcome: str) -> None:
    for card in cards:
        console.report(printable(f"GPU {card.label} {outcome}"))


def named_cards(text: str) -> list[Device]:
    """An index counts all of the machine's cards, as `gpuwrap status` does, whatever the pool."""
    node = probe.discover()
    if is_all(text):
        cards = [card for card in node.devices if card.uuid]
    elif len(names := visibility.entries(text)) > visibility.MOST_ENTRIES:
        raise Refusal(f"the list has more than {visibility.MOST_ENTRIES} entries", _HINT)
    else:
        cards = [card for name in names for card in _named(name, node)]
    if not cards:
        raise Refusal(f"{quoted(text)} names no GPU", _HINT)
    for card in cards:
        if not card.uuid or (node.vendors and card not in node.devices):
            fault = f"GPU {card.label} has failed and does not tell its UUID"
            raise Refusal(fault, "It needs no drain, since no job gets a failed GPU.")
    return list(dict.fromkeys(cards))


def is_all(text: str) -> bool:
    return text.strip().lower() == "all"


def _named(name: str, node: Node) -> tuple[Device, ...]:
    # On a machine with only MIG slices, CUDA's 3 is the fourth slice. Here it is all of 3:0 to 3:6.
    if visibility.INDEX.fullmatch(name) and any(card.parent for card in node.devices):
        cards = tuple(card for card in node.devices if card.label.split(":")[0] == str(int(name)))
        fault = "" if cards else f"{quoted(name)} is out of range"
    else:
        cards, fault = visibility.select([name], node)
    if fault:
        raise Refusal(fault, _HINT)
    return cards


def check_permission(policy: Policy) -> None:
    if policy.drainers is None or os.geteuid() == 0:
        return
    mine = {user_name(os.geteuid()), str(os.geteuid())}
    for gid in {os.getegid(), *os.getgroups()}:
        mine.add(f"@{gid}")
        with suppress(KeyError):
            mine.add(f"@{grp.getgrgid(gid).gr_name}")
    if mine.isdisjoint(policy.drainers):
        raise Refusal(
            f"only {', '.join(['root', *policy.drainers])} may drain and resume GPUs here",
            f"The administrator sets that as drainers in {config.SYSTEM}.",
        )
