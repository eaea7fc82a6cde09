"""Has the work behind a lease ended? When nothing proves it, its cards stay held."""

from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from gpuwrap.containers import docker, model, podman
from gpuwrap.containers.model import Container, Store, Unreachable
from gpuwrap.ledger.records import Lease
from gpuwrap.system import processes
from gpuwrap.system.handover import locate
from gpuwrap.system.processes import Life


class State(Enum):
    BUSY = auto()
    ENDED = auto()
    UNSURE = auto()


class Verdict(NamedTuple):
    state: State
    why: str = ""
    container: Container | None = None
    """The container as the runtime has just shown it."""


_BUSY, _ENDED = Verdict(State.BUSY), Verdict(State.ENDED)


def from_kernel(lease: Lease, *, kept: bool) -> Verdict:
    """Judge from /proc alone, which is quick enough to do under the lock.

    `kept` says that the lease's keeper lives. It asks the runtime, so it has the last word on a
    container, whose restart policy may have changed since the record was written.
    """
    caller, container = lease.caller, lease.container
    if container and container.process and container.process.life().alive:
        return _BUSY
    life = _life_of_caller(lease)
    if life.alive:
        return _BUSY
    if life is Life.UNSEEN:
        where = "another PID namespace, or hidden" if caller.boot.is_current else caller.boot.host
        return Verdict(State.UNSURE, f"its process cannot be seen from here ({where})")
    if not container:
        return _ENDED
    if container.restarts:
        return Verdict(State.UNSURE, "its container has a restart policy")
    if caller.boot.is_over or (not kept and _has_died(container)):
        return _ENDED
    return Verdict(State.UNSURE, "its container may have outlived the client")


def from_runtime(lease: Lease, store: Store | None, *, client_ended: bool) -> Verdict:
    """Judge a container lease by asking its runtime. Never called under the lock."""
    container = lease.container
    assert container
    # Settled before the runtime is asked: a client that is alive then may yet start a container.
    over = client_ended and bool(container.process or not _client_lingers(lease))
    try:
        if not store:
            raise Unreachable(f"its {container.runtime} cannot be asked from here")
        label = model.label(lease.caller.id)
        found = store.inspect(label)
        if over and (unstarted := list(filter(model.never_started, found))):
            # A start may be under way inside the daemon. After this, either it has or it cannot.
            for each in unstarted:
                with suppress(Unreachable):
                    store.remove(each["Id"])
            found = store.inspect(label)
    except Unreachable as error:
        if over and _ended_by_other_evidence(lease, container):
            return _ENDED
        return Verdict(State.UNSURE, str(error))

    for each in filter(store.is_active, found):
        seen = container._replace(
            restarts=model.is_restart_policy(model.restart_policy(each)),
            process=store.process(each) or container.process,
            daemon_was_down=False,
        )
        return Verdict(State.BUSY, container=seen)
    if not over or (container.process and container.process.life().alive):
        return _BUSY
    if any(map(model.never_started, found)):
        return Verdict(State.UNSURE, "its container was created and may be starting")
    return _ENDED


def from_outside(lease: Lease, environment: dict[str, str], own_uid: int) -> Verdict:
    """Judge as well as a process other than the lease's keeper can."""
    verdict = from_kernel(lease, kept=True)
    container = lease.container
    if verdict.state is not State.UNSURE or not container:
        return verdict
    if _life_of_caller(lease) is not Life.DEAD:
        return verdict
    store = _own_store(container, environment, trusted=lease.caller.uid == own_uid)
    return from_runtime(lease, store, client_ended=True)


def _life_of_caller(lease: Lease) -> Life:
    return Life.DEAD if lease.caller.boot.is_over else lease.caller.process.life()


def _has_died(container: Container) -> bool:
    return container.process is not None and container.process.life() is Life.DEAD


def _client_lingers(lease: Lease) -> bool:
    """The lease's process may have been a wrapper, or rootless Podman, with the client below."""
    word = b"\0%s\0" % model.label(lease.caller.id).encode()
    return any(word in processes.read(pid, "cmdline") for pid in processes.pids())


def _ended_by_other_evidence(lease: Lease, container: Container) -> bool:
    if container.process and not container.restarts:
        return _has_died(container)
    if container.runtime == "podman":
        return podman.left_no_process(lease.caller.process, lease.caller.uid)
    return container.daemon_was_down and docker.is_down(container.place)


def _own_store(container: Container, environment: dict[str, str], *, trusted: bool) -> Store | None:
    """The container's store, if this caller would use it anyway.

    Another store would truthfully say that it has no such container. And another user's record must
    not choose what we run or connect to.
    """
    if container.runtime == "docker":
        if trusted or container.place in docker.usual_sockets(environment):
            return docker.Daemon(container.place)
    elif container.runtime == "podman" and (path := locate("podman", environment)):
        store = podman.Podman(path, [], environment)
        if store.place == container.place and not podman.is_remote([], environment):
            return store
    return None
