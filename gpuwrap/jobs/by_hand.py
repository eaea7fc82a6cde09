"""What `gpuwrap cancel` and `gpuwrap release` do: end waiters and leases that a user names."""

import os
from collections.abc import Callable
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.jobs import known_jobs
from gpuwrap.jobs.known_jobs import KnownJob
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import files, ids, recovery
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger, open_ledger, read_snapshot
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Caller, Lease, Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.system.processes import user_name


class Cancellations(NamedTuple):
    waiters: list[Waiter]
    refusals: list[Refusal]
    """One for each job named by its id that no longer waits. It does not spare the others."""
    has_running_jobs: bool
    """Whether this user has jobs that run and are left alone, among those of the name if given."""


def cancel(
    state: str, selection: Selection, tell: Callable[[str], None], *, dry_run: bool
) -> Cancellations:
    """Cancel the selected waiters or, if the selection is empty, all of this user's."""
    with open_ledger(state) as ledger:
        jobs = None if selection.is_empty else known_jobs.select_to_change(ledger, selection)
        if not ledger:
            return Cancellations(waiters=[], refusals=[], has_running_jobs=False)
        # Under the lock, no waiter can be granted its cards between our look and our change.
        with ledger.change(tell=tell) as change:
            chosen = _choose(ledger.read(), jobs)
            if not dry_run:
                change.cancel(chosen.waiters)
        return chosen._replace(refusals=[]) if selection.pattern else chosen


def _choose(snapshot: Snapshot, jobs: list[KnownJob] | None) -> Cancellations:
    owners = {job.id: job.uid for job in jobs or ()}

    def is_chosen(caller: Caller) -> bool:
        return caller.uid == (os.geteuid() if jobs is None else owners.get(caller.id))

    waiters = {waiter.id: waiter for waiter in snapshot.queue if is_chosen(waiter.caller)}
    leases = {lease.id: lease for lease in snapshot.leases if is_chosen(lease.caller)}
    return Cancellations(
        waiters=list(waiters.values()),
        refusals=[_not_waiting(each, leases.get(each)) for each in owners if each not in waiters],
        has_running_jobs=any(not lease.is_reservation for lease in leases.values()),
    )


def _not_waiting(job_id: str, lease: Lease | None) -> Refusal:
    if not lease:
        return Refusal(f"{job_id} has ended", f"To see how: gpuwrap history {job_id}")
    if lease.is_reservation:
        return Refusal(f"{job_id} is a reservation", f"To end it: gpuwrap release {job_id}")
    return Refusal(f"{job_id} is running, and is left alone", f"To end it: gpuwrap kill {job_id}")


def release(
    state: str, typed_ids: list[str], environment: dict[str, str], *, dry_run: bool
) -> list[str]:
    """End the leases with these ids or, if there are none, this user's reservation.

    Returns their full ids.
    """
    reservations = read_snapshot(state, queue=False).reservations(os.geteuid())
    if not (reservations or typed_ids):
        raise Refusal("you have no reservation", "`gpuwrap status` lists the leases.")
    with open_ledger(state) as ledger:
        if not ledger:
            raise Refusal(f"there are no leases in {state}", "Is that the right state folder?")
        named = [_releasable(ledger, text, environment) for text in typed_ids]
        lease_ids = named or [lease.id for lease in reservations]
        if dry_run:
            return lease_ids
        with ledger.change() as change:
            for lease_id in lease_ids:
                change.end(lease_id)
        for lease_id in lease_ids:
            if ledger.has(lease_id, Kind.LEASE):
                path = os.path.join(state, files.name(lease_id, Kind.LEASE))
                raise Refusal(f"cannot remove {path}", "Delete it as root.")
        return lease_ids


def _releasable(ledger: Ledger, text: str, environment: dict[str, str]) -> str:
    """The full id of the lease that `text` names, if this user may end it."""
    snapshot, start = ledger.read(), ids.prefix(text)
    if start and any(waiter.id.startswith(start) for waiter in snapshot.queue):
        raise Refusal(f"{text.strip()} waits, and holds nothing", f"Write: gpuwrap cancel {text}")
    # Search the files, not the snapshot, so that a damaged record can be named too.
    lease_id = ids.complete(text, files.ids(ledger.folder.names(), Kind.LEASE), "lease")
    file = ledger.folder.status(files.name(lease_id, Kind.LEASE))
    if not file:
        raise Refusal(f"lease {lease_id} has just ended")
    is_given = any(each.id == lease_id for each in snapshot.reservations(os.geteuid()))
    if os.geteuid() not in (0, file.st_uid) and not is_given:
        owner = user_name(file.st_uid)
        raise Refusal(f"lease {lease_id} is {owner}'s", "Only they or root may end it.")

    if status := recovery.judge(ledger, lease_id, environment):
        # A process that the job left behind may have no use for the GPUs. Only its owner can say.
        may_end = status.lease.is_reservation or status.verdict.survivor
        if status.verdict.state is State.BUSY and not may_end:
            raise Refusal(
                f"the work of lease {lease_id} is still running",
                f"To end it and free its GPUs: gpuwrap kill {lease_id}",
            )
    return lease_id
