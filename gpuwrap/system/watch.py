"""Wait for processes that are not our children, and signal them."""

import fcntl
import math
import os
import select
import signal
import struct
import time
from collections.abc import Sequence
from contextlib import suppress

from gpuwrap.errors import is_shortage
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import Life, Process, Stat

# Only for kernels before 5.3, which have no pidfd to announce a process's end.
_POLL_SECONDS = 0.1
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")


class Watch:
    """A handle on one process, which no reuse of its PID can fool."""

    def __init__(self, pid: int, entry: str) -> None:
        self._pid = pid
        self._stat = os.open(f"/proc/{entry}/stat", os.O_RDONLY)
        self.pidfd: int | None = None
        with suppress(OSError, AttributeError):  # The kernel, or this build of Python, lacks it.
            self.pidfd = os.pidfd_open(pid)

    @classmethod
    def on_self(cls) -> "Watch":
        """A watch to hand to a forked child."""
        return cls(os.getpid(), "self")

    @classmethod
    def on(cls, process: Process) -> "Watch | None":
        """None if the process has ended, or cannot be seen."""
        try:
            watch = cls(process.pid, str(process.pid))
        except OSError as error:
            if is_shortage(error):
                raise
            return None
        if process.life().alive:
            return watch
        watch.close()
        return None

    @property
    def descriptors(self) -> list[int]:
        return [self._stat] if self.pidfd is None else [self._stat, self.pidfd]

    def ended(self) -> bool:
        try:
            return Stat.parse(os.pread(self._stat, 4096, 0)).life is Life.DEAD
        except ProcessLookupError:
            return True

    def ending(self) -> Ending | None:
        """How the process has ended, if the kernel tells."""
        with suppress(OSError, IndexError):  # Until its parent reaps it, /proc has its status.
            line = os.pread(self._stat, 4096, 0)
            fields = line.rpartition(b") ")[2].split()
            # For a caller who may not see them, both the status and the wait channel are 0.
            status, channel = int(fields[49]), int(fields[32])
            if Stat.parse(line).life is Life.DEAD and (status or channel):
                return Ending.of_process(status)
        if self.pidfd is not None:
            with suppress(OSError):  # After that only the pidfd has it, since Linux 6.15.
                asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, asked))
                return Ending.of_process(status) if mask & _PIDFD_INFO_EXIT else None
        return None

    def send(self, number: int) -> None:
        """Signal the process, unless it has ended. Raises PermissionError if we may not."""
        with suppress(ProcessLookupError):
            if self.pidfd is not None:
                signal.pidfd_send_signal(self.pidfd, number)
            elif not self.ended():
                os.kill(self._pid, number)

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


def wait_for_any(watches: list[Watch], seconds: float, others: Sequence[int] = ()) -> None:
    """Return when a process has ended or one of `others` is readable, or after `seconds`."""
    deadline = time.monotonic() + seconds
    pidfds = [watch.pidfd for watch in watches if watch.pidfd is not None]
    step = seconds if len(pidfds) == len(watches) else _POLL_SECONDS
    while not any(watch.ended() for watch in watches):
        left = deadline - time.monotonic()
        if left <= 0 or wait_for_events([*pidfds, *others], min(step, left)):
            return


def wait_for_events(descriptors: list[int], seconds: float) -> bool:
    """Whether one of `descriptors` became readable, or lost its other end, in time."""
    return bool(ready(descriptors, seconds))


def ready(descriptors: list[int], seconds: float) -> set[int]:
    """Wait up to `seconds`, and return the descriptors that are readable or have no other end."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    timeout = None if seconds == math.inf else max(seconds, 0) * 1000
    return {descriptor for descriptor, _ in poll.poll(timeout)}


def has_no_reader(descriptor: int, *, wait: bool = False) -> bool:
    """Whether the other end of a pipe, socket or terminal that we write to is gone."""
    poll = select.poll()
    poll.register(descriptor, 0)  # With no events asked for, it reports only that.
    return bool(poll.poll(None if wait else 0))
