"""When the waiters will start, as far as stated times show it."""

from collections.abc import Collection, Iterable, Mapping

from gpuwrap.placement.need import LeaseSummary, WaiterSummary
from gpuwrap.placement.planner import Plan

# Each step plans the whole queue, so this keeps a long queue's forecast to about a second.
_MOST_WORK = 50_000


def starts(
    leases: Iterable[LeaseSummary],
    queue: Iterable[WaiterSummary],
    loads: Mapping[str, float],
    drained: Collection[str],
    now: int,
) -> dict[str, int]:
    """By waiter. Each job runs for its time, or for ever if it has none or is overdue."""
    held, waiting, work = list(leases), list(queue), 0
    found: dict[str, int] = {}
    while waiting and (work := work + len(waiting)) <= _MOST_WORK:
        grants = Plan(held, waiting, loads, drained, now).grants
        found |= dict.fromkeys(grants, now)
        held += grants.values()
        waiting = [entry for entry in waiting if entry.id not in grants]
        if not (now := min((each.due for each in held if each.due and each.due > now), default=0)):
            break
        # A job takes the calls inside it along. Those in a reservation run on.
        jobs = {each.id for each in held if each.due == now and not each.reserved}
        held = [each for each in held if each.due != now and jobs.isdisjoint(each.within)]
    return found
