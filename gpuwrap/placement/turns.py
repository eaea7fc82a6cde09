"""Where a newcomer goes in the queue. Users take turns, and waiters are sorted by turn."""

from collections.abc import Sequence


def next_turn(
    user: int, served: Sequence[tuple[int, int]], waiting: Sequence[tuple[int, int]]
) -> int:
    """The turn of a newcomer, from the users and turns of those who hold or want its cards.

    A user's requests take successive turns, starting after the one now being served. So one
    person's single job goes after the next of another's 500, not after the last.
    """
    earliest = dict(sorted(waiting, reverse=True))
    # Ignore a job that passed its user's earlier waiters: their turn is yet to come.
    reached = [turn for who, turn in served if who == user or turn <= earliest.get(who, turn)]
    own = [turn for who, turn in waiting if who == user]
    last = max([min(earliest.values(), default=1) - 1, *reached, *own])
    # Skip the turns that the others have used up by passing a waiter, or we would get them all.
    return min((turn for who, turn in waiting if who != user and turn > last), default=last + 1)
