"""`gpuwrap release [LEASE]`: end the user's reservation, or a lease that is stuck."""

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.ledger import by_hand, folder


def run(call: Call) -> None:
    dry_run = call.sources.settings().dry_run
    state = folder.locate(call.environment)
    for lease_id in by_hand.release(state, call.operands, call.environment, dry_run=dry_run):
        console.report(f"would release {lease_id}" if dry_run else f"released {lease_id}")
