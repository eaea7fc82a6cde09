"""Follow jobs from outside, through the queue and their leases into the history."""

import os
import time

from gpuwrap.errors import OutOfTime
from gpuwrap.ledger import fifo, files, history, ids, recovery
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.ledger.liveness import State
from gpuwrap.settings import intervals
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import Life
from gpuwrap.system.watch import wait_for_events

# In the order in which a job has them, so that it is not missed as it moves from one to the next.
_RECORDS = Kind.WAITER, Kind.CANCELLED, Kind.LEASE, Kind.ENDED
_FIFOS = Kind.WAITER_FIFO, Kind.KEEPER_FIFO, Kind.PARENT_FIFO
_SHORT_PAUSE = 0.05
_KEEPER_SECONDS = 3


def wait(
    state: str, typed_ids: list[str], deadline: float, environment: dict[str, str]
) -> dict[str, Ending]:
    """Wait until these jobs have ended, and return how, by their full ids.

    A container that `restart` has moved to a new lease is followed there.
    """
    with open_ledger(state) as ledger:
        known = _ids_like(ledger, typed_ids) if ledger else set()
        job_ids = [ids.complete(text, known, "job") for text in typed_ids]
        if not ledger:
            return {}
        last_lease = {job_id: job_id for job_id in job_ids}
        awaited: set[str] = set()
        endings: dict[str, Ending] = {}
        while pending := {job: each for job, each in last_lease.items() if each not in awaited}:
            for job_id, lease_id in pending.items():
                while _sleep_if_live(ledger, lease_id, deadline, environment):
                    if time.monotonic() > deadline:
                        raise OutOfTime(f"{job_id} has not ended in time")
            awaited.update(pending.values())
            # In this order, a lease that ends meanwhile is found in one place or the other.
            successors = _live_successors(ledger)
            ledger.try_sweep()
            found = history.look_up(ledger.folder, set(pending.values()))
            successors |= found.successors
            for job_id, lease_id in pending.items():
                endings[job_id] = found.endings.get(lease_id, Ending())
                last_lease[job_id] = successors.get(lease_id, lease_id)
        return endings


def settle(ledger: Ledger) -> None:
    """Bring the history up to date: give keepers a moment to record the jobs that have ended."""
    with ledger.folder.explained():
        snapshot = ledger.read(queue=False)
        doubts = [each for each in snapshot.statuses if each.verdict.state is State.UNSURE]
        leases = [each.lease for each in (*snapshot.ended, *doubts)]
        lease_ids = {lease.id for lease in leases if lease.caller.life() is Life.DEAD}
        lease_ids |= files.ids(ledger.folder.names(), Kind.ENDED)
        recovery.await_keepers(ledger, list(lease_ids), time.monotonic() + _KEEPER_SECONDS)
    ledger.try_sweep()


def _ids_like(ledger: Ledger, typed_ids: list[str]) -> set[str]:
    """The ids of the live jobs, and of the past ones that may be meant by `typed_ids`."""
    with ledger.folder.explained():
        live = files.ids(ledger.folder.names(), *_RECORDS, *_FIFOS)
        ledger.try_sweep()  # A line that is being written is whole once the lock is free.
        prefixes = {ids.prefix(text) for text in typed_ids} - live
        usable = {each for each in prefixes if len(each) >= ids.SHORTEST}
        return live | history.ids_starting(ledger.folder, usable)


def _live_successors(ledger: Ledger) -> dict[str, str]:
    """The leases that have taken a container over and have no line yet, by their predecessors."""
    with ledger.folder.explained():
        lease_ids = files.ids(ledger.folder.names(), Kind.LEASE, Kind.ENDED)
    leases = (ledger.find(each) or ledger.find(each, Kind.ENDED) for each in lease_ids)
    return {lease.follows: lease.id for lease in leases if lease and lease.follows}


def _sleep_if_live(
    ledger: Ledger, job_id: str, deadline: float, environment: dict[str, str]
) -> bool:
    """Sleep for a while, unless the job has no process and no record left. Returns if it slept."""
    with ledger.folder.explained():
        ledger.folder.refresh()
        for kind in _FIFOS:
            end = fifo.open_writer(ledger.folder, files.name(job_id, kind))
            if end is not None:
                wait_for_events([end], min(deadline - time.monotonic(), intervals.NEIGHBOUR_CHECK))
                os.close(end)
                return True
        if not (ledger.has(job_id, *_RECORDS) or ledger.is_kept(job_id)):
            return False
        # No process of gpuwrap's is left to tell us, as after a kill, or for a reservation.
        is_held = recovery.judge(ledger, job_id, environment)
        ledger.try_sweep()
    pause = intervals.RECHECK / 3 if is_held else _SHORT_PAUSE
    time.sleep(max(min(pause, deadline - time.monotonic()), 0))
    return True
