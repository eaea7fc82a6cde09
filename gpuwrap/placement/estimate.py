"""How much of a card a job will need, by what earlier jobs of its kind have used."""

from typing import NamedTuple

from gpuwrap.placement.need import LeaseSummary, WaiterSummary
from gpuwrap.settings.request import WHOLE, Share

_MOST_PEAKS, _MOST_UTILIZATIONS, _MOST_RETRIES = 32, 8, 32
_MARGIN = 1.25
# A few jobs say little about the next. Until this many have succeeded, each has room to be this
# many times as large as the smallest, but that alone never keeps two off one card.
_EARLY_MARGINS = (4, 3), (12, 2)
_SMALLEST = WHOLE // 20
_FULL = WHOLE * 9 // 10


class Estimate(NamedTuple):
    """What is known of one kind of job."""

    peaks: tuple[int, ...] = ()
    """The bytes that its latest successful jobs have had on their card at most."""
    unfinished_peak: int = 0
    """The most that a running or failed job has shown since the last success."""
    utilizations: tuple[int, ...] = ()
    """Their means, in percent."""
    successes: int = 0
    """Since a packed job last failed."""
    retries: dict[str, int] = {}  # noqa: RUF012 (it is never changed)
    """When each packed job failed whose retry has yet to succeed, by its retry key."""

    def share_of(self, memory: int) -> Share:
        """The part of a card of this size. It covers both memory and utilisation, so both fit."""
        if not (memory and self.peaks and self.utilizations):
            return WHOLE
        early = next((times for count, times in _EARLY_MARGINS if self.successes < count), 1)
        highest = max(self.unfinished_peak, *self.peaks)
        needed = max(highest * _MARGIN, min(min(self.peaks) * early, memory / 2))
        share = max(int(needed) * WHOLE // memory, max(self.utilizations) * WHOLE // 100, _SMALLEST)
        return WHOLE if share > _FULL else share

    def with_success(self, peak: int, utilization: int | None) -> "Estimate":
        known = () if utilization is None else (utilization,)
        higher = (self.unfinished_peak,) if self.unfinished_peak > peak else ()
        return self._replace(
            peaks=(*self.peaks, peak, *higher)[-_MOST_PEAKS:],
            unfinished_peak=0,
            utilizations=(*self.utilizations, *known)[-_MOST_UTILIZATIONS:],
            successes=self.successes + 1,
        )

    def with_peak(self, peak: int) -> "Estimate":
        """Add the peak of a job that runs or has failed. That can only raise the estimate."""
        # Only the newer peaks are compared, so a long job's is added again before it is forgotten.
        newer = self.peaks[-_MOST_PEAKS // 2 :]
        if peak <= max((self.unfinished_peak, *newer)):
            return self
        return self._replace(unfinished_peak=peak)

    def with_retry(self, key: str, failed_at: int) -> "Estimate":
        retries = [*self.without_retry(key).retries.items(), (key, failed_at)]
        return self._replace(retries=dict(retries[-_MOST_RETRIES:]))

    def without_retry(self, key: str) -> "Estimate":
        return self._replace(retries={k: at for k, at in self.retries.items() if k != key})


def packed(waiter: WaiterSummary, estimate: Estimate) -> WaiterSummary:
    """The waiter with its estimated share of each card, if it asks for one whole card."""
    need = waiter.need
    if need.most != 1 or need.parts or need.borrows or need.smallest < WHOLE:
        return waiter
    cards = tuple(card._replace(share=estimate.share_of(card.memory)) for card in need.candidates)
    if cards == need.candidates:
        return waiter
    return waiter._replace(need=need._replace(candidates=cards), is_packed=True)


def raised(lease: LeaseSummary, granted_bytes: int, estimate: Estimate) -> LeaseSummary:
    """A packed lease as large as its kind is now thought to be, if that has grown."""
    cards = {
        card: max(share, estimate.share_of(granted_bytes * WHOLE // share))
        for card, share in lease.cards.items()
    }
    return lease._replace(cards=cards)
