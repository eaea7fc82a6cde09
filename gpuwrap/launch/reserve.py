"""A reservation: a lease that ends at a set time, and not with a process."""

import time

from gpuwrap.acquire import core
from gpuwrap.acquire.waiting import Waiting, new_caller
from gpuwrap.acquire.want import from_settings
from gpuwrap.console import Console
from gpuwrap.errors import Refusal
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.phrases import duration
from gpuwrap.settings import config
from gpuwrap.settings.values import Settings


def make(settings: Settings, seconds: float) -> tuple[GrantedCards, Lease | None]:
    """Wait for the cards, and keep them for `seconds`. A dry run takes no lease."""
    check_length(settings, seconds)
    want = from_settings(settings._replace(time=seconds))
    waiting = Waiting(new_caller("reservation"), settings, Console(settings.verbosity))
    leases = read_snapshot(waiting.state, queue=False).leases
    of_job = {card for lease in leases if lease.mark == want.enclosing for card in lease.cards}
    # A reservation made inside a job must outlast that job, so it does not divide the job's lease.
    want = want._replace(enclosing="")
    need = core.estimate([want], waiting).need
    if len(set(need.uuids) - of_job) < need.least:
        raise Refusal(
            "this reservation would wait for the job that it is made in",
            "Reserve before the job starts, or name other GPUs with --pool.",
        )
    if settings.dry_run:
        return core.preview([want], waiting)[0], None
    # Until its end is set, this is an ordinary lease, which ends if this process is killed.
    (held,) = core.acquire(lambda: [want], waiting)
    assert held.grant
    return held.grant, set_end(waiting.ledger, held.lease, seconds)


def set_end(ledger: Ledger, lease: Lease, seconds: float) -> Lease:
    """Have a lease end this many seconds from now."""
    lease = lease._replace(until=time.time_ns() + int(seconds * 10**9))
    with ledger.change() as change:
        snapshot = change.sweep(queue=False)
        if lease.id not in {each.id for each in snapshot.leases}:
            raise Refusal("the reservation has just ended", "Reserve again.")
        for other in snapshot.reservations(lease.caller.uid):
            if other.id != lease.id:  # The user made it while this call waited.
                raise already_reserved(other)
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


def already_reserved(existing: Lease) -> Refusal:
    return Refusal(
        f"you already have the reservation {existing.id}",
        "To move its end, give only --for. For other GPUs, `gpuwrap release` it first.",
    )
