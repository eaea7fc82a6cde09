"""Wants, worked out against the pool and the lease that the caller runs inside.

Every function here raises `Impossible` if a want can never be met.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.acquire.want import Want
from gpuwrap.gpus import pool
from gpuwrap.gpus.device import Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import gpus
from gpuwrap.placement.matching import Impossible, Match, NeverTogether, combine
from gpuwrap.placement.need import LeaseSummary, Need
from gpuwrap.placement.sharing import Arrangement, arrange
from gpuwrap.settings.request import WHOLE, Share
from gpuwrap.settings.values import DEFAULT_TOLERANCE


class Resolved(NamedTuple):
    """One want."""

    want: Want
    pool: Pool
    """Its whole pool. `match.pool` is the part of that inside any enclosing lease."""
    match: Match
    need: Need


class Resolution(NamedTuple):
    """All the wants of one call."""

    parts: tuple[Resolved, ...]
    need: Need
    """What the queue is asked for. It is granted whole or not at all."""
    arrangement: Arrangement | None = None
    """For the containers of one project, if some of their cards are settled already."""
    project_leases: frozenset[str] = frozenset()
    """The ids of that project's leases, as they were when this was worked out."""

    def split(self, planned: LeaseSummary) -> list[dict[str, Share]]:
        """Each want's cards, from what the queue has granted."""
        pinned, chosen = self.arrangement.pinned if self.arrangement else {}, iter(planned.parts)
        return [pinned.get(at) or next(chosen) for at in range(len(self.parts))]

    @property
    def node(self) -> Node:
        return self.parts[0].match.node

    @property
    def pool(self) -> Pool:
        """The cards of all the wants' pools."""
        devices = dict.fromkeys(device for part in self.parts for device in part.pool.devices)
        return self.parts[0].pool._replace(devices=tuple(devices))


def resolve(wants: Sequence[Want], node: Node, snapshot: Snapshot) -> Resolution:
    return _together([_resolve_or_shrink(want, node, snapshot) for want in wants], snapshot)


def resolve_again(old: Resolution, node: Node, snapshot: Snapshot) -> Resolution:
    """Work the wants out for the same cards, in the state that those now have."""
    return _together([_resolve_again(part, node, snapshot) for part in old.parts], snapshot)


def project_leases(wants: Sequence[Want], snapshot: Snapshot) -> dict[str, dict[str, Share]]:
    """The cards of the leases that belong to the same project as the wants, and stay, by id."""
    project = _project_of(wants)
    replaced = {lease_id for want in wants for lease_id in want.replaces}
    # Another `up` that has set cards aside for one of these services is about to create it.
    planned = {want.task for want in wants if not want.container}
    return {
        lease.id: lease.cards
        for lease in snapshot.leases
        if project
        and (lease.project, lease.caller.uid) == (project, os.geteuid())
        and lease.id not in replaced
        and (lease.container or lease.caller.task not in planned)
    }


def _project_of(wants: Sequence[Want]) -> str:
    """Empty unless all belong to one project. Borrowers share their job's cards anyway."""
    projects = {"" if want.borrows else want.project for want in wants}
    return projects.pop() if len(projects) == 1 else ""


def _together(resolved: list[Resolved], snapshot: Snapshot) -> Resolution:
    wants, needs = [each.want for each in resolved], [each.need for each in resolved]
    held = project_leases(wants, snapshot)
    alone = Resolution(tuple(resolved), needs[0], project_leases=frozenset(held))
    if len(resolved) == 1 and not held:
        return alone
    match = combine([each.match for each in resolved], needs)
    parts, arrangement = tuple(need.as_part() for need in needs), None
    if _project_of(wants):
        if not (arrangement := arrange(parts, held, match.capacities, snapshot.drains)):
            # While other containers are made anew, their old and new leases both count. One that
            # only takes its predecessor's place will fit again when their old ones have ended.
            old = [lease.cards for lease in snapshot.leases if lease.id in wants[0].replaces]
            if len(parts) == 1 and any(map(parts[0].is_met_by, old)):
                return alone
            raise NeverTogether(len(match.capacities))
        parts = arrangement.parts
    if len(resolved) == 1 and not (arrangement and arrangement.pinned):
        return alone
    tolerances = [need.tolerance for need in needs if need.tolerance is not None]
    never_busy = [card for need in needs if need.tolerance is None for card in need.uuids]
    times = [need.time for need in needs if need.time]
    replaced = [lease_id for need in needs for lease_id in need.replaces]
    overlapped = arrangement.overlaps if arrangement else ()
    need = match.of_parts(parts, may_overlap=needs[0].borrows)._replace(
        tolerance=max(tolerances, default=None),
        never_busy=tuple(dict.fromkeys(never_busy)),
        time=max(times) if len(times) == len(needs) else None,
        priority=max(each.priority for each in needs),
        replaces=tuple(dict.fromkeys([*replaced, *overlapped])),
        quota=needs[0].quota,
        borrows=needs[0].borrows,
    )
    _check_quota(need, "this command", snapshot)
    return alone._replace(need=need, arrangement=arrangement)


