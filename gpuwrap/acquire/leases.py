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
from gpuwrap.settings.request import LONGEST_NAME, WHOLE


def from_queue(
    waiter: Waiter, planned: LeaseSummary, resolution: Resolution | None
) -> Iterator[Lease]:
    """Split what the queue has granted a waiter among its wants that need cards."""
    devices = {each.uuid: each for each in resolution.pool.devices} if resolution else {}
    for cards in resolution.split(planned) if resolution else ():
        sizes = ((devices[card].memory or 0) * share // WHOLE for card, share in cards.items())
        yield _without_cards(waiter.caller, waiter, planned.since)._replace(
            cards=cards,
            within=planned.within,
            borrows=waiter.need.borrows,
            job=waiter.need.job,
            due=planned.due,
            passed=planned.passed,
            wanted=waiter.need.describe(),
            memory=min(sizes),
            is_packed=planned.is_packed,
            is_out_of_turn=planned.is_out_of_turn,
            labels={card: devices[card].label for card in cards},
        )


def write(
    change: Transaction,
    caller: Caller,
    wants: Sequence[Want],
    waiter: Waiter | None,
    queued: Iterator[Lease],
    live: dict[str, Lease],
) -> list[OwnedLease]:
    """Give each want its cards: from a `live` lease that it takes over, or the next `queued`.

    The first lease has the job's id. If the job is detached, any others are its tasks.
    """
    owned: list[OwnedLease] = []
    try:
        for want in wants:
            if want.takeover:
                source = _passed_on(live[want.takeover.lease_id], want.takeover.old_lease)
            elif want.is_cardless:
                source = _without_cards(caller, waiter, time.time_ns())
            else:
                source = next(queued)
            own = caller._replace(
                name=caller.name or want.name[:LONGEST_NAME],
                task=want.task[:LONGEST_NAME] or caller.task,
            )
            if owned:
                is_task = caller.is_detached or wants[0].is_cardless
                part_of = caller.id if is_task else caller.part_of
                own = own._replace(id=folder.new_id(), part_of=part_of, is_detached=False)
            lease = source._replace(
                caller=own,
                container=want.container,
                keeper_records=True,
                project=want.project,
                is_cardless=want.is_cardless,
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


def _without_cards(caller: Caller, waiter: Waiter | None, now: int) -> Lease:
    turn, waited = (waiter.turn, max(now - waiter.since, 0)) if waiter else (0, 0)
    return Lease(caller, cards={}, within=(), turn=turn, since=now, container=None, waited=waited)


def _passed_on(old: Lease, fate: OldLease) -> Lease:
    """A lease with the cards of `old`, and with nothing of its work."""
    new = old._replace(survivor=None, ending=None, shares_label=False, is_killed=False)
    if fate is OldLease.IS_WITHDRAWN:
        return new
    within = (*old.within, old.id) if fate is OldLease.STAYS else old.within
    return new._replace(within=within, since=time.time_ns(), waited=0)
