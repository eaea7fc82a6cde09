"""Tell lease holders' own processes from strangers, who compute on a card without a lease."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import Use
from gpuwrap.ledger.records import Lease
from gpuwrap.settings.units import show_size
from gpuwrap.system import descendants, processes

# Display servers and the MPS server, which can hold a compute context but are no one's job. Linux
# keeps 15 characters of a name.
_NOT_JOBS = {
    *("X", "Xorg", "Xwayland", "gnome-remote-de", "gnome-shell", "kwin_wayland", "kwin_x11"),
    "nvidia-cuda-mps",
}


class GpuProcess(NamedTuple):
    card: str
    pid: int
    memory: float
    """Infinite where the driver does not say."""
    name: str = ""
    """Empty if the process is hidden from us, or has ended."""
    uid: int | None = None
    owners: frozenset[str] = frozenset()
    """The leases that it is, or may be, part of."""

    def describe(self) -> str:
        memory = show_size(int(self.memory)) if self.memory < math.inf else "memory"
        if self.name and self.uid is not None:
            return f"{processes.user_name(self.uid)} ({self.name}, PID {self.pid})"
        return f"an unseen process ({memory} in use)"


def identify(uses: dict[str, list[Use]], leases: list[Lease]) -> list[GpuProcess]:
    """Name whoever computes on the cards. This can block on /proc: never hold the lock."""
    gpu_processes = []
    for card, listed in uses.items():
        holders = [lease for lease in leases if card in lease.cards]
        for pid, memory in listed:
            process = GpuProcess(card, pid, math.inf if memory is None else memory)
            found = processes.stat(pid) if _is_real(pid) else None
            if not found or not found.life.alive:
                owners = frozenset(lease.id for lease in holders)
                gpu_processes.append(process._replace(owners=owners))
            elif found.name not in _NOT_JOBS:
                owners = frozenset(_owners(pid, holders))
                uid = processes.real_uid(pid)
                gpu_processes.append(process._replace(name=found.name, uid=uid, owners=owners))
    return gpu_processes


def among(gpu_processes: list[GpuProcess], leases: list[Lease]) -> list[GpuProcess]:
    """The strangers among these processes. One whose lease has been released counts too."""
    live = {lease.id for lease in leases}
    return [process for process in gpu_processes if live.isdisjoint(process.owners)]


def loads(strangers: list[GpuProcess]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for stranger in strangers:
        totals[stranger.card] = totals.get(stranger.card, 0) + stranger.memory
    return totals


def leases_of(pid: int, leases: list[Lease]) -> list[Lease]:
    """The leases whose work a process is certain to be part of. This can block on /proc."""
    family = set(processes.ancestry(pid))
    return [e for e in leases if not e.is_reservation and _is_part_of(pid, family, e)]


def lease_of(stranger: GpuProcess, leases: list[Lease]) -> Lease | None:
    """The job that a stranger belongs to, which thus computes on a card that it was not granted.

    Of jobs inside each other, this is the innermost. It can block on /proc: never hold the lock.
    """
    found = leases_of(stranger.pid, leases) if stranger.name else []
    innermost = max(found, key=lambda lease: lease.since, default=None)
    return innermost if innermost and stranger.card not in innermost.cards else None


def cannot_tell(lease: Lease) -> bool:
    """Whether the lease's own processes are unknown, so that any on its card may be one."""
    process = lease.container.process if lease.container else lease.caller.process
    return process is None or not process.in_view


def _is_real(pid: int) -> bool:
    """Whether a PID from the driver means that process. Under gVisor, it gives 1 for every one."""
    if pid == 1:
        return any(vendor.owns_node(path) for path in _opened_by(1) for vendor in vendors.every())
    return pid > 0


def _opened_by(pid: int) -> Iterator[str]:
    """Nothing for another user's process."""
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                yield os.readlink(f"/proc/{pid}/fd/{descriptor}")


def _owners(pid: int, holders: list[Lease]) -> Iterator[str]:
    family = set(processes.ancestry(pid)) if holders else set()
    for lease in holders:
        if _is_part_of(pid, family, lease) or _in_cgroup(family, lease) or cannot_tell(lease):
            yield lease.id


def _is_part_of(pid: int, family: set[int], lease: Lease) -> bool:
    """`family` is the process and its ancestors."""
    caller, container = lease.caller, lease.container
    for process in filter(None, [caller.process, container and container.process]):
        if process.pid in family and process.life().alive:
            return True
    if descendants.has_tag(pid, caller.id) or descendants.has_variable(pid, caller.id):
        return True
    # The cgroup of a command that `exec` runs is that of the whole container.
    return bool(container and not container.is_entered) and _in_cgroup(family, lease)


def _in_cgroup(family: set[int], lease: Lease) -> bool:
    """What `docker exec` starts has another parent, but shares the container's own cgroup."""
    first = lease.container and lease.container.process
    if not (first and first.life().alive and (found := processes.stat(first.pid))):
        return False
    group = processes.read(first.pid, "cgroup")
    is_own = group != processes.read(found.parent, "cgroup")
    return is_own and any(processes.read(pid, "cgroup") == group for pid in family)
