"""Find and signal a job's processes. The soak sees only its own, in its PID namespace."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from rig.machine import KEEPER, SAMPLER
from rig.public import PYTHON

JOB_VARIABLE = "SOAK_JOB"


class Process:
    """A handle that keeps referring to one process, even after its PID is reused."""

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
        """The path of its executable, or an empty string once the process has ended."""
        with suppress(OSError):
            return os.readlink("exe", dir_fd=self._folder)
        return ""

    @property
    def is_gpuwrap(self):
        return self.program == os.path.realpath(PYTHON)

    @property
    def is_keeper(self):
        return self.read("comm") == f"{KEEPER}\n".encode()

    @property
    def is_sampler(self):
        return self.read("comm") == f"{SAMPLER}\n".encode()

    def describe(self):
        """Its name, state and parent, what it sleeps in, its job and the end of its command."""
        job = [each for each in self.read("environ").split(b"\0") if JOB_VARIABLE.encode() in each]
        return self.read("stat").split()[:4], self.read("wchan"), job, self.read("cmdline")[-300:]

    def send(self, number):
        """Send a signal, and return whether the process was alive to get it."""
        with suppress(ProcessLookupError):
            if self.program or number == signal.SIGCONT:
                signal.pidfd_send_signal(self._folder, number)
                return True
        return False


def all_processes():
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            yield Process(int(path.name))


def helpers(number, client=None):
    """The gpuwrap processes of a job, apart from its `client`."""
    mark = f"{JOB_VARIABLE}={number}".encode()
    found = (each for each in all_processes() if each.is_gpuwrap)
    found = (each for each in found if not client or each.pid != client.pid)
    return [each for each in found if mark in each.read("environ").split(b"\0")]
