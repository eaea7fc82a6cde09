"""The kinds of work that a lease can be for. Each judges whether it has ended.

Every reading of the ledger calls `from_kernel`, which looks only at /proc. For a container that is
often not enough, and `from_runtime` then asks the runtime's `Tracker`. The keeper calls that
itself. Any other process calls `from_outside`, through `recovery`.
"""

import os
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from gpuwrap import runtimes
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.liveness import BUSY, ENDED, State, Verdict
from gpuwrap.runtimes.container import Container, ContainerStatus, Phase, Tracker, label
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.system import descendants, namespaces, processes
from gpuwrap.system.ending import FINISHED, STOPPED, Ending
from gpuwrap.system.processes import Life, Process

# A restarting container shows as exited for an instant, and a start takes a moment to show.
_SECOND_LOOK_SECONDS = 0.25

_DESCENDANTS_UNSEEN = Verdict(State.UNSURE, "processes that it has started may still run")
_INSTANCE_UNSEEN = Verdict(State.UNSURE, "its instance cannot be seen from here")
_MAY_HAVE_OUTLIVED = Verdict(State.UNSURE, "its container may have outlived the client")


class Work(ABC):
    covers_descendants = False
    """Whether the processes that the caller leaves behind hold the cards too."""
    outlasts_reboot = False

    @abstractmethod
    def from_kernel(self, *, has_keeper: bool) -> Verdict:
        """Judge from files in /proc that cannot block. This is quick enough for under the lock."""

    def from_outside(self, tracker: Tracker | None, *, has_keeper: bool) -> Verdict:
        """Judge for a process other than the keeper. This is too slow for under the lock."""
        return self.from_kernel(has_keeper=has_keeper)


class Reservation(Work):
    """Cards that are set aside until a given time. No process keeps them."""

    outlasts_reboot = True

    def __init__(self, until: int) -> None:
        self.until = until

    def from_kernel(self, *, has_keeper: bool) -> Verdict:
        return BUSY if time.time_ns() < self.until else ENDED


class Processes(Work):
    """A command on the host, and all that it starts."""

    covers_descendants = True

    def __init__(self, caller: Caller, survivor: Process | None) -> None:
        self.caller = caller
        self.survivor = survivor

    def from_kernel(self, *, has_keeper: bool) -> Verdict:
        caller = self.caller
        life = caller.life()
        if life.alive:
            return BUSY
        if life is Life.UNSEEN:
            is_here = caller.boot.is_current
            where = "another PID namespace, or hidden" if is_here else caller.boot.host
            alone = "" if has_keeper else ", and its keeper is gone"
            return Verdict(State.UNSURE, f"its process cannot be seen from here ({where}){alone}")
        if not self.covers_descendants or caller.boot.is_over:
            return self._without_processes()
        if self._has_known_survivor():
            return Verdict(State.BUSY, survivor=self.survivor)
        if caller.by_variable:
            return _DESCENDANTS_UNSEEN  # Reading a process's variables can block.
        return self.of_descendants(has_keeper=has_keeper)

    def from_outside(self, tracker: Tracker | None, *, has_keeper: bool) -> Verdict:
        verdict = self.from_kernel(has_keeper=has_keeper)
        if verdict.state is not State.UNSURE:
            return verdict
        caller = self.caller
        life = Life.DEAD if caller.is_gone else namespaces.life(caller.process, caller.uid)
        if life is Life.UNSEEN:
            return verdict
        if life.alive:
            return BUSY
        verdict = self.from_runtime(tracker, client_ended=True, may_use_proc=not has_keeper)
        if verdict.state is State.ENDED and self.covers_descendants and not caller.boot.is_over:
            return self.of_descendants(has_keeper=has_keeper)
        return verdict

    def from_runtime(
        self, tracker: Tracker | None, *, client_ended: bool, may_use_proc: bool = True
    ) -> Verdict:
        """Judge the client and its container, if it has one, but not its descendants.

        If the runtime gives no answer, a caller that `may_use_proc` falls back on /proc, which
        cannot tell an exit from a restart. While the keeper lives, only the keeper may.
        """
        return ENDED if client_ended else BUSY

    def of_descendants(self, *, has_keeper: bool) -> Verdict:
        """Judge by the processes that the job has left, once its own process has ended.

        A caller who cannot see them leaves this to the keeper. If the keeper is gone too, they
        count as ended: a scheduler kills them all together, and would leak a card each time.
        """
        caller = self.caller
        if survivor := descendants.oldest(caller.id, by_variable=caller.by_variable):
            return Verdict(State.BUSY, survivor=survivor)
        if caller.by_variable:
            can_see = os.geteuid() in (0, caller.uid)
        else:
            can_see = processes.sees_processes_of(caller.uid)
        return _DESCENDANTS_UNSEEN if has_keeper and not can_see else ENDED

    def _without_processes(self) -> Verdict:
        """What /proc shows once neither the caller nor a descendant can hold the cards."""
        return ENDED

    def _has_known_survivor(self) -> bool:
        if not (self.survivor and self.survivor.life().alive):
            return False
        # A descendant leaves the job, and drops its tag, when it queues for a lease of its own.
        return self.caller.by_variable or descendants.has_tag(self.survivor.pid, self.caller.id)


