"""Notice that the ssh connection of a waiter has dropped.

With a terminal the waiter gets SIGHUP. Without one sshd sends no signal, and the waiter would
later take a card for a job that nobody follows.
"""

import fcntl
import os
import signal
import stat

from gpuwrap.system import processes
from gpuwrap.system.processes import Process
from gpuwrap.system.watch import Watch, wait_for_events


class Connection:
    """The ssh connection, with no terminal, under which this process runs.

    It has dropped if our output has lost its reader, or if its sshd has ended before the command
    that it ran. So a launch outlives it in the background with its output redirected.
    It also does under `nohup`, and once it has left the session, as a detached job does.
    """

    def __init__(self) -> None:
        self._streams = [stream for stream in (1, 2) if _writes_to_a_pipe(stream)]
        self._session = os.getsid(0)
        self._command = Process.find(self._session)  # sshd gives its command a new session.
        self._server = _watch_server(self._command) if self._command else None

    @property
    def _applies(self) -> bool:
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        return not is_under_nohup and os.getsid(0) == self._session

    @property
    def descriptors(self) -> list[int]:
        """These have an event when the connection may have dropped."""
        if not self._applies:
            return []
        if self._server and self._server.pidfd is not None:
            return [*self._streams, self._server.pidfd]
        return self._streams

    def has_dropped(self) -> bool:
        if not self._applies:
            return False
        if self._command and self._server and self._server.ended():
            if self._command.life().alive:
                return True
            self._server.close()
            self._server = None
        return wait_for_events(self._streams, 0)


def _writes_to_a_pipe(descriptor: int) -> bool:
    """Such a descriptor is never readable, so its only event is the loss of its reader."""
    is_for_writing = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    return is_for_writing and stat.S_ISFIFO(os.fstat(descriptor).st_mode)


def _watch_server(command: Process) -> Watch | None:
    """A watch on the command's parent, if that is sshd or, since OpenSSH 9.8, sshd-session."""
    own = processes.stat(command.pid)
    parent = own and processes.stat(own.parent)
    if not (own and parent and parent.name.startswith("sshd")):
        return None
    server = Process.find(own.parent)
    return Watch.on(server) if server else None
