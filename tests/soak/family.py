"""Find and signal the processes of one job. The soak's PID namespace holds none but its own."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from rig.machine import KEEPER
from rig.public import PYTHON

MARK = "SOAK_JOB"


class Member:
    """A handle on one process, which stays true when the soak reuses its PID."""

    def __init__(self, pid):
        self.pid = pid
        self._folder = os.open(f"/proc/{pid}", os.O_RDONLY)

    def __del__(self):
        with suppress(AttributeError):
            os.close(self._folder)

    def read(self, name):
        with suppress(OSError), open(os.open(name, os.O_RDONLY, dir_fd=self._folder), "rb") as file:
            return file.read()
        return b""

    @property
    def program(self):
        """Empty once it has ended."""
        with suppress(OSError):
            return os.readlink("exe", dir_fd=self._folder)
        return ""

    @property
    def is_gpuwrap(self):
        return self.program == os.path.realpath(PYTHON)

    @property
    def is_keeper(self):
        return self.read("comm") == f"{KEEPER}\n".encode()

    def send(self, number):
        """Whether it was alive to get the signal."""
        with suppress(ProcessLookupError):
            if self.program or number == signal.SIGCONT:
                signal.pidfd_send_signal(self._folder, number)
                return True
        return False


def everyone():
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            yield Member(int(path.name))


def helpers(number, client):
    """The processes that gpuwrap has forked for a job."""
    mark = f"{MARK}={number}".encode()
    found = (each for each in everyone() if each.pid != client.pid and each.is_gpuwrap)
    return [each for each in found if mark in each.read("environ").split(b"\0")]
