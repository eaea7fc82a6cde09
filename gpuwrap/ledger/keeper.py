"""The keeper: a detached process that releases a lease as soon as its work ends.

It only makes the release prompt: if it dies, the next caller judges the lease instead.
While the work goes on, it restores the lease's record if that is deleted or damaged, and sees that
the lease's cards are sampled.
"""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any, NamedTuple

from gpuwrap import runtimes
from gpuwrap.errors import Refusal
from gpuwrap.ledger import crash, fifo, work
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.lifecycle import OwnedLease, release, restore
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.sampling.start import Samplers
from gpuwrap.runtimes.container import Tracker
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.settings import intervals
from gpuwrap.system import children, descendants
from gpuwrap.system.ending import FAILED, FINISHED, KILLED, STOPPED, Ending
from gpuwrap.system.processes import Life, Process
from gpuwrap.system.watch import Watch, wait_for_any

_FIRST_PAUSE = 0.02
# Nothing can be released while the client lives, and asking the runtime would slow the client down.
_CLIENT_PAUSE = 0.5
_IDLE_SECONDS = 60.0
# A fault of the machine that lasts through this many tries in a row counts as a crash.
_MOST_TRIES = 30


class Beside(NamedTuple):
    """Something that a keeper holds for as long as it lives."""

    descriptors: list[int]
    """These stay open in the keeper."""
    context: Callable[[], AbstractContextManager[object]]
    """The keeper enters this first, and leaves it after the release."""


def start(
    ledger: Ledger, owned: OwnedLease, tracker: Tracker | None, beside: Beside | None = None
) -> None:
    """Fork the keeper of a lease, or release the lease if that fails.

    The keeper takes the lease's FIFO and lease lock over from this process. It watches the lease's
    `caller.process`, which is this process unless it has queued on behalf of a program.
    """
    lease = owned.lease
    descendants.untag()  # From here on, an enclosing lease no longer covers this process.
    try:
        tracker = tracker.at(lease.container) if tracker and lease.container else None
        if tracker:
            tracker.check()  # A daemon can stop during a long wait.
        if children.can_detach():
            _fork(ledger, owned, tracker, beside or Beside([], nullcontext))
    except (Refusal, OSError):
        release(ledger, lease, Ending(FAILED, Refusal.status))
        raise
    if lease.work.covers_descendants and not lease.caller.by_variable:
        descendants.tag(lease.id)


def _fork(ledger: Ledger, owned: OwnedLease, tracker: Tracker | None, beside: Beside) -> None:
    lease, locks = owned.lease, ledger.folder.lease_locks
    process = lease.caller.process
    client = Watch.on_self() if process == Process.current() else Watch.on(process)
    if not client and process.life() is not Life.DEAD:
        return  # A keeper could not tell when it ends, so whoever can see it must judge the lease.

    def main() -> None:
        os.chdir("/")
        locks.forget_all_but(lease.id)
        with beside.context():
            _Keeper(ledger, owned, tracker, client).run()

    kept = [ledger.folder.descriptor, *locks.descriptors(lease.id), owned.keeper_fifo]
    kept += beside.descriptors + (client.descriptors if client else [])
    children.detach(main, kept, "gpuwrap-keeper")
    locks.hand_over(lease.id)
    os.close(owned.keeper_fifo)
    if client:
        client.close()


