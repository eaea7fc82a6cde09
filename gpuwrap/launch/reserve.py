"""A reservation: a lease that ends at a set time, and not with a process."""

import os
import time
from typing import NamedTuple

from gpuwrap.acquire import booking, core
from gpuwrap.acquire.waiting import Waiting, booked_user, new_caller
from gpuwrap.acquire.want import Want, from_settings
from gpuwrap.console import Console
from gpuwrap.errors import Refusal
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger import order
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import duration, few
from gpuwrap.settings import config
from gpuwrap.settings.values import Settings


class Terms(NamedTuple):
    seconds: float
    start: int | None = None
    """Nanoseconds since the epoch. None is as soon as the cards are free."""
    user: int | None = None
    group: int | None = None
    """Whom root makes it for. With neither, it is the caller's own."""

    @property
    def is_for_others(self) -> bool:
        return self.user is not None or self.group is not None


def make(settings: Settings, terms: Terms) -> tuple[GrantedCards, Lease | None]:
    """Wait for the cards, or book them for later. A dry run takes no lease."""
    if terms.is_for_others:  # The administrator's limits are for what users take themselves.
        settings = settings._replace(policy=config.Policy())
    check_length(settings, terms.seconds)
    caller = new_caller("reservation")
    caller = caller._replace(sudo_uid=terms.user if terms.group is None else 0)
    waiting = Waiting(caller, settings, Console(settings.verbosity))
    _check_has_no_old_waiters(read_snapshot(waiting.state))
    # A reservation made inside a job must outlast that job, so it does not divide the job's lease.
    want = from_settings(settings._replace(time=terms.seconds))
    want = want._replace(enclosing="", reserves=True)
    if terms.start is not None:
        until = terms.start + int(terms.seconds * 10**9)
        return booking.book(want, waiting, terms.start, until, terms.group)
    if settings.dry_run:
        return core.preview([_taking_over(want, waiting, terms)], waiting)[0], None
    # Until its end is set, this is an ordinary lease, which ends if this process is killed.
    (held,) = core.acquire(lambda: [_taking_over(want, waiting, terms)], waiting)
    assert held.grant
    jobs = _jobs_of_holder(waiting.ledger.read(queue=False), waiting, terms)
    if names := [job.name for job in jobs if job.cards.keys() & held.lease.cards.keys()]:
        waiting.console.note(f"it takes over GPUs from {few(names)}; for others, use --pool")
    lease = held.lease._replace(caller=held.lease.caller._replace(part_of=""), group=terms.group)
    return held.grant, set_end(waiting.ledger, lease, terms.seconds)


def set_end(ledger: Ledger, lease: Lease, seconds: float) -> Lease:
    """Have a reservation end this many seconds from now or, if it is planned, from its start."""
    until = max(time.time_ns(), lease.since) + int(seconds * 10**9)
    with ledger.change() as change:
        snapshot = change.sweep(queue=False)
        if lease.id not in {each.id for each in (*snapshot.leases, *snapshot.planned)}:
            raise Refusal("the reservation has just ended", "Reserve again.")
        booking.check_is_only_one(snapshot, lease.caller)  # Another may have come during the wait.
        if lease.until is not None and until > lease.until:
            booking.check_is_unbooked(snapshot, lease, until)
        lease = lease._replace(until=until)
        change.rewrite(lease)
    ledger.flush(lease)
    return lease


def check_length(settings: Settings, seconds: float) -> None:
    longest = settings.policy.max_reservation
    if longest is not None and seconds > longest:
        raise Refusal(
            f"the reservation would last {duration(seconds)} in all,"
            f" and here the longest is {duration(longest)}",
            f"The administrator sets that as max_reservation in {config.SYSTEM}.",
        )


def is_for_others(lease: Lease, settings: Settings) -> bool:
    """Whether a reservation is for a group, or for another user than the caller acts for."""
    return lease.group is not None or lease.caller.user != booked_user(settings.environment)


def _check_has_no_old_waiters(snapshot: Snapshot) -> None:
    """Refuse while an earlier release has launches of this user's in the queue.

    They would move into the new reservation, and take its cards even from running jobs.
    """
    own = (each for each in snapshot.queue if each.caller.uid == os.geteuid())
    if old := [each.id for each in own if order.is_of_earlier_release(each)]:
        raise Refusal(
            f"cannot reserve while launches that an older gpuwrap queued for you wait: {few(old)}",
            "Let them start first, or `gpuwrap cancel` them.",
        )


def _taking_over(want: Want, waiting: Waiting, terms: Terms) -> Want:
    """Let the reservation have the cards of its holder's jobs, which run on.

    Those of Compose's services go first: unlike a batch job, a service will want them again.
    """
    jobs = _jobs_of_holder(read_snapshot(waiting.state, queue=False), waiting, terms)
    of_services = dict.fromkeys(card for job in jobs if job.project for card in job.cards)
    request = want.request._replace(preferred=tuple(of_services))
    return want._replace(request=request, replaces=tuple(job.id for job in jobs))


def _jobs_of_holder(snapshot: Snapshot, waiting: Waiting, terms: Terms) -> list[Lease]:
    me = waiting.caller
    return [
        lease
        for lease in snapshot.leases
        if terms.group is None
        and lease.caller.user == me.user
        and lease.caller.program != me.program
    ]