class Contained(Processes):
    """Work in a container, which can outlive the runtime's client."""

    def __init__(self, caller: Caller, survivor: Process | None, container: Container) -> None:
        super().__init__(caller, survivor)
        self.container = container
        # The descendants of a runtime's own client are only that runtime's helpers.
        self.covers_descendants = caller.by_variable
        self.outlasts_reboot = container.restarts

    def from_kernel(self, *, has_keeper: bool) -> Verdict:
        if self.container.process and self.container.process.life().alive:
            return BUSY
        return super().from_kernel(has_keeper=has_keeper)

    def last_exit_code(self, tracker: Tracker) -> int | None:
        """The exit code of the work, if its runtime remembers that of a removed container."""
        return tracker.last_exit_code(self.container.mark or self.caller.id)

    def is_being_stopped(self, tracker: Tracker) -> bool:
        """Whether a `stop` is what has ended the work's first process this instant."""
        return tracker.is_being_stopped(self.container)

    def with_cause(self, ending: Ending, tracker: Tracker | None) -> Ending:
        """The same ending, as STOPPED if the runtime remembers an ordinary `stop`."""
        if tracker and ending.outcome != FINISHED:
            with suppress(Unreachable):
                if tracker.was_stopped(self.container.mark or self.caller.id, self.container):
                    return ending._replace(outcome=STOPPED)
        return ending

    def _without_processes(self) -> Verdict:
        if self.caller.boot.is_over and not self.outlasts_reboot:
            return ENDED
        return self._of_first_process()

    def _of_first_process(self) -> Verdict:
        """The end of a container's first process proves nothing, since it may be restarting."""
        return _MAY_HAVE_OUTLIVED

    def _may_run(self) -> bool:
        caller, runtime = self.caller, runtimes.get(self.container.runtime)
        return runtime.may_run(caller.id, caller.process, caller.uid, self.container)


class Instance(Contained):
    """A container that nothing restarts, such as Apptainer's. It ends with its first process."""

    def from_runtime(
        self, tracker: Tracker | None, *, client_ended: bool, may_use_proc: bool = True
    ) -> Verdict:
        caller, container = self.caller, self.container
        if not client_ended:
            return BUSY
        if container.process:
            life = namespaces.life(container.process, caller.uid)
            if life is Life.UNSEEN:
                return _INSTANCE_UNSEEN
            return BUSY if life.alive else ENDED
        can_see = caller.process.in_view and processes.sees_processes_of(caller.uid)
        # Look before asking the runtime, which does not list an instance that is still starting.
        may_run = self._may_run()
        if tracker:
            with suppress(Unreachable):
                if seen := tracker.find(caller.id, container):
                    return Verdict(State.BUSY, container=seen.container)
                can_see = True
        if may_run:
            return BUSY
        return ENDED if can_see else _INSTANCE_UNSEEN

    def with_cause(self, ending: Ending, tracker: Tracker | None) -> Ending:
        """An instance outlasts its programs, however they end. So one that ran has been stopped."""
        is_stopped = self.container.process and ending.outcome != FINISHED
        return ending._replace(outcome=STOPPED) if is_stopped else ending

    def _of_first_process(self) -> Verdict:
        if not self.container.process:
            return _MAY_HAVE_OUTLIVED
        return ENDED if self.container.process.life() is Life.DEAD else _INSTANCE_UNSEEN


