"""`gpuwrap drain GPU`: take cards out of service. `resume` uses these helpers too."""

import grp
import os
import time
from contextlib import suppress

from gpuwrap import console
from gpuwrap.cli import period
from gpuwrap.cli.commands import Call
from gpuwrap.console import printable, quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe, visibility
from gpuwrap.gpus.device import Device, Node
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.records import Drain
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.settings import config
from gpuwrap.settings.config import Policy
from gpuwrap.settings.moments import show_moment
from gpuwrap.system.processes import user_name

_LONGEST_REASON = 500
_HINT = "Give an index or a UUID from `gpuwrap status`."


def run(call: Call) -> None:
    chosen = call.sources.settings()
    check_permission(chosen.policy)
    reason = call.options.get("reason", "").strip()
    if len(reason) > _LONGEST_REASON:
        raise Refusal(f"--reason is longer than {_LONGEST_REASON} characters", "Shorten it.")
    start, seconds = period.start(call), period.seconds(call)
    since, state = start or time.time_ns(), folder.locate(call.environment)
    until = since + int(seconds * 10**9) if seconds else None
    when = f" from {show_moment(start)}" if start else ""
    when += f" until {show_moment(until)}" if until else ""
    cards = named_cards(call.operands[0], read_snapshot(state, queue=False))
    if chosen.dry_run:
        report(cards, f"would be drained{when}")
        return

    drain = Drain("", reason, since, uid=os.geteuid(), until=until, is_planned=bool(start))
    drains = [drain._replace(card=card.uuid, label=card.label) for card in cards]
    snapshot = Ledger(folder.Folder(state, create=True)).change_service(drains, [])
    jobs = (lease for lease in snapshot.leases if not lease.is_reservation)
    busy = {
        card for job in jobs if not (start and job.due and job.due < start) for card in job.cards
    }
    outcome = f"will be drained{when}" if start else f"is drained{when}"
    report([card for card in cards if card.uuid not in busy], outcome)
    report([card for card in cards if card.uuid in busy], f"{outcome}; the work on it runs on")


def report(cards: list[Device], outcome: str) -> None:
    for card in cards:
        console.report(printable(f"GPU {card.label} {outcome}"))


def named_cards(text: str, snapshot: Snapshot) -> list[Device]:
    """An index counts all of the machine's cards, as `gpuwrap status` does, whatever the pool."""
    node = probe.discover()
    if is_all(text):
        cards = [card for card in node.devices if card.uuid]
    elif len(names := visibility.entries(text)) > visibility.MOST_ENTRIES:
        raise Refusal(f"the list has more than {visibility.MOST_ENTRIES} entries", _HINT)
    else:
        cards = [card for name in names for card in _named(name, node)]
    # A card that has failed under a job may no longer tell its UUID, but the job's lease has it.
    leased = {label: uuid for lease in snapshot.leases for uuid, label in lease.labels.items()}
    leased |= {each.label: each.card for each in snapshot.all_drains if each.label}
    known = {card.uuid for card in node.devices} | set(leased.values())
    cards = [card._replace(uuid=card.uuid or leased.get(card.label, "")) for card in cards]
    if not cards:
        raise Refusal(f"{quoted(text)} names no GPU", _HINT)
    for card in cards:
        if not card.uuid or (node.vendors and card.uuid not in known):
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
