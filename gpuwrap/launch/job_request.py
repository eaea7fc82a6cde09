"""What one job asks for, the pool that can serve it, and its wait for a lease.

`run --replace` may have the cards of the container that it removes. Both leases hold those cards
until that container has gone, so a launch that fails frees nothing.
"""

import os
import time
from contextlib import suppress
from typing import Any

from gpuwrap import this_job
from gpuwrap.acquire.allocation import Allocation, new_caller
from gpuwrap.acquire.cancel import Cancellation, QueueAgain
from gpuwrap.console import Console
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.launch.task import POLL_SECONDS, Task
from gpuwrap.ledger import folder, lifecycle
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Lease
from gpuwrap.phrases import gpus
from gpuwrap.placement.matching import Impossible
from gpuwrap.runtimes import wishes
from gpuwrap.runtimes.container import Container
from gpuwrap.runtimes.launch import Launch
from gpuwrap.settings.request import DEFAULT, Request
from gpuwrap.settings.values import Settings


class JobRequest:
    def __init__(self, job: Launch[Any], settings: Settings, task: Task, console: Console) -> None:
        self._job, self._task, self._console = job, task, console
        self._settings = settings._replace(vendor=job.spec.vendor)
        self._deadline = time.monotonic() + settings.timeout
        environments = settings.environment, job.environment
        self.request, self._is_wish, self._note = wishes.settle(
            job.spec, task.request or settings.request, settings.fallback, environments
        )

    def allocation(self, cancellation: Cancellation | None = None) -> Allocation:
        """Raises `Impossible` if the pool can never meet the request."""
        job, task, console = self._job, self._task, self._console
        program, name = job.program, self._settings.name or job.title
        key = this_job.current.id
        caller = new_caller(program, task.name, task.folder, key=key, name=task.name or name)
        settings = self._settings = self._settings._replace(replaces=self._replaced_leases())

        def allocation_for(asked: Request) -> Allocation:
            allocation = Allocation(asked, settings, caller, console, cancellation)
            if not job.is_attached and console.live and os.isatty(2):
                allocation.hint = "to queue and return at once, put --detach after gpuwrap"
            usable = len(allocation.view.match.pool.usable)
            if self._note:
                console.note(self._note)
            elif job.spec.for_all and asked is DEFAULT and usable > 1:
                console.note(
                    f"{job.spec.for_all} gets 1 of the pool's {gpus(usable)};"
                    " for more, use gpuwrap -n COUNT or -n all"
                )
            return allocation

        try:
            return allocation_for(self.request)
        except Impossible:
            # Without gpuwrap, a list of more cards than there are gets all that there are.
            if self._is_wish and self.request.size != 1:
                with suppress(Impossible):
                    return allocation_for(self.request._replace(size=None))
            raise

    def wait_for_lease(
        self, allocation: Allocation, cancellation: Cancellation
    ) -> tuple[Allocation, OwnedLease]:
        """A job that has to queue again gets a new allocation, so that is returned too."""
        task, match = self._task, allocation.view.match
        # A trial, so that a command that cannot be rewritten is refused before it waits.
        cards = match.pool.pick(tuple(allocation.view.need.uuids[:1]))
        self._job.rewrite(
            GrantedCards(cards, vendors=match.node.vendors),
            self._settings.patterns,
            self._settings.cdi,
        )
        task.before_wait()
        while True:
            with suppress(QueueAgain):
                owned = allocation.take(self._container)
                if task.after_wait():
                    return allocation, owned
                lifecycle.give_up(allocation.ledger, owned)
                self._console.note(
                    "other tasks have this one's memory; it will queue again after them"
                )
            while task.lacks_memory():
                cancellation.check()
                time.sleep(POLL_SECONDS)
            left = max(self._deadline - time.monotonic(), 0)
            self._settings = self._settings._replace(timeout=left)
            allocation = self.allocation(cancellation)

    def _container(self) -> Container | None:
        """Called before each try. A lease to be replaced that has ended by itself does no harm."""
        assumed, now = set(self._settings.replaces), set(self._replaced_leases())
        spared = assumed - now
        if now - assumed or (spared and any(each.caller.id in spared for each in self._leases())):
            raise QueueAgain  # The container has lost its name, or another has taken it.
        return self._job.container()

    def _replaced_leases(self) -> tuple[str, ...]:
        """The ids of the leases that the job would end, if it started now."""
        if not (old := self._job.replaced()):
            return ()
        return tuple(
            lease.caller.id
            for lease in self._leases()
            if lease.container
            and (lease.container.place, lease.mark) == (old.place, old.mark)
            and lease.container.id in ("", old.id)
        )

    def _leases(self) -> list[Lease]:
        return read_snapshot(folder.locate(self._settings.environment), queue=False).leases
