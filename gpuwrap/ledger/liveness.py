"""Judge whether the work behind a lease has ended. Unless that is proved, its cards stay held.

`from_kernel` looks only at /proc, and every reading of the ledger calls it. For a container, even a
detached one, that is often not enough. `from_runtime` then asks the runtime's `Tracker`, which is
in `runtimes/NAME/tracker.py`. The keeper does so itself, and any other caller through `recovery`.
"""

import os
import time
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from gpuwrap import runtimes
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import (
    Container,
    ContainerStatus,
    Phase,
    Tracker,
    Unreachable,
    label,
)
from gpuwrap.system import descendants, namespaces, processes
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import Life, Process

# A restarting container shows as exited for an instant, and a start takes a moment to show.
_SECOND_LOOK_SECONDS = 0.25


class State(Enum):
    BUSY = auto()
    ENDED = auto()
    UNSURE = auto()


class Verdict(NamedTuple):
    state: State
    why: str = ""
    container: Container | None = None
    """The container as the runtime has just shown it."""
    survivor: Process | None = None
    """The descendant that holds the cards, now that the job's own process has ended."""
    ending: Ending | None = None
    """How its container ended, if that has ended and its runtime still has it."""


_BUSY, _ENDED = Verdict(State.BUSY), Verdict(State.ENDED)
_DESCENDANTS_UNSEEN = Verdict(State.UNSURE, "processes that it has started may still run")
_INSTANCE_UNSEEN = Verdict(State.UNSURE, "its instance cannot be seen from here")


def from_kernel(lease: Lease, *, has_keeper: bool) -> Verdict:
    """Judge from files in /proc that cannot block, which is quick enough to do under the lock.

    A container's dead process ends nothing here, since the container may be restarting.
    """
    caller, container = lease.caller, lease.container
    if container and container.process and container.process.life().alive:
        return _BUSY
    life = Life.DEAD if caller.boot.is_over else caller.process.life()
    if life.alive:
        return _BUSY
    if life is Life.UNSEEN:
        where = "another PID namespace, or hidden" if caller.boot.is_current else caller.boot.host
        alone = "" if has_keeper else ", and its keeper is gone"
        return Verdict(State.UNSURE, f"its process cannot be seen from here ({where}){alone}")
    if lease.covers_descendants and not caller.boot.is_over:
        if (known := lease.survivor) and known.life().alive and _still_belongs(known, lease):
            return Verdict(State.BUSY, survivor=known)
        return (
            _DESCENDANTS_UNSEEN
            if caller.by_variable
            else of_descendants(lease, has_keeper=has_keeper)
        )
    if not container or (caller.boot.is_over and not container.restarts):
        return _ENDED
    if container.process and not runtimes.get(container.runtime).restarts_containers:
        return _ENDED if container.process.life() is Life.DEAD else _INSTANCE_UNSEEN
    return Verdict(State.UNSURE, "its container may have outlived the client")


def from_outside(lease: Lease, tracker: Tracker | None, *, has_keeper: bool) -> Verdict:
    """Judge for a process other than the lease's keeper. This is too slow to do under the lock."""
    verdict = from_kernel(lease, has_keeper=has_keeper)
    if verdict.state is not State.UNSURE:
        return verdict
    caller = lease.caller
    life = Life.DEAD if caller.boot.is_over else namespaces.life(caller.process, caller.uid)
    if life is Life.UNSEEN:
        return verdict
    if life.alive:
        return _BUSY
    if lease.container:
        verdict = from_runtime(lease, tracker, client_ended=True, may_use_proc=not has_keeper)
        if verdict.state is not State.ENDED or not lease.covers_descendants:
            return verdict
    follows = lease.covers_descendants and not caller.boot.is_over
    return of_descendants(lease, has_keeper=has_keeper) if follows else _ENDED


def of_descendants(lease: Lease, *, has_keeper: bool) -> Verdict:
    """Judge by the processes that the job has left, once its own process has ended.

    A caller who cannot see them leaves this to the keeper. If the keeper is gone too, they count as
    ended: a scheduler kills them all together, and would otherwise leak a card each time.
    """
    caller = lease.caller
    if survivor := descendants.oldest(caller.id, by_variable=caller.by_variable):
        return Verdict(State.BUSY, survivor=survivor)
    if caller.by_variable:
        can_see = os.geteuid() in (0, caller.uid)
    else:
        can_see = processes.sees_processes_of(caller.uid)
    return _DESCENDANTS_UNSEEN if has_keeper and not can_see else _ENDED


