"""Write the leases of a grant, one for each want. No lease is made anywhere else."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpuwrap.acquire.resolution import Resolution
from gpuwrap.acquire.want import OldLease, Want
from gpuwrap.ledger import folder
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Lease, Waiter
from gpuwrap.ledger.transaction import Transaction
from gpuwrap.placement.need import LeaseSummary
from gpuwrap.settings.request import LONGEST_NAME


def from_queue(waiter: Waiter, planned: LeaseSummary, resolution: Resolution) -> Iterator[Lease]:
    """Split what the queue has granted a waiter among its wants."""
    for cards in resolution.split(planned):
        yield Lease(
            caller=waiter.caller,
            cards=cards,
            within=waiter.need.within,
            turn=waiter.turn,
            since=planned.since,
            container=None,
            waited=max(planned.since - waiter.since, 0),
            borrows=waiter.need.borrows,
            job=waiter.need.job,
            due=planned.due,
            passed=planned.passed,
            wanted=waiter.need.describe(),
        )


def write(
    change: Transaction,
    caller: Caller,
    wants: Sequence[Want],
    queued: Iterator[Lease],
    live: dict[str, Lease],
) -> list[OwnedLease]:
    """Give each want its cards: from a `live` lease that it takes over, or the next `queued`."""
    owned: list[OwnedLease] = []
    try:
        for want in wants:
            if want.takeover:
                source = _passed_on(live[want.takeover.lease_id], want.takeover.old_lease)
            else:
                source = next(queued)
            lease = Lease(
                caller=caller._replace(
                    id=folder.new_id() if owned else caller.id,
                    name=caller.name or want.name[:LONGEST_NAME],
                    task=want.task[:LONGEST_NAME] or caller.task,
                ),
                cards=source.cards,
                within=source.within,
                turn=source.turn,
                since=source.since,
                container=want.container,
                waited=source.waited,
                borrows=source.borrows,
                job=source.job,
                due=source.due,
                passed=source.passed,
                wanted=source.wanted,
                keeper_records=True,
                project=want.project,
            )
            owned.append(OwnedLease(lease, change.add(lease)))
    except OSError:
        with suppress(OSError):  # The grant is whole or nothing, or we would wait for ourselves.
            for each in owned:
                change.withdraw(each.lease)
        raise
    # Only now that the new leases are on disk can the old ones go.
    for takeover in filter(None, (want.takeover for want in wants)):
        if takeover.old_lease is OldLease.ENDS:
            change.end(takeover.lease_id)
        elif takeover.old_lease is OldLease.IS_WITHDRAWN:
            change.withdraw(live[takeover.lease_id])
    return owned


def _passed_on(old: Lease, fate: OldLease) -> Lease:
    if fate is OldLease.IS_WITHDRAWN:
        return old
    within = (*old.within, old.id) if fate is OldLease.STAYS else old.within
    return old._replace(within=within, since=time.time_ns(), waited=0)
