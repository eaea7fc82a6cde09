"""Find the processes that a job has left running.

A job is tagged through its soft RLIMIT_LOCKS, which Linux has not enforced since 2.4. Every
descendant inherits that, whatever it does to its session, variables and descriptors, and any user
can read it in /proc.
"""

import resource
from collections.abc import Callable
from contextlib import suppress

from gpuwrap.system import processes
from gpuwrap.system.processes import Process, Stat

_RLIMIT_LOCKS = 10  # `resource` has no name for it.
_FIRST_TAG = 1 << 62
# Others' short-lived processes must not keep a search going for ever.
_MOST_LISTINGS = 100

# These hold no card: programs start them on demand and leave them running, and none computes.
# Linux keeps 15 characters of a name.
HELPERS = {
    *("gpuwrap-agent", "gpuwrap-keeper", "gpuwrap-parent", "gpuwrap-socket"),
    *("gpuwrap-helper", "gpuwrap-sampler"),
    "gpuwrap-standby",  # An older gpuwrap's.
    *("ssh-agent", "gpg-agent", "dirmngr", "dbus-daemon", "dbus-launch"),
    *("catatonit", "podman pause"),
}


def can_tag() -> bool:
    limits = resource.getrlimit(_RLIMIT_LOCKS)
    try:
        resource.setrlimit(_RLIMIT_LOCKS, limits)
    except (OSError, ValueError):  # gVisor shows the limit as unlimited, and lets nobody set it.
        return False
    return limits[1] == resource.RLIM_INFINITY


def tag(lease: str) -> None:
    """Make this process, and all that it starts from now on, part of a lease's work."""
    if can_tag():
        resource.setrlimit(_RLIMIT_LOCKS, (_tag_of(lease), resource.RLIM_INFINITY))


def own_tag() -> tuple[int, int]:
    """This process's tag, or its lack of one, for `put_back`."""
    return resource.getrlimit(_RLIMIT_LOCKS)


def put_back(saved: tuple[int, int]) -> None:
    if can_tag():
        resource.setrlimit(_RLIMIT_LOCKS, saved)


def untag() -> None:
    soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
    if soft >= _FIRST_TAG:
        resource.setrlimit(_RLIMIT_LOCKS, (hard, hard))


def has_tag(pid: int, lease: str) -> bool:
    return bool(_by_tag(pid, lease))


def has_variable(pid: int, lease: str) -> bool:
    """Only the process's own user can read this, and reading can block."""
    return b"\0GPUWRAP_LEASE=%s\0" % lease.encode() in b"\0" + processes.read(pid, "environ")


def oldest(lease: str, *, by_variable: bool) -> Process | None:
    """The oldest living process with a lease's tag or, `by_variable`, its GPUWRAP_LEASE."""
    found = _search(lambda pid: (_by_variable if by_variable else _by_tag)(pid, lease))
    if not found:
        return None
    pid = min(found, key=lambda pid: found[pid].start)
    return Process(pid, found[pid].start, processes.view() if processes.proc_is_ours() else "")


def _search(belongs: Callable[[int], bool | None]) -> dict[int, Stat]:
    """`belongs` gives None for a process that has ended before it could be read.

    That process may have left a child since /proc was listed, as every daemon does. So the search
    ends only after a further listing in which every new process could be read.
    """
    seen, found = _kernel_threads(), {}
    for listing in range(_MOST_LISTINGS):
        new = set(processes.pids()) - seen
        seen |= new
        complete = listing > 0
        for pid in new:
            if (answer := belongs(pid)) is False:
                continue
            if not (answer and (stat := processes.stat(pid)) and stat.life.alive):
                complete = False
            elif stat.name not in HELPERS:
                found[pid] = stat
        if found or complete:
            break
    return found


def _by_tag(pid: int, lease: str) -> bool | None:
    if processes.proc_is_ours():
        with suppress(OSError):  # Much quicker, but only for the user's own processes.
            return resource.prlimit(pid, _RLIMIT_LOCKS)[0] == _tag_of(lease)
    limits = processes.read(pid, "limits")
    return b" %d " % _tag_of(lease) in limits if limits else None


def _by_variable(pid: int, lease: str) -> bool | None:
    if has_variable(pid, lease) or has_tag(pid, lease):
        return True
    return False if (stat := processes.stat(pid)) and stat.life.alive else None


def _kernel_threads() -> set[int]:
    """On a large machine these are most of /proc."""
    if processes.read(2, "comm") != b"kthreadd\n":
        return set()
    return set(map(int, processes.read(2, "task/2/children").split()))


def _tag_of(lease: str) -> int:
    return _FIRST_TAG + int(lease[:15], 16)
