"""What `gpuwrap cancel` and `gpuwrap release` do: end waiters and leases that a user names."""

import os
from collections.abc import Callable
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.ledger import files, ids, recovery
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger, open_ledger, read_snapshot
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.system.processes import user_name


class Cancellations(NamedTuple):
    waiters: list[Waiter]
    refusals: list[Refusal]
    """One for each id that could not be cancelled. Such an id does not spare the others."""
    has_running_jobs: bool
    """Whether this user has jobs that run, which are left alone."""


def cancel(
    state: str, typed_ids: list[str], tell: Callable[[str], None], *, dry_run: bool
) -> Cancellations:
    """Cancel the waiters with these ids or, if there are none, all of this user's."""
    with open_ledger(state) as ledger:
        if not ledger:
            return _choose(Snapshot.blank(), typed_ids)
        # Under the lock, no waiter can be granted its cards between our look and our change.
        with ledger.change(tell=tell) as change:
            chosen = _choose(ledger.read(), typed_ids)
            if not dry_run:
                change.cancel(chosen.waiters)
        return chosen


def _choose(snapshot: Snapshot, typed_ids: list[str]) -> Cancellations:
    me = os.geteuid()
    waiters, refusals = {}, []
    for text in typed_ids:
        try:
            waiter = _cancellable(text, snapshot)
            waiters[waiter.id] = waiter
        except Refusal as refusal:
            refusals.append(refusal)
    if not typed_ids:
        waiters = {waiter.id: waiter for waiter in snapshot.queue if waiter.caller.uid == me}
    jobs = [lease for lease in snapshot.leases if not lease.is_reservation]
    return Cancellations(
        waiters=list(waiters.values()),
        refusals=refusals,
        has_running_jobs=any(job.caller.uid == me for job in jobs),
    )


def _cancellable(text: str, snapshot: Snapshot) -> Waiter:
    waiters = {waiter.id: waiter for waiter in snapshot.queue}
    running = {status.lease.id: status for status in snapshot.statuses}
    job_id = ids.complete(text, [*waiters, *running], "waiting launch")
    status = running.get(job_id)
    if status and status.lease.is_reservation:
        raise Refusal(f"{job_id} is a reservation", f"To end it: gpuwrap release {job_id}")
    if status:
        raise Refusal(
            f"{job_id} is running, and is left alone",
            f"gpuwrap never kills work. Stop its container, or its process {status.process.pid}.",
        )
    owner = waiters[job_id].caller.uid
    if os.geteuid() not in (0, owner):
        raise Refusal(f"{job_id} is {user_name(owner)}'s", "Only they or root may cancel it.")
    return waiters[job_id]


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
    if os.geteuid() not in (0, file.st_uid):
        owner = user_name(file.st_uid)
        raise Refusal(f"lease {lease_id} is {owner}'s", "Only they or root may end it.")

    if status := recovery.judge(ledger, lease_id, environment):
        # A process that the job left behind may have no use for the GPUs. Only its owner can say.
        may_end = status.lease.is_reservation or status.verdict.survivor
        if status.verdict.state is State.BUSY and not may_end:
            raise Refusal(
                f"the work of lease {lease_id} is still running", "Stop it to free its GPUs."
            )
    return lease_id
