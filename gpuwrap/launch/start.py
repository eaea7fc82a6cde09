"""`start` and `restart`: give each container a lease on the cards that it was made for.

The cards of all the stopped ones are waited for as one request, so that two such commands cannot
deadlock. That combined lease is then exchanged for one per container. A container that still has a
lease passes its cards straight to the new one, which this process holds throughout the restart.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpuwrap import this_job
from gpuwrap.acquire.allocation import Allocation, new_caller
from gpuwrap.acquire.cancel import Cancellation, QueueAgain
from gpuwrap.console import Console, quoted
from gpuwrap.errors import Refusal
from gpuwrap.launch import project
from gpuwrap.launch.project import Slot
from gpuwrap.launch.task import Task
from gpuwrap.ledger import folder, keeper
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Caller, Lease
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.container import Phase, Target
from gpuwrap.settings.request import WHOLE, Request, Share, total
from gpuwrap.settings.values import Settings
from gpuwrap.system import programs


def prepare(command: Command, settings: Settings, task: Task) -> None:
    """Return when this process may become the command."""
    if not settings.dry_run:
        programs.require(command.words[0], command.environment)
    program = os.path.basename(command.words[0])
    Start(program, lambda: command.runtime.targets(command).ours, settings, task).run()


class _Containers(NamedTuple):
    """The containers to start, as their runtime has just shown them."""

    targets: list[Target]
    ended_callers: frozenset[str]
    """The leases whose callers had ended before then, and so can have started nothing since."""

    def lease_of(self, target: Target, snapshot: Snapshot) -> Lease | None:
        """The lease that holds a container's cards for it, and is not merely about to end."""
        container, is_up = target.container, target.phase in (Phase.ACTIVE, Phase.STRANDED)
        for lease in reversed(snapshot.leases):
            if not lease.container or lease.mark != container.mark:
                continue
            has_caller = lease.caller.id not in self.ended_callers
            is_starting = has_caller and lease.container.id == container.id
            if (is_up or is_starting) and lease.cards == target.cards:
                return lease
        return None

    def without_lease(self, snapshot: Snapshot) -> list[Target]:
        return [target for target in self.targets if not self.lease_of(target, snapshot)]


class _CancelIfStarted(Cancellation):
    """Another call may start a container that this one waits to start."""

    def __init__(self, ledger: Ledger, seen: _Containers, wanting: list[Target], task: Task):
        name, *aliases = _spellings(wanting)
        super().__init__(name, task.parents, task.cancel_file, aliases=aliases, caller=task.caller)
        self._ledger, self._seen, self._wanting = ledger, seen, wanting

    def check(self) -> None:
        super().check()
        snapshot = self._ledger.read(queue=False)
        if any(self._seen.lease_of(target, snapshot) for target in self._wanting):
            raise QueueAgain


