"""Put the ledger's waiters in order.

Earlier releases sort the queue by each record's `turn` and `moved`. Every waiter of this release
stores the same two values, and so all releases agree on whether an old waiter is before or after a
new one. Otherwise each could wait for the other. `placement.fair` orders the new ones.
"""

from collections.abc import Collection

from gpuwrap.ledger.records import Lease, Waiter
from gpuwrap.placement import fair
from gpuwrap.placement.fair import Ticket
from gpuwrap.placement.standing import Standings

# An old waiter that is queued already has a lower turn. One that comes later may take this turn,
# but then sorts by its arrival, which is after `_MOVED`.
_TURN, _MOVED = 2**40, 1


def arrived(waiter: Waiter, now: int) -> Waiter:
    """The waiter, as it starts to compete for cards."""
    return waiter._replace(turn=_TURN, moved=_MOVED, since=now)


def is_of_earlier_release(waiter: Waiter) -> bool:
    return (waiter.turn, waiter.moved) != (_TURN, _MOVED)


def sort(
    waiters: Collection[Waiter], leases: Collection[Lease], standings: Standings
) -> list[Waiter]:
    """The queue, first to last. Waiters that are not ready to compete follow, by arrival."""
    if len(waiters) < 2:
        return list(waiters)
    tickets = (
        Ticket(each.id, each.caller.user, each.since, each.need.priority, each.need.within)
        for each in waiters
        if not (is_of_earlier_release(each) or each.after)
    )
    in_order = fair.order(tickets, [lease.summary for lease in leases], standings)
    positions = {waiter_id: position for position, waiter_id in enumerate(in_order)}

    def key(each: Waiter) -> tuple[int, int, int, int, str]:
        position = positions.get(each.id, len(positions))
        return each.turn, each.moved or each.since, position, each.since, each.id

    return sorted(waiters, key=key)
