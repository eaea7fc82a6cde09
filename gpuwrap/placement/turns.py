"""Where a newcomer goes in the queue. Users take turns, and waiters are sorted by turn."""

from collections.abc import Sequence


def next_turn(
    user: int, served: Sequence[tuple[int, int]], waiting: Sequence[tuple[int, int]]
) -> int:
    """Return the turn of a new waiter of `user`.

    `served` has the user and turn of each lease on the newcomer's cards, and `waiting` those of
    each waiter for these cards.

    A user's requests take successive turns, starting after the one now being served. So one
    person's single job goes after the next of another's 500, not after the last.
    """
    earliest_by_user = dict(sorted(waiting, reverse=True))
    # The leases show how far the queue has come. Leave out another user's lease that has passed
    # that user's own waiters: the queue has not reached its turn yet.
    turns_reached = [
        turn for who, turn in served if who == user or turn <= earliest_by_user.get(who, turn)
    ]
    own_turns = [turn for who, turn in waiting if who == user]
    last_used = max([min(earliest_by_user.values(), default=1) - 1, *turns_reached, *own_turns])
    # Take the next turn in which another user waits. Jobs that were backfilled leave gaps in the
    # others' turns, and a user who filled such a gap would be served several times in a row.
    return min(
        (turn for who, turn in waiting if who != user and turn > last_used), default=last_used + 1
    )