class _Keeper:
    def __init__(
        self, ledger: Ledger, owned: OwnedLease, tracker: Tracker | None, client: Watch | None
    ) -> None:
        self._samplers = Samplers(ledger, owned.lease)
        self._ledger = ledger
        self._lease = owned.lease
        self._fifo = owned.keeper_fifo
        self._tracker = tracker
        self._client = client
        """On the caller's process. None if that had ended before the keeper began."""

    def run(self) -> None:
        """Keep the lease. After a fault, start again: every step of `_keep` can be repeated."""
        failures = 0
        while True:
            began = time.monotonic()
            try:
                return self._keep()
            except Exception as error:
                failures = failures + 1 if time.monotonic() - began < _IDLE_SECONDS else 1
                is_passing = isinstance(error, Refusal | OSError | MemoryError)
                if failures == _MOST_TRIES or not is_passing:
                    return crash.record(self._ledger, self._lease.id, error)
            time.sleep(intervals.KEEPER_RETRY)

    def _keep(self) -> None:
        while not (self._lease.container or self._client_ended() or self._is_released()):
            self._wait(self._live_client(), _IDLE_SECONDS)
        self._read_record()  # The client may have attached a container just before it ended.
        ending = None
        while True:
            if self._lease.container:
                ending = self._follow_container()
            had_descendants = self._follow_descendants()
            # A descendant may have started a container that has the lease's label.
            if not (had_descendants and self._lease.container):
                break
        if not self._lease.container:
            ending = self._lease.ending or self._client_ending()
        release(self._ledger, self._lease, ending)

    def _follow_descendants(self) -> bool:
        """Return when all that the job started has ended, or the lease has been released.

        Returns whether there was any such process.
        """
        pause, found_any = _FIRST_PAUSE, False
        while self._work.covers_descendants and not self._is_released():
            survivor = self._work.of_descendants(has_keeper=False).survivor
            if not survivor:
                break
            found_any = True
            if survivor != self._lease.survivor:
                self._amend(survivor=survivor)
            if watch := Watch.on(survivor):
                with closing(watch):
                    self._wait([watch], pause)
            elif survivor.life() is not Life.DEAD:
                self._wait([], intervals.KEEPER_RETRY)
            # Search again now and then: the survivor may have become a helper, or taken a lease.
            pause = min(pause * 2, _IDLE_SECONDS)
        return found_any

    def _follow_container(self) -> Ending | None:
        """Return when both the client and its container have ended, with how that ended, if known.

        The runtime is asked until it names the container's process, and again when that ends. No
        connection stays open in between, so a restart of the daemon does not disturb the keeper.
        """
        pause, watched, has_outlived_client = _FIRST_PAUSE, None, False
        while True:
            if client := self._live_client():
                self._sleep(client, _CLIENT_PAUSE)
            if self._is_withdrawn():
                return None
            client_ended = self._client_ended()
            verdict = self._work.from_runtime(self._tracker, client_ended=client_ended)
            # It is released if a `restart` has moved the cards to a new lease.
            if verdict.state is State.ENDED or self._is_released():
                if verdict.container:  # It still exists, and can be started again.
                    self._note_ties()
                own = None if has_outlived_client else self._client_ending()
                return self._ending_of_container(verdict.ending, own, watched)
            if verdict.container:
                seen = self._lease.with_container(verdict.container).container
                if seen != self._lease.container:
                    self._amend(container=seen)

            process = self._lease.container and self._lease.container.process
            running = Watch.on(process) if process else None
            has_outlived_client |= client_ended and bool(running)
            watches = [] if client_ended else self._live_client()
            if running:
                with closing(running):
                    self._wait([*watches, running], _IDLE_SECONDS)
                    if running.ended():
                        watched = self._ending_of_process(running)
            else:
                self._wait(watches, pause)
            has_changed = running or self._client_ended() != client_ended
            pause = _FIRST_PAUSE if has_changed else min(pause * 1.5, intervals.KEEPER_RETRY)

    def _ending_of_process(self, first: Watch) -> Ending | None:
        """How the container's first process has ended this instant, as far as the kernel shows."""
        ending = first.ending()
        is_finished = ending and ending.outcome == FINISHED
        if self._tracker and not is_finished and self._contained.is_being_stopped(self._tracker):
            return Ending(STOPPED, ending.status if ending else None)
        return ending

    def _ending_of_container(
        self, told: Ending | None, client: Ending | None, watched: Ending | None
    ) -> Ending:
        """How a container ended, given what its runtime has told, and its client and process."""
        ending = told or self._ending_of_removed(client, watched)
        if watched and watched.outcome == STOPPED and ending.outcome != FINISHED:
            return ending._replace(outcome=STOPPED)
        return told or self._contained.with_cause(ending, self._tracker)

    def _ending_of_removed(self, client: Ending | None, watched: Ending | None) -> Ending:
        """How a container that no longer exists ended, given how its client and its process did."""
        contained = self._contained
        if client and client.outcome != KILLED and contained.container.is_attached:
            return Ending.of_container(client.status or 0)
        with suppress(Unreachable):
            code = contained.last_exit_code(self._tracker) if self._tracker else None
            if code is not None:
                return Ending.of_container(code)
        if watched:
            return watched
        if client and client.status and not contained.container.process:  # It never ran.
            return client
        return self._lease.ending or Ending()

    def _note_ties(self) -> None:
        if self._tracker and self._lease.container:
            with suppress(Unreachable):
                self._ledger.note_ties(self._lease.container, self._tracker.made())

    @property
    def _work(self) -> work.Processes:
        return work.of(self._lease.caller, self._lease.container, self._lease.survivor)

    @property
    def _contained(self) -> work.Contained:
        contained = self._work
        assert isinstance(contained, work.Contained)
        return contained

    # The client.

    def _live_client(self) -> list[Watch]:
        """The watch on the client, unless that has left its lease. It may have ended."""
        return [self._client] if self._client and not self._lease.caller.has_left else []

    def _client_ended(self) -> bool:
        return all(watch.ended() for watch in self._live_client())

    def _client_ending(self) -> Ending | None:
        return self._client.ending() if self._client and self._live_client() else None

    # The record.

    def _is_released(self) -> bool:
        return self._ledger.is_released(self._lease)

    def _is_withdrawn(self) -> bool:
        ended = self._ledger.find(self._lease.id, Kind.ENDED)
        return bool(ended and ended.is_withdrawn)

    def _read_record(self) -> None:
        """Take over what the lease's own user has changed, so that a restored record has it too."""
        lease = self._lease
        stored = self._ledger.find(lease.id) or self._ledger.find(lease.id, Kind.ENDED)
        if not stored or stored.caller.uid != lease.caller.uid:
            return
        lease = lease._replace(cards=stored.cards)
        if stored.caller.has_left:
            lease = lease._replace(caller=stored.caller, ending=stored.ending)
        if stored.container and not lease.container:
            runtime = runtimes.get(stored.container.runtime)
            self._tracker = runtime.tracker(stored.container, lease.caller.uid, dict(os.environ))
            lease = lease._replace(container=stored.container, shares_label=stored.shares_label)
        self._lease = lease

    def _amend(self, **changes: Any) -> None:
        """Record the process that holds the cards, for other callers that could not find it."""
        self._lease = self._lease._replace(**changes)
        with suppress(Refusal, OSError):  # On a full disk the old record still holds the cards.
            if self._ledger.has(self._lease.id, Kind.LEASE):
                with self._ledger.change() as change:
                    change.amend(self._lease.id, **changes)
                self._ledger.flush(self._lease)

    # Sleeping.

    def _wait(self, watches: list[Watch], seconds: float) -> None:
        """Sleep until a process ends or there is news, or for `seconds`. Restore the record."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._sleep(watches, min(left, intervals.RESTORE)):
                return
            # After a `restart` the old process is awaited all the same, to learn how it ends.
            if (self._lease.survivor or not self._lease.container) and self._is_released():
                return
            before = self._lease
            self._read_record()
            if self._lease != before:
                return  # The FIFO was deleted, so no wake-up came.
            new_fifo = restore(self._ledger, self._lease)
            if new_fifo is not None:
                os.close(self._fifo)
                self._fifo = new_fifo

    def _sleep(self, watches: list[Watch], seconds: float) -> bool:
        """Sleep for at most `seconds`. Returns whether a process has ended or a wake-up came."""
        wait_for_any(watches, min(seconds, self._samplers.seconds_until_first), [self._fifo])
        if fifo.receive(self._fifo):
            self._read_record()
            return True
        if any(watch.ended() for watch in watches):
            return True
        self._samplers.ensure(self._lease)
        return False
