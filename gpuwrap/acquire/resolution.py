"""A request, worked out against the pool and the lease that the caller runs inside."""

import os

from gpuwrap.gpus import pool
from gpuwrap.gpus.device import Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import gpus
from gpuwrap.placement.matching import Impossible, Match
from gpuwrap.placement.need import LeaseSummary, Need
from gpuwrap.settings.request import WHOLE, Criteria, Request
from gpuwrap.settings.values import DEFAULT_TOLERANCE, Settings


class Resolution:
    """Raises `Impossible`, at first or on an update, if the request can never be met."""

    def __init__(
        self, request: Request, settings: Settings, node: Node, snapshot: Snapshot
    ) -> None:
        self._request, self._settings = request, settings
        self.pool = pool.resolve(node, settings.environment, settings.pool)
        """The whole pool. `match.pool` is the part of it inside any enclosing lease."""
        if settings.reach:
            name, cards = settings.reach
            self.pool = self.pool._replace(
                devices=tuple(each for each in self.pool.devices if each.uuid in cards),
                source=f"what the container {name} has of {self.pool.source}",
                remedy="Ask for no more than that.",
            )
        parent = self._parent(snapshot)
        try:
            self._adopt(request, node, snapshot, parent)
        except Impossible as refusal:
            if not (parent and parent.reserved):
                raise
            # If only the reservation is too small, that is no case for --optional.
            self._adopt(request, node, snapshot, None)
            raise refusal.as_error() from None

    def update(self, node: Node, snapshot: Snapshot) -> None:
        """Work the request out again for the same cards, in the state that they now have."""
        self.pool = self.pool.as_in(self.match.node, node)
        # Indices are not read again: if a card has dropped out, they would mean others now.
        request = self.match.request
        request = request._replace(named=tuple(self.need.uuids) if request.named else ())
        parent = self._parent(snapshot)
        try:
            self._adopt(request, node, snapshot, parent)
        except Impossible:
            if not parent or parent == self.match.parent:
                raise
            self._adopt(request, node, snapshot, None)  # A new reservation must not end the wait.

    def _parent(self, snapshot: Snapshot) -> LeaseSummary | None:
        """The lease that this call runs inside, or else its user's reservation."""
        user, allowed = os.geteuid(), {device.uuid for device in self.pool.devices}
        enclosing = self._settings.environment.get("GPUWRAP_LEASE")
        # Root may work inside anyone's lease, and anyone inside root's, as under sudo and runuser.
        leases = [
            each
            for each in snapshot.leases
            if each.mark == enclosing and (not user or each.caller.uid in (0, user))
        ]
        leases.reverse()  # A restart can put a second lease of that mark inside the first.
        leases += [each for each in snapshot.reservations(user) if allowed & each.cards.keys()]
        return leases[0].summary if leases else None

    def _adopt(
        self, request: Request, node: Node, snapshot: Snapshot, parent: LeaseSummary | None
    ) -> None:
        given, quota = self._settings, self._settings.policy.max_gpus_per_user
        criteria = Criteria(given.models, given.capability, given.cuda, given.memory, given.vendor)
        match = Match(request, criteria, self._narrowed(snapshot, parent), node, parent)
        need = match.need()._replace(tolerance=given.tolerance, quota=quota)
        need = need._replace(time=round(given.time * 10**9) or None, priority=given.priority)
        if need.job and need.tolerance == DEFAULT_TOLERANCE:  # The scheduler shares these cards.
            need = need._replace(tolerance=None)
        if not parent and quota and need.smallest > quota * WHOLE:
            raise Impossible(
                f"{request.origin} asks for {need.describe()}, but here one user may hold"
                f" {gpus(quota)}",
                "Ask for fewer GPUs. The administrator sets that limit as max_gpus_per_user.",
            )
        self.match = match
        borrows = given.borrows and parent is not None and not parent.reserved
        self.need: Need = need._replace(replaces=given.replaces, borrows=borrows)

    def _narrowed(self, snapshot: Snapshot, parent: LeaseSummary | None) -> Pool:
        allowed = self.pool
        if parent:
            inside = allowed.inside(parent.id, tuple(parent.cards))
            if not parent.reserved:  # A container's own lease is no news to one who enters it.
                return (
                    allowed
                    if self._settings.reach and inside.devices == allowed.devices
                    else inside
                )
            allowed = inside
            allowed = allowed._replace(
                source=f"your reservation {parent.id}",
                remedy="Ask for no more than is reserved, or end it with `gpuwrap release`.",
            )
        # `-n all` leaves drained cards out. Any other request waits until they are resumed.
        in_service = tuple(each for each in allowed.devices if each.uuid not in snapshot.drains)
        takes_all = self._request.size is None and any(not d.fault for d in in_service)
        return allowed._replace(devices=in_service) if takes_all else allowed
