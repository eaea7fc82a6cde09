"""Add up the GPU time that jobs held and used, so that no moment of a card counts twice."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gpuwrap.reports.history_rows import HOUR, LATEST, PastLease


@dataclass(slots=True)
class Total:
    """Times are in milliseconds."""

    jobs: int = 0
    leases: int = 0
    """The jobs that held a card."""
    running: int = 0
    held: float = 0
    measured: float = 0
    """The GPU time held by the jobs whose utilisation is known."""
    used: float | None = None
    """None if no job's utilisation is known."""
    waited: int = 0
    longest_wait: int = 0
    overruns: int = 0
    above_share: int = 0
    on_other_cards: int = 0

    @property
    def gpu_hours(self) -> float:
        return self.held / HOUR

    @property
    def measured_gpu_hours(self) -> float:
        return self.measured / HOUR

    @property
    def used_gpu_hours(self) -> float | None:
        return None if self.used is None else self.used / HOUR

    def add(self, lease: PastLease, cards: Collection[str]) -> None:
        """Count a lease, for these of its cards."""
        use = lease.use
        self.jobs += 1
        self.leases += bool(cards)
        self.running += lease.is_running
        for card in cards:
            self.held += lease.held_of(card)
            if use.utilization is not None:
                self.measured += lease.measured_time * lease.cards[card]
                self.used = (self.used or 0) + lease.used_time * use.utilization / 100
        self.waited += lease.waited
        if lease.waited > self.longest_wait:
            self.longest_wait = lease.waited
        if lease.overrun:
            self.overruns += 1
        self.above_share += use.is_above_share
        self.on_other_cards += bool(use.other_cards)


def of(leases: Iterable[PastLease]) -> Total:
    total = Total()
    for lease in leases:
        total.add(lease, lease.cards)
    return total


def by_user(leases: Iterable[PastLease]) -> dict[int, Total]:
    """The totals by uid, the heaviest first."""
    users: dict[int, Total] = defaultdict(Total)
    for lease in leases:
        users[lease.uid].add(lease, lease.cards)
    return dict(sorted(users.items(), key=lambda pair: -pair[1].held))


def by_card(leases: Iterable[PastLease]) -> dict[str, Total]:
    cards: dict[str, Total] = defaultdict(Total)
    for lease in leases:
        for card in lease.cards:
            cards[card].add(lease, (card,))
    return dict(sorted(cards.items()))


def count_time(leases: list[PastLease], since: int = 0, until: int = LATEST) -> None:
    """Set the times that each lease counts for, in a report of these leases over that period."""
    held_until = {each.id: _end(each) for each in leases if each.cards}
    # A job's utilisation includes that of the jobs inside it. A reservation has none.
    measured_until = {each.id: _end(each) for each in leases if each.use.utilization is not None}
    for lease in leases:
        held_from = used_from = lease.started if lease.started > since else since
        end = lease.ended if lease.ended < until else until
        for outer in lease.within:
            held_from = max(held_from, held_until.get(outer, 0))
            used_from = max(used_from, measured_until.get(outer, 0))
        lease.held_time = end - held_from if end > held_from else 0
        lease.used_time = lease.measured_time = end - used_from if end > used_from else 0
    _count_shared_cards_once([each for each in leases if each.project], until)
    _count_reserved_cards_once(leases, until)


def _end(lease: PastLease) -> int:
    return LATEST if lease.is_running else lease.ended


def _count_shared_cards_once(leases: list[PastLease], until: int) -> None:
    """Where a project's services had the same whole cards, count each moment for one of them."""
    counted_until: dict[tuple[object, ...], int] = {}
    for lease in sorted(leases, key=lambda each: each.started):
        if all(share == 1 for share in lease.cards.values()):
            key = lease.uid, lease.project, *sorted(lease.cards)
            end, counted = min(lease.ended, until), counted_until.get(key, 0)
            alone = max(end - counted, 0)
            lease.held_time = min(lease.held_time, alone)
            lease.measured_time = min(lease.measured_time, alone)
            counted_until[key] = max(counted, end)


def _count_reserved_cards_once(leases: list[PastLease], until: int) -> None:
    """Take from each reservation the time of the jobs that had its cards but were not inside it.

    Those were only partly on its cards, ran before it took their cards over, or were of its group.
    """
    reservations = defaultdict(list)
    for lease in sorted((e for e in leases if e.kind == "reservation"), key=lambda e: e.ended):
        lease.taken_over = None
        for card in lease.cards:
            reservations[card].append(lease)
    ends = {card: [each.ended for each in found] for card, found in reservations.items()}
    for job in leases if reservations else []:
        if job.kind != "job" or not job.held_time:
            continue
        start, end = _held_period(job, until)
        for card in job.cards.keys() & ends.keys():
            for at in range(bisect_right(ends[card], start), len(ends[card])):
                reservation = reservations[card][at]
                reserved_from, reserved_until = _held_period(reservation, until)
                if reserved_from >= end:
                    break
                # Beside a reserved share, another user's job may have had the rest of the card.
                if reservation.uid == job.uid or reservation.cards[card] == 1:
                    overlap = min(end, reserved_until) - max(start, reserved_from)
                    share = min(job.cards[card], reservation.cards[card])
                    taken = reservation.taken_over = reservation.taken_over or {}
                    taken[card] = taken.get(card, 0) + max(overlap, 0) * share


def _held_period(lease: PastLease, until: int) -> tuple[int, int]:
    end = min(lease.ended, until)
    return end - lease.held_time, end
