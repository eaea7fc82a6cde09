"""Find out which leases each process on a card belongs to, and remember it while it runs."""

from typing import NamedTuple

from gpuwrap.ledger import strangers
from gpuwrap.ledger.records import Lease
from gpuwrap.ledger.sampling.leases import Leases


class Owner(NamedTuple):
    """What is known about one process."""

    leases: frozenset[str] = frozenset()
    """The card's holders that it is certain to be part of."""
    is_seen: bool = True
    """Whether /proc shows it. If not, it may be anyone's."""
    is_job: bool = True
    """False for the like of a display server."""
    visitor: str = ""
    """The lease that it is part of, if that was not granted this card."""


class Owners:
    def __init__(self, card: str, leases: Leases) -> None:
        self._card = card
        self._leases = leases
        self._owners: dict[int, Owner] = {}
        self._compared: list[Lease] = []
        """The holders that the processes in `_owners` have been compared with."""

    def of(self, pids: set[int]) -> dict[int, Owner]:
        known = {pid: self._owners[pid] for pid in pids if pid in self._owners}
        is_settled = all(each.leases or each.visitor or not each.is_job for each in known.values())
        if len(known) < len(pids) or not is_settled:
            self._leases.refresh()  # Its lease may be new, or have learnt its container's process.
        holders = self._leases.holders
        if len(known) < len(pids) or holders != self._compared:
            changed = [lease for lease in holders if lease not in self._compared]
            known = {pid: self._find(pid, known.get(pid), changed) for pid in pids}
        self._owners, self._compared = known, holders
        return known

    def _find(self, pid: int, before: Owner | None, changed: list[Lease]) -> Owner:
        holders = self._leases.holders
        identified = strangers.identify({self._card: [(pid, None)]}, [])
        if not identified:
            return Owner(is_job=False)
        earlier = before.leases & {lease.id for lease in holders} if before else frozenset()
        if not identified[0].name:
            return Owner(leases=earlier, is_seen=False)
        found = strangers.leases_of(pid, changed if before else holders)
        if leases := earlier | {lease.id for lease in found}:
            return Owner(leases=leases)
        if any(map(strangers.cannot_tell, holders)):
            return Owner()
        visitor = strangers.lease_of(identified[0], self._leases.every)
        return Owner(visitor=visitor.id if visitor else "")
