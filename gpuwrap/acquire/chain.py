"""End a chain of jobs that each replace themselves with the next, as `exec gpuwrap ...` does.

Each would be a call inside the last, and so keep its card ahead of the queue for ever.
"""

from gpuwrap.ledger import lifecycle
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.system import descendants
from gpuwrap.system.ending import FINISHED, Ending

# A job may well end in one nested call, as a shell makes of the last command in `sh -c`.
_LINKS = 2


def give_way(caller: Caller, state: str) -> Caller:
    """End the leases that only this process still holds, if another launch waits for their cards.

    Call this once the process has dropped its tag. Returns the caller as a task of the first job.
    """
    links = [
        lease
        for lease in read_snapshot(state, queue=False).leases
        if lease.caller.process == caller.process and lease.cards and not lease.container
    ]
    if len(links) < _LINKS or any(lease.caller.by_variable for lease in links):
        return caller
    ids = {lease.id for lease in links}
    snapshot = read_snapshot(state)
    outside = (waiter for waiter in snapshot.contenders if ids.isdisjoint(waiter.need.within))
    if not any(waiter.need.competes_for(links[0].cards) for waiter in outside):
        return caller
    # Whatever else those jobs have started may be waiting for this call, and keeps the cards.
    others = (lease for lease in snapshot.leases if lease.id not in ids)
    if any(ids.intersection(lease.within) for lease in others) or any(
        descendants.oldest(lease_id, by_variable=False) for lease_id in ids
    ):
        return caller
    for lease in reversed(links):
        lifecycle.leave(state, lease.id, Ending(FINISHED))
    return caller._replace(part_of=links[0].caller.part_of or links[0].id)