def from_runtime(
    lease: Lease, tracker: Tracker | None, *, client_ended: bool, may_use_proc: bool = True
) -> Verdict:
    """Judge a container lease by asking its runtime.

    If the runtime gives no answer, a caller that `may_use_proc` falls back on /proc, which cannot
    tell an exit from a restart. While the keeper lives, only the keeper may.
    """
    container = lease.container
    assert container
    if not runtimes.get(container.runtime).restarts_containers:
        return _of_instance(lease, container, tracker) if client_ended else _BUSY
    # Decide this before asking the runtime: a client that is alive now may yet start a container.
    over = client_ended and bool(container.process or not _client_lingers(lease))
    try:
        if not tracker:
            raise Unreachable(f"its {container.runtime} cannot be asked from here")
        seen = tracker.find(lease.caller.id, container)
        if over and seen and seen.phase is not Phase.ACTIVE:
            seen = _look_again(lease, tracker, seen)
    except Unreachable as error:
        if over and may_use_proc and _left_no_process(lease, container):
            return _ENDED
        return Verdict(State.UNSURE, str(error))

    active = seen and seen.phase is Phase.ACTIVE
    if active or not over or (container.process and container.process.life().alive):
        return Verdict(State.BUSY, container=seen.container if seen else None)
    if seen and _is_abandoned(lease, seen):
        return Verdict(State.UNSURE, "its container was created and may be starting")
    if seen and seen.phase is Phase.STRANDED and lease.caller.boot.is_over:
        # podman-restart.service, where it is enabled, may not have come to it yet.
        return Verdict(
            State.UNSURE,
            "its container has not restarted since the reboot;"
            f" start it, or run `podman rm {seen.container.name}`",
        )
    if seen and seen.safe_policy:
        try:
            tracker.set_policy(seen.container.id, seen.safe_policy)
        except Unreachable as error:
            why = f"its restart policy would start it again; remove its container ({error})"
            return Verdict(State.UNSURE, why)
    if not seen or seen.exit_code is None:
        return _ENDED
    return Verdict(
        State.ENDED, container=seen.container, ending=Ending.of_container(seen.exit_code)
    )


def _still_belongs(survivor: Process, lease: Lease) -> bool:
    """A descendant leaves the job when it queues for a lease of its own."""
    return lease.caller.by_variable or descendants.has_tag(survivor.pid, lease.caller.id)


def _of_instance(lease: Lease, container: Container, tracker: Tracker | None) -> Verdict:
    """Judge a container that nothing restarts, once its client has ended. Its process decides."""
    caller = lease.caller
    if container.process:
        life = namespaces.life(container.process, caller.uid)
        return _INSTANCE_UNSEEN if life is Life.UNSEEN else _BUSY if life.alive else _ENDED
    can_see = caller.process.in_view and processes.sees_processes_of(caller.uid)
    # Look before asking the runtime, which does not list an instance that is still starting.
    lingers = _may_run(lease, container)
    with suppress(Unreachable):
        if tracker and (seen := tracker.find(caller.id, container)):
            return Verdict(State.BUSY, container=seen.container)
        can_see |= tracker is not None
    return _BUSY if lingers else _ENDED if can_see else _INSTANCE_UNSEEN


def _look_again(lease: Lease, tracker: Tracker, seen: ContainerStatus) -> ContainerStatus | None:
    if _is_abandoned(lease, seen):
        # A start may be under way inside the daemon. Removal either prevents it or fails.
        with suppress(Unreachable):
            tracker.remove(seen.container.id)
    else:
        time.sleep(_SECOND_LOOK_SECONDS)
    return tracker.find(lease.caller.id, seen.container)


def _is_abandoned(lease: Lease, seen: ContainerStatus) -> bool:
    """Made by this lease's `run`, and never started. No other container is ours to remove."""
    is_ours = seen.made_for == lease.caller.id and not seen.container.may_start_later
    return is_ours and seen.phase is Phase.UNSTARTED


def _client_lingers(lease: Lease) -> bool:
    """The lease's process may have been a wrapper, or rootless Podman, with the client below."""
    word = b"\0%s\0" % label(lease.caller.id).encode()
    return any(word in processes.read(pid, "cmdline") for pid in processes.pids())


def _left_no_process(lease: Lease, container: Container) -> bool:
    if container.process and not container.restarts:
        return container.process.life() is Life.DEAD
    # A container with a restart policy may come back, unless the policy is changed first.
    return not (container.restarts and container.id) and not _may_run(lease, container)


def _may_run(lease: Lease, container: Container) -> bool:
    caller, runtime = lease.caller, runtimes.get(container.runtime)
    return runtime.may_run(caller.id, caller.process, caller.uid, container)
