"""Why a waiter stands where it does, for its own line and for `gpuwrap status`."""

import time
from collections import defaultdict

from gpuwrap.ledger.records import Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import duration
from gpuwrap.placement.standing import Member, enclosing, holdings, scope_of
from gpuwrap.settings.request import WHOLE


class Fairness:
    def __init__(self, snapshot: Snapshot) -> None:
        leases = [lease.summary for lease in snapshot.leases]
        self._scopes, self._held = enclosing(leases), holdings(leases)
        self._standings = snapshot.standings.at(time.time_ns(), leases)
        self._overtaken = _overtaken(snapshot.contenders)

    def recent_use(self, waiter: Waiter) -> float:
        """The GPU-seconds that count against the waiter's user, running jobs included."""
        return self._standings.of(self._member(waiter)).use / 10**9

    def explain(self, waiter: Waiter, *, is_own: bool = False) -> str:
        """Empty unless another user's waiter has come later, and yet is ahead."""
        if waiter.id not in self._overtaken:
            return ""
        held, use = self._held[self._member(waiter)] / WHOLE, self.recent_use(waiter)
        who, has, holds = ("you", "have", "hold") if is_own else ("its user", "has", "holds")
        facts = [f"{holds} {round(held, 3):g} GPU{'s' * (held != 1)}"] if held else []
        facts += [f"{has} lately had {duration(use)} of GPU time"] if use >= 1 else []
        return f"fair share: {who} {' and '.join(facts)}" if facts else "users take turns"

    def _member(self, waiter: Waiter) -> Member:
        return Member(scope_of(waiter.need.within, self._scopes), waiter.caller.user)


def _overtaken(queue: list[Waiter]) -> set[str]:
    """The waiters that are behind a later arrival of another user's, for some card."""
    latest: dict[object, dict[int, int]] = defaultdict(dict)  # By queue and card, then by user.
    found = set()
    for waiter in queue:
        need, user = waiter.need, waiter.caller.user
        for card in need.uuids:
            arrivals = latest[need.within or need.job, card]
            if any(other != user and since > waiter.since for other, since in arrivals.items()):
                found.add(waiter.id)
            arrivals[user] = max(arrivals.get(user, 0), waiter.since)
    return found
