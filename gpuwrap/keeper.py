"""The keeper: a detached process that releases a lease as soon as its work ends.

It makes release prompt, and is never the only proof. If it dies, the next caller judges the lease.
"""

import os
from contextlib import suppress

from gpuwrap.containers.model import Store
from gpuwrap.errors import Refusal
from gpuwrap.ledger import liveness
from gpuwrap.ledger.book import Ledger
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Lease
from gpuwrap.ledger.waiting import Hold
from gpuwrap.system import children
from gpuwrap.system.watch import Watch, wait_for_any

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 2.0
_IDLE_SECONDS = 60.0


def start(ledger: Ledger, hold: Hold, store: Store | None) -> None:
    """Leave a keeper behind for the work that this process is about to become."""
    try:
        if store:
            store.check()  # A daemon can stop during a long wait.
    except Refusal:
        release(ledger, hold.lease)
        raise
    if os.getpid() == 1:
        return  # The job would inherit the keeper as a child, and take it down when it ends.
    client = Watch.on_self()

    def keep() -> None:
        os.chdir("/")
        with suppress(OSError), open("/proc/self/comm", "w") as name:
            name.write("gpuwrap-keeper")
        if store:
            _follow_container(ledger, hold.lease, store, client)
        while not client.ended():
            wait_for_any([client], _IDLE_SECONDS)
        release(ledger, hold.lease)

    children.detach(keep, [ledger.folder.descriptor, hold.bell, *client.descriptors])


def release(ledger: Ledger, lease: Lease) -> None:
    if ledger.has(lease):  # Otherwise a caller has swept it, and woken the queue.
        with ledger.locked():
            ledger.mark_ended(lease)
            ledger.wake(ledger.sweep())


def _follow_container(ledger: Ledger, lease: Lease, store: Store, client: Watch) -> None:
    """Return when both the client and its container have ended.

    The runtime is asked until it shows a process, and then again when that ends. Holding no
    connection open in between is what lets a keeper sleep through a restart of the daemon.
    """
    pause = _FIRST_PAUSE
    while True:
        client_ended = client.ended()
        verdict = liveness.from_runtime(lease, store, client_ended=client_ended)
        if verdict.state is State.ENDED or not ledger.has(lease):  # A `restart` takes it over.
            return
        if verdict.container and verdict.container != lease.container:
            lease = lease._replace(container=verdict.container)
            _amend(ledger, lease)

        process = lease.container and lease.container.process
        running = Watch.on(process) if process else None
        watches = [watch for watch in (None if client_ended else client, running) if watch]
        wait_for_any(watches, _IDLE_SECONDS if running else pause)
        changed = running or client.ended() != client_ended
        pause = _FIRST_PAUSE if changed else min(pause * 1.5, _LONGEST_PAUSE)
        if running:
            running.close()


def _amend(ledger: Ledger, lease: Lease) -> None:
    """Record the container's process, so that those who cannot ask its runtime can judge it."""
    with suppress(Refusal, OSError):  # On a full disk the old record still holds the cards.
        if ledger.has(lease):
            with ledger.locked():
                if ledger.has(lease):
                    ledger.rewrite(lease)
            ledger.flush(lease)
