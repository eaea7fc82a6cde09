"""`gpuwrap reserve --for 2h`: take a lease that ends at a set time, not with a process."""

import os
import time

from gpuwrap import console
from gpuwrap.acquire.allocation import Allocation, new_caller
from gpuwrap.cli import settings
from gpuwrap.cli.commands import Call
from gpuwrap.console import Console
from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import labels
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.phrases import duration
from gpuwrap.settings import config, units
from gpuwrap.settings.options import REQUESTING
from gpuwrap.settings.values import Settings

_CHOOSE_CARDS = *REQUESTING, "pool"
_EXAMPLE = "For example: gpuwrap -n 2 reserve --for 2h"


def run(call: Call) -> None:
    if "for" not in call.options:
        raise Refusal("`reserve` needs --for", _EXAMPLE)
    seconds = units.parse_duration(call.options["for"], "--for")
    if not 1 <= seconds <= units.YEAR:
        raise Refusal("--for must be between a second and a year", _EXAMPLE)
    # A reservation made inside a job must outlast that job, so it does not divide the job's lease.
    enclosing = call.environment.pop("GPUWRAP_LEASE", None)
    chosen = settings.gather(call.given, call.environment)
    state = folder.locate(call.environment)

    snapshot = read_snapshot(state, queue=False)
    if not (mine := snapshot.reservations(os.geteuid())):
        own = {card for lease in snapshot.leases if lease.mark == enclosing for card in lease.cards}
        _reserve(chosen, seconds, own)
    elif any(option.name in _CHOOSE_CARDS for option in call.given):
        raise _already_reserved(mine[0])
    else:
        _move_end(Ledger(folder.Folder(state, create=False)), mine[0], chosen, seconds)


def _reserve(chosen: Settings, seconds: float, own: set[str]) -> None:
    """`own` has the cards of the enclosing job, if any. Waiting for those would never end."""
    _check_length(chosen, seconds)
    chosen = chosen._replace(time=seconds)
    if (asked := chosen.request or chosen.fallback).size == 0:
        raise Refusal(f"{asked.origin} leaves nothing to reserve", _EXAMPLE)
    allocation = Allocation(asked, chosen, new_caller("reservation"), Console(chosen.verbosity))
    if len(set(allocation.view.need.uuids) - own) < allocation.view.need.least:
        raise Refusal(
            "this reservation would wait for the job that it is made in",
            "Reserve before the job starts, or name other GPUs with --pool.",
        )
    if chosen.dry_run:
        grant = allocation.grant(allocation.preview().cards)
        console.report(f"would reserve GPU {labels(grant.cards)}")
        return
    # Until its end is set, this is an ordinary lease, which ends if this process is killed.
    lease = allocation.take().lease
    cards = labels(allocation.grant(lease.cards).cards)
    end = _set_end(allocation.ledger, lease, seconds)
    console.report(f"reserved GPU {cards} until {end}, as {lease.caller.id}")


def _move_end(ledger: Ledger, lease: Lease, chosen: Settings, seconds: float) -> None:
    _check_length(chosen, seconds + (time.time_ns() - lease.since) // 10**9)
    if chosen.dry_run:
        console.report(f"would move the end of {lease.caller.id}")
    else:
        console.report(f"{lease.caller.id} now lasts until {_set_end(ledger, lease, seconds)}")


def _check_length(chosen: Settings, seconds: float) -> None:
    if (longest := chosen.policy.max_reservation) is not None and seconds > longest:
        raise Refusal(
            f"the reservation would last {duration(seconds)} in all,"
            f" and here the longest is {duration(longest)}",
            f"The administrator sets that as max_reservation in {config.SYSTEM}.",
        )


def _already_reserved(existing: Lease) -> Refusal:
    return Refusal(
        f"you already have the reservation {existing.caller.id}",
        "To move its end, give only --for. For other GPUs, `gpuwrap release` it first.",
    )


def _set_end(ledger: Ledger, lease: Lease, seconds: float) -> str:
    until = time.time_ns() + int(seconds * 10**9)
    lease = lease._replace(until=until)
    with ledger.locked():
        snapshot = ledger.read(queue=False)
        if lease.caller.id not in {each.caller.id for each in snapshot.leases}:
            raise Refusal("the reservation has just ended", "Reserve again.")
        for other in snapshot.reservations(lease.caller.uid):
            if other.caller.id != lease.caller.id:  # The user made it while this call waited.
                raise _already_reserved(other)
        ledger.rewrite(lease)
        ledger.wake(ledger.sweep())  # A waiter for these cards now stops holding others back.
    ledger.flush(lease)
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(until / 10**9))
