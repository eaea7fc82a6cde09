"""Priority: a newcomer takes the turn of its user's first waiter that has a lower one.

Each of those waiters moves back a turn, to its end. So no other user has more jobs ahead than if
the newcomer had joined at the back.
"""

from gpuwrap.ledger.records import Waiter


def step_ahead(me: Waiter, queue: list[Waiter], now: int) -> tuple[Waiter, list[Waiter]]:
    """The newcomer in its turn, and the waiters that it has moved back."""
    outranked = [
        other
        for other in queue
        if other.need.priority < me.need.priority
        and other.caller.uid == me.caller.uid
        and other.need.shares_queue_with(me.need)
        and other.place < me.place
    ]
    turn = min((other.turn for other in outranked), default=me.turn)
    moved = [other._replace(turn=other.turn + 1, moved=now) for other in outranked]
    return me._replace(turn=turn), moved
