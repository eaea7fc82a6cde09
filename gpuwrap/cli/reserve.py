"""`gpuwrap reserve --for 2h`: make a reservation, or move its end."""

import grp
import os
import re
import time
from contextlib import suppress

from gpuwrap import console
from gpuwrap.acquire import booking, outlook
from gpuwrap.cli import period, users
from gpuwrap.cli.commands import Call
from gpuwrap.console import printable, quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import labels
from gpuwrap.launch import reserve
from gpuwrap.launch.reserve import Terms
from gpuwrap.ledger import folder, ids
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.settings.moments import show_moment
from gpuwrap.settings.options import REQUESTING
from gpuwrap.settings.values import Settings

_EXAMPLE = "For example: gpuwrap -n 2 reserve --for 2h"


def run(call: Call) -> None:
    terms, settings = _terms(call), call.sources.settings()
    state, me = folder.locate(call.environment), os.geteuid()
    snapshot = read_snapshot(state, queue=False)
    mine = [each for each in snapshot.reservations(me) if each.caller.uid == me]
    is_new = call.sources.is_typed(*REQUESTING, "pool") or terms != Terms(terms.seconds)
    if call.operands:
        if is_new:
            raise Refusal(
                "only the end of a reservation can be moved", "Give only its ID and --for."
            )
        lease_id = ids.complete(
            call.operands[0], [each.id for each in mine], "reservation of yours"
        )
        _move_end(
            state, next(each for each in mine if each.id == lease_id), settings, terms.seconds
        )
    elif not mine or (is_new and me == 0):
        _reserve(settings, terms)
    elif is_new:
        raise booking.already_reserved(mine[0])
    elif len(mine) > 1 or reserve.is_for_others(mine[0], settings):
        raise Refusal(
            f"it is not clear which reservation is meant: {', '.join(each.id for each in mine)}",
            "To move an end, write: gpuwrap reserve ID --for ... For a new one, give -n.",
        )
    else:
        _move_end(state, mine[0], settings, terms.seconds)


def _terms(call: Call) -> Terms:
    if (seconds := period.seconds(call)) is None:
        raise Refusal("`reserve` needs --for", _EXAMPLE)
    given = call.options
    if "user" in given and "group" in given:
        raise Refusal("--user and --group exclude each other", "Give one of them.")
    terms = Terms(
        seconds=seconds,
        start=period.start(call),
        user=users.uid(given["user"]) if "user" in given else None,
        group=_gid(given["group"]) if "group" in given else None,
    )
    if terms.is_for_others and os.geteuid() != 0:
        raise Refusal("only root may reserve GPUs for a user or a group", "Use sudo.")
    return terms


def _gid(text: str) -> int:
    name = text.strip().removeprefix("@")
    for spelling in name, name.lower():
        with suppress(KeyError):
            return grp.getgrnam(spelling).gr_gid
    if re.fullmatch("[0-9]{1,10}", name):
        return int(name)
    raise Refusal(f"--group: this machine has no group {quoted(text)}", "Give its name or number.")


def _reserve(settings: Settings, terms: Terms) -> None:
    request = settings.request or settings.fallback
    if request.size == 0:
        raise Refusal(f"{request.origin} leaves nothing to reserve", _EXAMPLE)
    if settings.memory == "auto":
        settings = settings._replace(memory=0)
        console.Console(settings.verbosity).note("--memory auto reserves whole GPUs")
    grant, lease = reserve.make(settings, terms)
    cards = labels(tuple(sorted(grant.cards, key=lambda card: (len(card.label), card.label))))
    if not lease:
        console.report(f"would reserve GPU {cards}")
        return
    holder = f" for {outlook.holder_of(lease)}" if terms.is_for_others else ""
    start = f" from {show_moment(terms.start)}" if terms.start else ""
    console.report(
        printable(f"reserved GPU {cards}{holder}{start} until {_end(lease)}, as {lease.id}")
    )


def _move_end(state: str, lease: Lease, settings: Settings, seconds: float) -> None:
    if not reserve.is_for_others(lease, settings):
        reserve.check_length(settings, seconds + max(time.time_ns() - lease.since, 0) // 10**9)
    if settings.dry_run:
        console.report(f"would move the end of {lease.id}")
    else:
        lease = reserve.set_end(Ledger(folder.Folder(state, create=False)), lease, seconds)
        console.report(f"{lease.id} now lasts until {_end(lease)}")


def _end(lease: Lease) -> str:
    assert lease.until
    return show_moment(lease.until)