def _resolve_or_shrink(want: Want, node: Node, snapshot: Snapshot) -> Resolved:
    try:
        return _resolve(want, node, snapshot)
    except Impossible:
        # Without gpuwrap, a list of more cards than there are gets all that there are.
        if want.is_wish and want.request.size != 1:
            with suppress(Impossible):
                for_all = want._replace(request=want.request._replace(size=None))
                return _resolve(for_all, node, snapshot)
        raise


def _resolve(want: Want, node: Node, snapshot: Snapshot) -> Resolved:
    allowed = pool.resolve(node, want.settings.environment, want.settings.pool)
    if want.reach:
        allowed = allowed._replace(
            devices=tuple(each for each in allowed.devices if each.uuid in want.reach.cards),
            source=f"what the container {want.reach.container} has of {allowed.source}",
            remedy="Ask for no more than that.",
        )
    return _inside(want, allowed, node, snapshot)


def _resolve_again(old: Resolved, node: Node, snapshot: Snapshot) -> Resolved:
    want, allowed = old.want, old.pool.as_in(old.match.node, node)
    if want.request.named:  # If a card has dropped out, indices would mean other cards now.
        want = want._replace(request=want.request._replace(named=tuple(old.need.uuids)))
    return _inside(want, allowed, node, snapshot)


def _parent(want: Want, snapshot: Snapshot) -> LeaseSummary | None:
    """The lease that encloses the want, if that has any cards."""
    user = os.geteuid()
    # Root may work inside anyone's lease, and anyone inside root's, as under sudo and runuser.
    leases = [
        lease
        for lease in snapshot.leases
        if lease.mark == want.enclosing and (not user or lease.caller.uid in (0, user))
    ]
    # A restart can put a second lease of that mark inside the first.
    return leases[-1].summary if leases and leases[-1].cards else None


def _inside(want: Want, allowed: Pool, node: Node, snapshot: Snapshot) -> Resolved:
    """Match a want to the cards that it can have inside its enclosing lease, or on the node."""
    settings, parent = want.settings, _parent(want, snapshot)
    usable = _narrowed(parent, want, allowed, snapshot)
    match = Match(want.request, want.criteria, usable, node, parent)
    need = match.need()
    is_shared_by_scheduler = need.job and settings.tolerance == DEFAULT_TOLERANCE
    need = need._replace(
        tolerance=None if is_shared_by_scheduler else settings.tolerance,
        quota=settings.policy.max_gpus_per_user,
        time=round(settings.time * 10**9) or None,
        priority=settings.priority,
        replaces=want.replaces,
        borrows=want.borrows and parent is not None,
        reserves=want.reserves,
    )
    _check_quota(need, want.request.origin, snapshot)
    return Resolved(want, allowed, match, need)


def _check_quota(need: Need, origin: str, snapshot: Snapshot) -> None:
    if need.within or not need.quota:
        return
    # Root can reserve more for a user than the limit allows.
    reserved = snapshot.reserved_for(os.geteuid(), [os.getegid(), *os.getgroups()])
    if need.smallest > max(need.quota, len(reserved)) * WHOLE:
        raise Impossible(
            f"{origin} asks for {need.describe()}, but here one user may hold {gpus(need.quota)}",
            "Ask for fewer GPUs. The administrator sets that limit as max_gpus_per_user.",
        )


def _narrowed(parent: LeaseSummary | None, want: Want, allowed: Pool, snapshot: Snapshot) -> Pool:
    if parent:
        inside = allowed.inside(parent.id, tuple(parent.cards))
        # Messages about a command in a container name that container, and not its lease.
        is_containers_own = want.reach and inside.devices == allowed.devices
        return allowed if is_containers_own else inside
    # `-n all` leaves drained cards out. Any other request waits until they are resumed.
    in_service = tuple(each for each in allowed.devices if each.uuid not in snapshot.drains)
    takes_all = want.request.size is None and any(not each.fault for each in in_service)
    return allowed._replace(devices=in_service) if takes_all else allowed
