"""What a launch knows about the node: its pool, its need, and who computes on the cards."""

import time

from gpuwrap.devices import pool, probe
from gpuwrap.devices.model import Node
from gpuwrap.devices.pool import PoolChoice
from gpuwrap.ledger import lock, strangers
from gpuwrap.ledger.book import peek
from gpuwrap.ledger.records import Lease
from gpuwrap.placement.matching import Match
from gpuwrap.placement.need import Need
from gpuwrap.request import Criteria, Request


class Survey:
    """Raises `Impossible`, at first or on a refresh, if the request can never be met."""

    def __init__(
        self,
        request: Request,
        criteria: Criteria,
        choice: PoolChoice | None,
        tolerance: int | None,
        state: str,
        environment: dict[str, str],
    ) -> None:
        self._state = state
        self._tolerance = tolerance
        node = probe.discover(topology=True, meanwhile=lock.load)
        allowed = pool.resolve(node, environment, choice)
        enclosing = environment.get("GPUWRAP_LEASE")
        leases = self._leases(node, wanted=bool(enclosing))
        parent = next((lease.held for lease in leases if lease.caller.id == enclosing), None)
        if parent:
            allowed = allowed.inside(parent.id, tuple(parent.cards))
        self._adopt(Match(request, criteria, allowed, node, parent), leases)

    def refresh(self) -> None:
        """Look again after a wait, in which cards can fail and strangers arrive."""
        old = self.match
        if not old.node.vendors:
            return
        node = probe.discover(topology=False)._replace(distances=old.node.distances)
        # Indices are not read again: if a card has dropped out, they would mean others now.
        named = tuple(self.need.uuids) if old.request.named else ()
        new = old._replace(
            request=old.request._replace(named=named), pool=old.pool.as_in(node), node=node
        )
        self._adopt(new, self._leases(node))

    def _adopt(self, match: Match, leases: list[Lease]) -> None:
        self.match = match
        self.need: Need = match.need()._replace(tolerance=self._tolerance)
        self.occupants = strangers.identify(match.node.uses, leases)
        self.taken = time.monotonic()

    def _leases(self, node: Node, *, wanted: bool = False) -> list[Lease]:
        return peek(self._state).leases if wanted or any(node.uses.values()) else []
