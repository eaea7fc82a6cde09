"""`gpuwrap release [LEASE]`: end the user's reservation, or a lease that is stuck."""

import os

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.jobs import by_hand
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot


def run(call: Call) -> None:
    dry_run = call.sources.settings().dry_run
    state = folder.locate(call.environment)
    mine = [each.id for each in read_snapshot(state, queue=False).reservations(os.geteuid())]
    if len(mine) > 1 and not call.operands:
        raise Refusal(f"you have several reservations: {', '.join(mine)}", "Name one of them.")
    for lease_id in by_hand.release(state, call.operands, call.environment, dry_run=dry_run):
        console.report(f"would release {lease_id}" if dry_run else f"released {lease_id}")
