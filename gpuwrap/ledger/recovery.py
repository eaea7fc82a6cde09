"""Settle the leases that a glance at /proc cannot: look further, outside the lock."""

import os
import time

from gpuwrap.containers import docker, podman
from gpuwrap.containers.client import Client
from gpuwrap.containers.model import Store
from gpuwrap.ledger import bell, liveness
from gpuwrap.ledger.book import Ledger, bell_name
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.page import Holding
from gpuwrap.ledger.records import Lease
from gpuwrap.system.handover import locate
from gpuwrap.system.watch import wait_for_events

_GRACE_SECONDS = 5.0


def investigate(
    ledger: Ledger, holdings: list[Holding], env: dict[str, str], seconds: float = _GRACE_SECONDS
) -> list[Holding]:
    """Return the holdings that remain, better judged. The next sweep removes the others.

    Each runtime gets `seconds` for all its answers, so one that hangs costs that only once.
    """
    deadlines: dict[str, float] = {}
    remaining = []
    for holding in holdings:
        lease, verdict = holding.lease, holding.verdict
        if verdict.state is State.UNSURE:
            store = _own_store(lease, env)
            if store and lease.container:
                limit = time.monotonic() + min(seconds, _GRACE_SECONDS)
                store.deadline = deadlines.setdefault(lease.container.place, limit)
            verdict = liveness.from_outside(lease, store, kept=holding.kept)
        if verdict.state is State.ENDED:
            ledger.mark_ended(lease)
        else:
            seen = lease._replace(container=verdict.container or lease.container)
            remaining.append(Holding(seen, verdict, holding.kept))
    return remaining


def settle(ledger: Ledger, holdings: list[Holding], env: dict[str, str]) -> bool:
    """For a caller about to give up. Returns whether any of the holdings may have ended."""
    deadline = time.monotonic() + _GRACE_SECONDS
    remaining = investigate(ledger, holdings, env)
    if len(remaining) < len(holdings):
        return True
    # Where only its keeper can tell that the work has just ended, give that a moment.
    doubts = [holding for holding in remaining if holding.verdict.state is State.UNSURE]
    for holding in doubts:
        if (keeper := bell.reach(ledger.folder, bell_name(holding.lease))) is not None:
            wait_for_events([keeper], deadline - time.monotonic())
            os.close(keeper)
    return bool(doubts)


def _own_store(lease: Lease, environment: dict[str, str]) -> Store | None:
    """The store of a lease's container, if this caller would use it anyway.

    Another store would truthfully say that it has no such container. And another user's record must
    not choose what we run or connect to.
    """
    if not (container := lease.container):
        return None
    if container.runtime == "docker":
        trusted = lease.caller.uid == os.geteuid()
        if trusted or container.place in docker.usual_sockets(environment):
            return docker.Daemon(container.place)
    elif container.runtime == "podman" and (path := locate("podman", environment)):
        store = podman.Podman(Client(path, [], environment))
        if store.place == container.place and not podman.is_remote([], environment):
            return store
    return None
