"""The reservations and drains that have yet to begin, as `gpuwrap status` lists them."""

from collections import defaultdict
from typing import NamedTuple

from gpuwrap.acquire import outlook
from gpuwrap.reports.status_data import NodeStatus
from gpuwrap.settings.request import WHOLE


class Planned(NamedTuple):
    kind: str
    uid: int
    cards: dict[str, float]
    since: int
    until: int | None
    id: str = ""
    holder: str = ""
    """Whom a reservation is for, in words."""
    group: int | None = None
    reason: str = ""


def of(now: NodeStatus) -> list[Planned]:
    """The earliest first. Cards that were drained together make one plan."""
    found = [
        Planned(
            kind="reservation",
            uid=lease.caller.user,
            cards={card: share / WHOLE for card, share in lease.cards.items()},
            since=lease.since,
            until=lease.until,
            id=lease.id,
            holder=outlook.holder_of(lease),
            group=lease.group,
        )
        for lease in now.snapshot.planned
        if now.shows(lease.caller)
    ]
    drained = defaultdict(list)
    for drain in now.snapshot.planned_drains:
        drained[drain.uid, drain.since, drain.until, drain.reason].append(drain.card)
    for (uid, since, until, reason), cards in drained.items():
        shares = dict.fromkeys(sorted(cards), 1.0)
        found += [
            Planned(kind="drain", uid=uid, cards=shares, since=since, until=until, reason=reason)
        ]
    return sorted(found, key=lambda plan: plan.since)
