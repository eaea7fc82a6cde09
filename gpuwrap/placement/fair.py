"""The order of the queue: users who have lately had less go sooner, and waiting counts too.

Waiters are sorted by a *rank*, which is a moment. A job's rank is its arrival, plus a delay that
grows with its user's recent use. So a heavy user's job is passed only by the jobs that arrive
during that delay, and nobody starves. Three things move a rank further back:

- it is never before its user's last grant, so that a long backlog takes turns with other users;
- each card that the user holds, and each of the user's jobs ahead, adds a step;
- a user who has been served while another waited lets that one go next, if the other has had far
  less, holds far fewer cards, or has had less and asks for a single job.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gpuwrap.placement.need import LeaseSummary
from gpuwrap.placement.standing import (
    HOUR,
    Member,
    Standing,
    Standings,
    enclosing,
    holdings,
    scope_of,
)
from gpuwrap.placement.usage import NODE
from gpuwrap.settings.request import WHOLE, Share

# At first, an hour on a card delays its user's jobs by two. The delay then grows ever more slowly,
# which bounds the longest wait: 100 hours cost 68, and 1,000 cost 145.
_DELAY_PER_USE = 2
_DELAY_SCALE = 36 * HOUR
_STEP = HOUR // 4
_FAR_MORE_USE = 10


class Ticket(NamedTuple):
    """All that the order depends on, of one waiter."""

    id: str
    user: int
    since: int
    priority: int
    within: tuple[str, ...] = ()


class _Contestant(NamedTuple):
    """One user in one queue."""

    tickets: list[Ticket]
    """In order of arrival."""
    standing: Standing
    held: Share
    holds_most: bool
    """Whether the user has more than half of all that is held."""

    @property
    def load(self) -> int:
        """Recent use, with a step for each card, so that a job counts from its first moment."""
        return self.standing.use + self.held * _STEP // WHOLE

    @property
    def waits_since(self) -> int:
        return max(self.tickets[0].since, self.standing.served)


class _Place(NamedTuple):
    """Sorts as the queue does. Of equal ranks, each user's first jobs go first, lightest first."""

    rank: int
    own_jobs_ahead: int
    lighter_users: int
    since: int
    id: str


def order(
    tickets: Iterable[Ticket], leases: Collection[LeaseSummary], standings: Standings
) -> list[str]:
    """The waiters' ids, first to last. The calls inside a lease are ordered among themselves."""
    standings, held = standings.with_running(leases), holdings(leases)
    live = enclosing(leases)
    by_member: dict[Member, list[Ticket]] = defaultdict(list)
    for ticket in sorted(tickets, key=lambda ticket: (ticket.since, ticket.id)):
        by_member[Member(scope_of(ticket.within, live), ticket.user)].append(ticket)
    all_held = Counter[str]()
    for member, share in held.items():
        all_held[member.scope] += share
    queues: dict[str, list[_Contestant]] = defaultdict(list)
    for member, own in by_member.items():
        holds_most = 2 * held[member] > all_held[member.scope]
        contestant = _Contestant(own, standings.of(member), held[member], holds_most)
        queues[member.scope].append(contestant)
    places = (
        place
        for scope, contestants in queues.items()
        for place in _places(contestants, all_held[scope], standings.clock)
    )
    # A call that a job has inherited from an ended one may have to give way to the node's queue.
    # `Plan` sees only the waiters ahead, so such calls come last.
    running = {lease.id for lease in leases}
    inherited = {
        ticket.id
        for member, own in by_member.items()
        for ticket in own
        if member.scope != NODE and not running.issuperset(ticket.within)
    }
    return sorted((place.id for place in sorted(places)), key=inherited.__contains__)


def delay(use: int) -> int:
    """How much later than it did a job counts as having arrived, for its user's recent use."""
    return int(_DELAY_SCALE * math.log1p(_DELAY_PER_USE * use / _DELAY_SCALE))


def _places(contestants: list[_Contestant], all_held: Share, clock: int) -> Iterator[_Place]:
    """The places in one queue. A user yields only to lighter ones, so those are placed first."""
    lighter: list[tuple[_Contestant, int]] = []  # Each with the rank of its first job.
    for user in sorted(contestants, key=lambda each: (each.holds_most, each.load)):
        ranks = _ranks(user, lighter, all_held, clock)
        # Priority only decides which of the user's jobs has which of the user's places.
        by_priority = sorted(user.tickets, key=lambda ticket: -ticket.priority)
        for ahead, ticket in enumerate(by_priority):
            yield _Place(ranks[ahead], ahead, len(lighter), user.tickets[ahead].since, ticket.id)
        lighter.append((user, ranks[0]))


def _ranks(
    user: _Contestant, lighter: list[tuple[_Contestant, int]], all_held: Share, clock: int
) -> list[int]:
    """The ranks of one user's places, in rising order."""
    use, served, active = user.standing
    first_yields_to = others_yield_to = 0
    for other, rank in lighter:
        is_far_ahead = _is_far_ahead_of(user, other)
        holds_far_more = 2 * (user.held - other.held) > all_held
        if is_far_ahead or holds_far_more:
            others_yield_to = max(others_yield_to, rank)
            # For the user who holds most of the cards, it is enough that one has come free since.
            if other.waits_since < (active if holds_far_more else served):
                first_yields_to = max(first_yields_to, rank)
    own_delay, ranks = delay(use), []
    for ahead, ticket in enumerate(user.tickets):
        # An arrival counts from the next grant or end, so that it reorders nobody else.
        rank = max(min(ticket.since, clock) + own_delay, active if ahead else served)
        rank += user.held * _STEP // WHOLE + ahead * _STEP
        ranks.append(max(rank, others_yield_to if ahead else first_yields_to))
    return ranks


def _is_far_ahead_of(user: _Contestant, lighter: _Contestant) -> bool:
    """Whether the lighter user has had next to nothing by comparison, or asks for a single job."""
    asks_for_one_job = len(lighter.tickets) == 1 and not lighter.held
    return asks_for_one_job or user.load >= _FAR_MORE_USE * lighter.load
