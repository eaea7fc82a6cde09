"""Whom reservations keep off which cards, now and from a planned time on.

A reservation holds no card itself. It only keeps other users' jobs off its part of one, so a job
that was there before it runs on, and its own users' jobs queue like any other.
"""

from collections import defaultdict
from collections.abc import Iterable

from gpuwrap.placement.need import Candidate, LeaseSummary, WaiterSummary
from gpuwrap.settings.request import WHOLE, Share

NOBODY = -1
"""The user of a planned drain, which placement takes for a reservation."""
ASSUMED_TIME = 24 * 3600 * 10**9
"""A job that states no time gets no card that is booked to begin sooner than this."""


class Reservations:
    def __init__(self, leases: Iterable[LeaseSummary], now: int) -> None:
        self._now = now
        self.current: dict[str, list[LeaseSummary]] = defaultdict(list)
        self.planned: dict[str, list[LeaseSummary]] = defaultdict(list)
        """Both are by card."""
        for lease in leases:
            for card in lease.cards if lease.reserved else ():
                (self.planned if lease.since > now else self.current)[card].append(lease)

    def own(self, waiter: WaiterSummary, card: str) -> list[LeaseSummary]:
        """The reservations of this card that the waiter may use."""
        return [each for each in self.current.get(card, ()) if _admits(each, waiter)]

    def foreign(self, waiter: WaiterSummary, card: str) -> list[LeaseSummary]:
        """The reservations of this card that the waiter may not use."""
        return [each for each in self.current.get(card, ()) if _keeps_out(each, waiter)]

    def kept_from(self, waiter: WaiterSummary, card: str, jobs: list[LeaseSummary]) -> Share:
        """The part of a card that is reserved for others, and that their `jobs` leave unused."""
        kept = 0
        for reservation in self.foreign(waiter, card):
            using = (job for job in jobs if reservation.admits(job.user, job.groups))
            kept += max(reservation.cards[card] - sum(job.cards[card] for job in using), 0)
        return kept

    def leave_no_room(self, waiter: WaiterSummary, card: Candidate) -> bool:
        """Whether so much of the card is reserved for others that the waiter cannot fit."""
        return self.kept_from(waiter, card.uuid, []) + card.share > WHOLE

    def confining(self, waiter: WaiterSummary) -> set[str]:
        """The cards of the reservation that an earlier release has put this waiter inside."""
        parent = waiter.need.within[-1:]
        by_card = self.current.items() if parent else ()
        return {card for card, listed in by_card for each in listed if each.id in parent}

    def in_the_way(self, waiter: WaiterSummary, card: Candidate) -> LeaseSummary | None:
        """The first planned reservation of this card that would begin while the waiter ran."""
        end = self._now + (waiter.need.time or ASSUMED_TIME)
        found = (
            each
            for each in self.planned.get(card.uuid, ())
            if each.since < end
            and each.cards[card.uuid] + card.share > WHOLE
            and _keeps_out(each, waiter)
        )
        return min(found, key=lambda each: each.since, default=None)


def _admits(reservation: LeaseSummary, waiter: WaiterSummary) -> bool:
    return not waiter.need.reserves and reservation.admits(waiter.user, waiter.groups)


def _keeps_out(reservation: LeaseSummary, waiter: WaiterSummary) -> bool:
    is_another_jobs = reservation.user != NOBODY and waiter.need.ignores(reservation.job)
    return not (_admits(reservation, waiter) or is_another_jobs)
