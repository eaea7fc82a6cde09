"""`gpuwrap release [LEASE]`: end the user's reservation, or a lease that is stuck."""

import os

from gpuwrap import console
from gpuwrap.acquire import outlook
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.jobs import by_hand
from gpuwrap.launch import reserve
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.settings.values import Settings


def run(call: Call) -> None:
    settings = call.sources.settings()
    state, dry_run = folder.locate(call.environment), settings.dry_run
    if not call.operands:
        _check_is_clear_which(state, settings)
    for lease_id in by_hand.release(state, call.operands, call.environment, dry_run=dry_run):
        console.report(f"would release {lease_id}" if dry_run else f"released {lease_id}")


def _check_is_clear_which(state: str, settings: Settings) -> None:
    """Refuse a `release` with no ID, unless it can only mean the caller's own reservation."""
    mine = read_snapshot(state, queue=False).reservations(os.geteuid())
    if len(mine) > 1:
        listed = ", ".join(each.id for each in mine)
        raise Refusal(f"you have several reservations: {listed}", "Name one of them.")
    if mine and reserve.is_for_others(mine[0], settings):
        raise Refusal(
            f"the reservation {mine[0].id} is for {outlook.holder_of(mine[0])}",
            f"To end it: gpuwrap release {mine[0].id}",
        )
