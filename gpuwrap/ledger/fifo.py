"""The FIFOs in the state folder. A waiter or keeper owns each, and keeps it open for reading.

That one fact lets any user, in any PID namespace, wake the owner (write a byte), tell whether it
lives (opening fails without a reader) and sleep until it is gone (the writing end gets POLLERR).
A byte that stays unread shows that the owner is stopped.
"""

import errno
import fcntl
import os
import stat
import sys
import termios
import time
from contextlib import suppress

from gpuwrap.errors import is_shortage
from gpuwrap.ledger.folder import Folder

# A wake-up is longer than a ping, so the count of unread bytes tells whether one is pending.
_WAKE_UP, _PING = b"!!", b"?"


def create(folder: Folder, name: str) -> int:
    """Make a FIFO and return its owner's end. The caller holds the lock."""
    folder.remove(name)
    os.mkfifo(name, dir_fd=folder.descriptor)
    # Set the mode through a handle, since the umask may have left none to open it with.
    handle = folder.open(name, os.O_PATH)
    try:
        if not _is_fifo(os.fstat(handle)):
            raise OSError(errno.EEXIST, f"{name} was replaced")
        os.chmod(f"/proc/self/fd/{handle}", 0o622)
    finally:
        os.close(handle)
    # Open it for writing too, or it would read as closed after the first wake-up.
    return folder.open(name, os.O_RDWR)


def open_writer(folder: Folder, name: str) -> int | None:
    """The writing end of a FIFO, or None if its owner is gone."""
    try:
        # Check before opening: opening and closing a linked, foreign FIFO would end its input.
        if not (found := folder.status(name)) or not _is_fifo(found):
            return None
        descriptor = folder.open(name, os.O_WRONLY)
    except OSError as error:
        if is_shortage(error):
            raise  # Our own trouble says nothing about the owner.
        return None
    if _is_fifo(os.fstat(descriptor)):
        return descriptor
    os.close(descriptor)
    return None


def has_reader(folder: Folder, name: str) -> bool:
    if (descriptor := open_writer(folder, name)) is not None:
        os.close(descriptor)
    return descriptor is not None


def wake(folder: Folder, name: str) -> None:
    _send(folder, name, _WAKE_UP)


def ping(folder: Folder, name: str) -> None:
    """Give the owner a byte to read, to test whether it runs. This wakes no waiter."""
    _send(folder, name, _PING)


def unread_for(folder: Folder, name: str) -> float | None:
    """The seconds for which its owner has left a byte unread, or None if the owner is gone."""
    if (descriptor := open_writer(folder, name)) is None:
        return None
    try:
        return time.time() - os.fstat(descriptor).st_mtime if _unread(descriptor) else 0
    finally:
        os.close(descriptor)


def receive(descriptor: int) -> bool:
    """Empty our own FIFO. Returns whether it held a wake-up, and not just a ping."""
    with suppress(BlockingIOError):
        return os.read(descriptor, 1 << 16) != _PING
    return False


def _send(folder: Folder, name: str, message: bytes) -> None:
    """Each write resets the time in `unread_for`, so no more is written than is needed."""
    if (descriptor := open_writer(folder, name)) is not None:
        with suppress(BlockingIOError, BrokenPipeError):  # Full, or gone.
            if _unread(descriptor) < len(message):
                os.write(descriptor, message)
        os.close(descriptor)


def _unread(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def _is_fifo(status: os.stat_result) -> bool:
    return stat.S_ISFIFO(status.st_mode) and status.st_nlink <= 1
