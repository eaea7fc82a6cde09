"""Choose cards for containers that are only created. Nothing is held until they are started."""

from collections import Counter
from collections.abc import Sequence

from gpuwrap.acquire import notes
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import Want
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger import recovery, strangers
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.placement.need import LeaseSummary, Need, WaiterSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.settings.request import WHOLE, Share


def choose(
    wants: Sequence[Want], earmarked: list[dict[str, Share]], waiting: Waiting
) -> list[GrantedCards]:
    """`earmarked` has the cards of the containers that have been created and not yet started."""
    view, snapshot = NodeView(wants, waiting), read_snapshot(waiting.state, queue=False)
    if view.need.better_cards and not waiting.settings.dry_run:
        recovery.settle(waiting.ledger, view.need.better_cards, waiting.settings.environment)
        snapshot = waiting.ledger.read(queue=False)  # Only this reader knows what has ended.
    notes.describe_pool(view.resolution, waiting.console)
    while True:
        need = view.need
        held = [lease.cards for lease in _rivals(need, snapshot, waiting.caller)]
        demand: Counter[str] = Counter()
        for cards in *earmarked, *held:
            demand.update(cards)
        loads = strangers.loads(strangers.among(view.gpu_processes, snapshot.leases))
        demand.update({card: WHOLE for card, load in loads.items() if need.is_too_busy(card, load)})
        reserved = snapshot.reserved_for(waiting.caller.user, waiting.caller.groups)
        chosen = _least_wanted(need.marked(busy=(), offered=reserved), demand, snapshot)
        if not (unchecked := view.unchecked(chosen.cards)):
            parts = zip(view.resolution.parts, view.resolution.split(chosen), strict=True)
            return [notes.describe_grant(part, own, waiting.console) for part, own in parts]
        view.check(unchecked)


def _rivals(need: Need, snapshot: Snapshot, caller: Caller) -> list[Lease]:
    """The leases that divide the same cards, without the reservations that the caller may use."""
    reservations = {lease.id for lease in snapshot.leases if lease.is_reservation}
    return [
        lease
        for lease in snapshot.leases
        if set(lease.within) - reservations == set(need.within) - reservations
        and not (lease.is_reservation and lease.summary.admits(caller.user, caller.groups))
    ]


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
