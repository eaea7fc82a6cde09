"""The node-wide lock."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gpuwrap.errors import OutOfTime
from gpuwrap.ledger.files import LOCK
from gpuwrap.ledger.folder import Folder
from gpuwrap.system import processes

# Blocked while the lock is held: a stop would hold up the node, and an exit leave stale files.
_STOPS = signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU
_DEFERRED = *_STOPS, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM
# The lock is held for milliseconds. One holder for this long is stuck, not busy.
_STUCK_SECONDS = 3
_SHORT_PAUSE, _LONGEST_PAUSE = 0.02, 0.5

_open: set[int] = set()
"""This process's descriptors of the lock. A program that uses the API can fork at any moment."""


def _close_in_child() -> None:
    """A child's copy would keep the lock if the parent were killed while it held it."""
    while _open:
        os.close(_open.pop())


os.register_at_fork(after_in_child=_close_in_child)


def load() -> Callable[[int], bool]:
    """Import `filelock`, the slowest step of a launch, and return its try-lock."""
    from filelock import lock_descriptor

    return lambda descriptor: lock_descriptor(descriptor, blocking=False)


@contextmanager
def held(folder: Folder, deadline: float, tell: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock. Give up at `deadline` (monotonic) only if the lock's holder is stuck."""
    try_lock = load()
    wait = _Wait(folder, deadline, tell)
    while True:
        with folder.explained(), ExitStack() as undo:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFERRED)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            folder.refresh()
            descriptor = folder.open_lock()
            _open.add(descriptor)
            undo.callback(_release, descriptor)
            opened = os.fstat(descriptor)
            # A lock on a file that has been deleted meanwhile excludes nobody.
            if try_lock(descriptor) and os.fstat(descriptor).st_nlink:
                yield
                return
        wait.pause(opened)


def _release(descriptor: int) -> None:
    """Unlock first: closing releases nothing while a child, forked from C, has a copy."""
    from filelock import unlock_descriptor

    if descriptor in _open:
        _open.remove(descriptor)
        try:
            unlock_descriptor(descriptor)
        finally:
            os.close(descriptor)


class _Wait:
    def __init__(self, folder: Folder, deadline: float, tell: Callable[[str], None]) -> None:
        self._path = os.path.join(folder.path, LOCK)
        self._deadline = deadline
        self._tell: Callable[[str], None] | None = tell
        self._pause = 0.0005
        self._holder: int | None = None
        self._began = self._since = time.monotonic()
        self._next_look = self._since + 0.5

    def pause(self, lock: os.stat_result) -> None:
        time.sleep(self._pause)
        now = time.monotonic()
        # Hundreds that try too often take the processor from the one that has the lock.
        longest = min(_SHORT_PAUSE + (now - self._began) / 4, _LONGEST_PAUSE)
        self._pause = min(self._pause * 1.5, longest)
        if now < self._next_look:
            return
        self._next_look = now + 0.5
        if (holder := _holder(lock)) != self._holder:
            if self._holder:  # Busy, not stuck. Look less often: /proc/locks is slow to read.
                self._next_look += _STUCK_SECONDS
            self._holder, self._since = holder, now
        if now - self._since < _STUCK_SECONDS:
            return
        who = _describe(holder)
        if now >= self._deadline:
            raise OutOfTime(f"gave up on the lock {self._path}, which {who} holds")
        if self._tell:
            self._tell(f"waiting for the lock {self._path}, which {who} holds")
            self._tell = None


def _holder(lock: os.stat_result) -> int | None:
    for line in processes.read(".", "locks").decode().splitlines():
        match line.split():
            case [_, "FLOCK", _, _, pid, file, *_] if file.endswith(f":{lock.st_ino}"):
                return int(pid)
    return None


def _describe(pid: int | None) -> str:
    if not pid or not (found := processes.stat(pid)) or (uid := processes.real_uid(pid)) is None:
        return f"PID {pid}" if pid else "a process that cannot be seen from here"
    return f"PID {pid} ({found.name}, {processes.user_name(uid)}, {found.life.name.lower()})"
