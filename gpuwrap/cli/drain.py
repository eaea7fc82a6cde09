"""`gpuwrap drain GPU`, and what it shares with `resume`."""

import grp
import os
import time
from contextlib import suppress

from gpuwrap import config, console, flags
from gpuwrap.cli import settings
from gpuwrap.cli.commands import Call
from gpuwrap.config import Policy
from gpuwrap.console import printable, quoted
from gpuwrap.devices import probe, visibility
from gpuwrap.devices.model import Device
from gpuwrap.errors import Refusal
from gpuwrap.ledger import folder
from gpuwrap.ledger.book import Ledger
from gpuwrap.ledger.records import Drain
from gpuwrap.system.processes import user_name

_LONGEST_REASON = 500


def run(call: Call) -> None:
    chosen = settings.gather(call.given, call.environment)
    check_permission(chosen.policy)
    reason = flags.last(call.options, "reason").strip()
    if len(reason) > _LONGEST_REASON:
        raise Refusal(f"--reason is longer than {_LONGEST_REASON} characters", "Shorten it.")
    cards = named_cards(call.operands[0])
    if chosen.dry_run:
        console.report("\n".join(f"would drain GPU {card.label}" for card in cards))
        return

    ledger = Ledger(folder.Folder(folder.locate(call.environment), create=True))
    drains = [Drain(card.uuid, reason, time.time_ns(), os.geteuid()) for card in cards]
    page = ledger.change_service(drains, [])
    for card in cards:
        busy = any(card.uuid in lease.cards and lease.until is None for lease in page.leases)
        running = "; the work on it runs on" if busy else ""
        console.report(printable(f"GPU {card.label} is drained{running}"))


def named_cards(text: str) -> tuple[Device, ...]:
    """By nvidia-smi's numbering, whatever the caller's pool."""
    node = probe.discover()
    names = visibility.entries(text)
    cards, cut = (
        (node.devices, "") if text.strip().lower() == "all" else visibility.select(names, node)
    )
    hint = "Give an index or a UUID from `gpuwrap status`."
    if cut or not cards:
        raise Refusal(cut or f"{quoted(text)} names no GPU", hint)
    for card in cards:
        if not card.uuid or (node.vendors and card not in node.devices):
            raise Refusal(
                f"GPU {card.label} has failed and does not tell its UUID", "No job gets it."
            )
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
