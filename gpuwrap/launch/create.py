"""`create`: choose a container's cards, which its runtime cannot change later, and hold none."""

from collections import Counter
from contextlib import suppress
from typing import Any

from gpuwrap.acquire.allocation import Allocation
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.launch.project import Slot
from gpuwrap.ledger import folder, strangers
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.placement.need import LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.runtimes.container import Made
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.launch import Launch
from gpuwrap.settings.request import WHOLE, Share
from gpuwrap.settings.values import Settings


def grant(
    job: Launch[Any], allocation: Allocation, settings: Settings, slot: Slot | None
) -> GrantedCards:
    if not settings.dry_run:
        job.check()
    if slot and allocation.view.need.as_part().is_met_by(slot.cards):
        chosen = allocation.grant(slot.cards)
    else:
        chosen = allocation.grant(choose(allocation, job.earmarked(), settings).cards)
    if not settings.dry_run and (container := job.container()) and (tracker := job.tracker()):
        own = Made("", "", dict.fromkeys(chosen.uuids.split(","), WHOLE), is_running=False)
        with suppress(Unreachable):
            ledger, made = allocation.ledger, [*tracker.made(), own]
            ledger.note_ties(container, made)
    # No lease ever has this id. It marks the container, for the leases that `start` will take.
    return chosen if settings.dry_run else chosen._replace(lease=folder.new_id())


def choose(
    allocation: Allocation, earmarked: list[dict[str, Share]], settings: Settings
) -> LeaseSummary:
    """`earmarked` has the cards of the containers that have been created and not yet started."""
    view = allocation.view
    snapshot = read_snapshot(folder.locate(settings.environment), queue=False)
    while True:
        need = view.need
        demand: Counter[str] = Counter()
        for cards in *earmarked, *(e.cards for e in snapshot.leases if e.within == need.within):
            demand.update(cards)
        loads = strangers.loads(strangers.among(view.gpu_processes, snapshot.leases))
        demand.update({card: WHOLE for card, load in loads.items() if need.is_too_busy(load)})
        chosen = _least_wanted(need, demand, snapshot)
        if not (unchecked := view.unchecked(chosen.cards)):
            return chosen
        view.check(unchecked)


def _least_wanted(need: Need, demand: Counter[str], snapshot: Snapshot) -> LeaseSummary:
    """Choose the cards that would be free first, if the demand for each shrank equally fast.

    Containers created in a row thus get different cards, and can be started together.
    """
    me = WaiterSummary("me", need._replace(within=(), quota=None, job=""))
    can_avoid_drains = Plan([], [me], {}, snapshot.drains).grants
    drained = snapshot.drains if can_avoid_drains else ()
    while not (grants := Plan([LeaseSummary("others", demand)], [me], {}, drained).grants):
        demand -= Counter(dict.fromkeys(demand, WHOLE))
    return grants[me.id]