class Start:
    def __init__(
        self,
        program: str,
        targets: Callable[[], list[Target]],
        settings: Settings,
        task: Task,
        slot: Slot | None = None,
    ) -> None:
        self._program, self._targets, self._task, self._slot = program, targets, task, slot
        # What a card must be was decided when the container was made.
        self._settings = settings._replace(memory=0, models=(), capability=None, cuda=None)
        self._console = Console(settings.verbosity)
        self._deadline = time.monotonic() + settings.timeout

    def run(self) -> list[str]:
        """Returns the ids of the new leases."""
        containers = self._inspect()
        if not containers.targets:
            return []
        state = folder.locate(self._settings.environment)
        if self._settings.dry_run:
            if wanting := containers.without_lease(read_snapshot(state)):
                self._allocation(wanting).preview()
            return []

        ledger = Ledger(folder.Folder(state, create=True))
        combined = self._slot and project.take(ledger, self._slot, new_caller(self._program))
        while True:
            with ledger.locked(self._deadline, self._console.note):
                snapshot = ledger.sweep()
                wanting = containers.without_lease(snapshot)
                enough = not wanting or (combined and combined.lease.cards == _total(wanting))
                if combined:
                    ledger.remove(combined.lease)
                    os.close(combined.keeper_fifo)
                leases = self._lease_each(ledger, containers, snapshot, combined) if enough else []
                ledger.wake(ledger.sweep())
            if enough:
                break
            with _CancelIfStarted(ledger, containers, wanting, self._task) as cancellation:
                combined = None
                with suppress(QueueAgain):
                    allocation = self._allocation(wanting, cancellation)
                    allocation.ledger = ledger  # A lease lock is dropped where it was taken.
                    combined = allocation.take()
                containers = self._inspect()  # During a wait, a name can pass to another container.
                Cancellation.check(cancellation)  # Only for a `stop`: the loop sees other starts.

        for target, owned in leases:
            key = owned.lease.caller.id
            # From now on, a `stop` waits for the container to start, and then stops it.
            Cancellation(aliases=_spellings([target])).listen(ledger, key, math.inf, self._console)
            ledger.flush(owned.lease)
            keeper.start(ledger, owned, target.tracker)
            if target.policy:
                target.tracker.set_policy(target.container.id, target.policy)
            self._console.detail(f"lease {key} holds the GPUs of {_names([target])}")
        return [owned.lease.caller.id for _, owned in leases]

    def _inspect(self) -> _Containers:
        leases: list[Lease] = []
        with suppress(Refusal):  # A faulty ledger must not block containers that need no GPU.
            leases = read_snapshot(folder.locate(self._settings.environment), queue=False).leases
        ended = frozenset(e.caller.id for e in leases if not e.caller.process.life().alive)
        return _Containers(self._targets(), ended)

    def _allocation(self, wanting: list[Target], cancel: Cancellation | None = None) -> Allocation:
        cards = _total(wanting)
        for card, share in cards.items():
            if share > WHOLE:
                raise Refusal(
                    f"{_names([each for each in wanting if card in each.cards])} cannot run"
                    f" together, since they were made for the same GPU, {card}",
                    "Start them one at a time: each then waits for the last to stop.",
                )
        origin = f"the container {_names(wanting[:1])}" if len(wanting) == 1 else _names(wanting)
        asked = Request(origin, named=tuple(cards), shares=tuple(cards.items()))
        settings = self._settings._replace(timeout=max(self._deadline - time.monotonic(), 0))
        if any(target.phase is Phase.ACTIVE for target in wanting):
            settings = settings._replace(tolerance=None)  # Do not wait for its own processes.
        names = ", ".join(each.container.name for each in wanting)
        caller = self._caller(this_job.current.id, names)._replace(task=self._task.name or names)
        allocation = Allocation(asked, settings, caller, self._console, cancel)
        allocation.hint = (
            "a stopped container is tied to the GPUs that it was made for; for any free ones,"
            " remove it and run it again (`commit` keeps its files)"
        )
        return allocation

    def _caller(self, key: str, container: str) -> Caller:
        name = self._task.name or self._settings.name or container
        return new_caller(self._program, self._task.name, key=key, name=name)

    def _lease_each(
        self, ledger: Ledger, now: _Containers, snapshot: Snapshot, combined: OwnedLease | None
    ) -> list[tuple[Target, OwnedLease]]:
        """Give each container a lease, from its last or the combined one. The lock is held."""
        leases: list[tuple[Target, OwnedLease]] = []
        passed_on = set()
        for target in now.targets:
            if not (source := now.lease_of(target, snapshot)):
                assert combined
                source = combined.lease
            elif source.caller.id in passed_on:
                continue  # One lease follows all the containers that have its mark.
            else:
                passed_on.add(source.caller.id)
                if source.caller.process.in_view and source.caller.id in now.ended_callers:
                    ledger.mark_ended(source)
                else:  # Its caller still has a right to the cards, so the new lease goes inside it.
                    source = source._replace(within=(*source.within, source.caller.id))
                source = source._replace(waited=0)
            lease = source._replace(
                caller=self._caller("" if leases else this_job.current.id, target.container.name),
                ending=None,
                keeper_records=True,
                cards=target.cards,
                since=time.time_ns(),
                container=target.container,
            )
            leases.append((target, OwnedLease(lease, ledger.add(lease))))
        return leases


def _total(targets: list[Target]) -> dict[str, Share]:
    return total(target.cards for target in targets)


def _spellings(targets: list[Target]) -> list[str]:
    """The names and ids by which `stop` may refer to these containers."""
    containers = [target.container for target in targets]
    return [word for each in containers for word in (each.name, each.id, each.id[:12])]


def _names(targets: list[Target]) -> str:
    return " and ".join(quoted(target.container.name) for target in targets)