class ContainerRun(Contained):
    """A container that its runtime may restart. Only the runtime can say that it has ended."""

    def from_runtime(
        self, tracker: Tracker | None, *, client_ended: bool, may_use_proc: bool = True
    ) -> Verdict:
        container = self.container
        # Decide this before asking the runtime: a client that lives now may yet start a container.
        client_gone = client_ended and bool(container.process or not self._client_lingers())
        try:
            if not tracker:
                raise Unreachable(f"its {container.runtime} cannot be asked from here")
            seen = tracker.find(self.caller.id, container)
            if client_gone and seen and seen.phase is not Phase.ACTIVE:
                seen = self._look_again(tracker, seen)
        except Unreachable as error:
            if client_gone and may_use_proc and self._left_no_process():
                return ENDED
            return Verdict(State.UNSURE, str(error))

        is_active = seen and seen.phase is Phase.ACTIVE
        if is_active or not client_gone or (container.process and container.process.life().alive):
            return Verdict(State.BUSY, container=seen.container if seen else None)
        return self._of_stopped(tracker, seen) if seen else ENDED

    def _of_stopped(self, tracker: Tracker, seen: ContainerStatus) -> Verdict:
        """Judge a container that exists and does not run, once its client is gone."""
        if self._is_abandoned(seen):
            return Verdict(State.UNSURE, "its container was created and may be starting")
        if seen.phase is Phase.STRANDED and self.caller.boot.is_over:
            # podman-restart.service, where it is enabled, may not have come to it yet.
            return Verdict(
                State.UNSURE,
                "its container has not restarted since the reboot;"
                f" start it, or run `podman rm {seen.container.name}`",
            )
        if seen.safe_policy:
            try:
                tracker.set_policy(seen.container.id, seen.safe_policy)
            except Unreachable as error:
                why = f"its restart policy would start it again; remove its container ({error})"
                return Verdict(State.UNSURE, why)
        if seen.exit_code is None:
            return ENDED
        ending = self.with_cause(Ending.of_container(seen.exit_code), tracker)
        return Verdict(State.ENDED, container=seen.container, ending=ending)

    def _look_again(self, tracker: Tracker, seen: ContainerStatus) -> ContainerStatus | None:
        if self._is_abandoned(seen):
            # A start may be under way inside the daemon. Removal either prevents it or fails.
            with suppress(Unreachable):
                tracker.remove(seen.container.id)
        else:
            time.sleep(_SECOND_LOOK_SECONDS)
        return tracker.find(self.caller.id, seen.container)

    def _is_abandoned(self, seen: ContainerStatus) -> bool:
        """Whether this lease's `run` made it and never started it. No other is ours to remove."""
        is_ours = seen.made_for == self.caller.id and not seen.container.may_start_later
        return is_ours and seen.phase is Phase.UNSTARTED

    def _client_lingers(self) -> bool:
        """Whether a client still runs below the caller, as under a wrapper or rootless Podman."""
        word = b"\0%s\0" % label(self.caller.id).encode()
        return any(word in processes.read(pid, "cmdline") for pid in processes.pids())

    def _left_no_process(self) -> bool:
        container = self.container
        if container.process and not container.restarts:
            return container.process.life() is Life.DEAD
        # A container with a restart policy may come back, unless the policy is changed first.
        return not (container.restarts and container.id) and not self._may_run()


class ContainerCommand(ContainerRun):
    """One command that `exec` runs in a container, which is not this lease's own."""

    def last_exit_code(self, tracker: Tracker) -> int | None:
        return None  # The runtime remembers only the container's.

    def is_being_stopped(self, tracker: Tracker) -> bool:
        return False  # A command that its container's `stop` cuts short has not been done.

    def with_cause(self, ending: Ending, tracker: Tracker | None) -> Ending:
        return ending

    def _is_abandoned(self, seen: ContainerStatus) -> bool:
        return False


def of(caller: Caller, container: Container | None, survivor: Process | None = None) -> Processes:
    """The work that `caller` runs in this container, or on the host if there is none."""
    if container is None:
        return Processes(caller, survivor)
    if not runtimes.get(container.runtime).restarts_containers:
        return Instance(caller, survivor, container)
    if container.is_entered:
        return ContainerCommand(caller, survivor, container)
    return ContainerRun(caller, survivor, container)
