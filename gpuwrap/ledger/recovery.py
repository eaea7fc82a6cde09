"""Settle the leases that /proc alone cannot: ask their runtimes, outside the lock."""

import os
import time

from gpuwrap.ledger import bell, liveness
from gpuwrap.ledger.book import Holding, Ledger, bell_name
from gpuwrap.ledger.liveness import State
from gpuwrap.system.watch import wait_for_events

_KEEPER_SECONDS = 3


def investigate(ledger: Ledger, holdings: list[Holding], env: dict[str, str]) -> list[Holding]:
    """Return the holdings that remain, better judged. The next sweep removes the others."""
    remaining = []
    for holding in holdings:
        verdict = holding.verdict
        if verdict.state is State.UNSURE:
            verdict = liveness.from_outside(holding.lease, env, os.geteuid())
        if verdict.state is State.ENDED:
            ledger.mark_ended(holding.lease)
        else:
            remaining.append(holding._replace(verdict=verdict))
    return remaining


def settle(ledger: Ledger, holdings: list[Holding], env: dict[str, str]) -> bool:
    """For a caller about to give up. Returns whether any of the holdings may have ended."""
    remaining = investigate(ledger, holdings, env)
    if len(remaining) < len(holdings):
        return True
    # Where only its keeper can tell that the work has just ended, give that a moment.
    deadline = time.monotonic() + _KEEPER_SECONDS
    doubts = [holding for holding in remaining if holding.verdict.state is State.UNSURE]
    for holding in doubts:
        if (keeper := bell.reach(ledger.folder, bell_name(holding.lease))) is not None:
            wait_for_events([keeper], deadline - time.monotonic())
            os.close(keeper)
    return bool(doubts)
