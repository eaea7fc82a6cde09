"""Fork helpers that the caller and the job never notice."""

import errno
import os
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

from gpuwrap.errors import is_shortage


def fork(work: Callable[[], None], keep: Collection[int]) -> int:
    """Run `work` in a child that has its own session and only the descriptors in `keep`.

    The child holds none of the caller's streams, so `$(...)` ends when the job does, and gets no
    signal from the caller's terminal. If it runs out of a resource, `reap` raises that error.
    """
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setsid()
        drop_descriptors(keep)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for number in signal.SIGALRM, signal.SIGCHLD, signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
        work()
        status = 0
    except OSError as error:
        status = error.errno if error.errno and is_shortage(error) else 1
    except MemoryError:
        status = errno.ENOMEM
    finally:
        os._exit(status)


def detach(work: Callable[[], None], keep: Collection[int], name: str = "") -> None:
    """Run `work` in an orphan: a job that waits for all its children must not wait for ours."""

    def orphan() -> None:
        if name:
            rename(name)
        if os.fork() == 0:
            work()

    reap(fork(orphan, keep))


def can_detach() -> bool:
    """Not as PID 1, which adopts every orphan: the job would inherit it, and kill it on exit."""
    return os.getpid() != 1


def rename(name: str) -> None:
    with suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)


def reap(pid: int) -> int:
    """Return a child's exit status, or minus the signal that ended it."""
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # The kernel has reaped it, if the caller ignores SIGCHLD.
        return 0
    if is_shortage(error := OSError(status, os.strerror(status))):
        raise error
    return status


def drop_descriptors(keep: Collection[int]) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in keep:
            with suppress(OSError):  # The listing's own descriptor is closed already.
                os.close(descriptor)
