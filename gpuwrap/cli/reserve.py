"""`gpuwrap reserve --for 2h`."""

import os
import time

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import labels
from gpuwrap.launch import reserve
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.settings import units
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
    settings, state = call.sources.settings(), folder.locate(call.environment)
    mine = read_snapshot(state, queue=False).reservations(os.geteuid())
    if not mine:
        _reserve(settings, seconds)
    elif any(option.name in _CHOOSE_CARDS for option in call.given):
        raise reserve.already_reserved(mine[0])
    else:
        _move_end(state, mine[0], settings, seconds)


def _reserve(settings: Settings, seconds: float) -> None:
    request = settings.request or settings.fallback
    if request.size == 0:
        raise Refusal(f"{request.origin} leaves nothing to reserve", _EXAMPLE)
    grant, lease = reserve.make(settings, seconds)
    if lease:
        console.report(f"reserved GPU {labels(grant.cards)} until {_end(lease)}, as {lease.id}")
    else:
        console.report(f"would reserve GPU {labels(grant.cards)}")


def _move_end(state: str, lease: Lease, settings: Settings, seconds: float) -> None:
    reserve.check_length(settings, seconds + (time.time_ns() - lease.since) // 10**9)
    if settings.dry_run:
        console.report(f"would move the end of {lease.id}")
    else:
        lease = reserve.set_end(Ledger(folder.Folder(state, create=False)), lease, seconds)
        console.report(f"{lease.id} now lasts until {_end(lease)}")


def _end(lease: Lease) -> str:
    assert lease.until
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(lease.until / 10**9))
