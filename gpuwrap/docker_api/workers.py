"""The processes that serve a socket's connections, one at a time each.

A launch needs a process of its own, which its lease names. But most requests are only passed on,
and a fork would cost them several times their work. So a worker that has launched nothing offers
itself again: it sends the server one end of a new channel, and waits on the other for a connection.
"""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

_MOST_IDLE = 6


class Workers:
    def __init__(self, serve: Callable[[socket.socket], bool], private: list[int]) -> None:
        """`serve` closes its connection, and returns whether its process may serve another.

        `private` are the server's descriptors that no worker may keep.
        """
        self._serve, self._private = serve, private
        self._idle: list[socket.socket] = []
        self.offers, self._to_server = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        """`offers` is readable when `take_offer` is due."""
        signal.signal(signal.SIGCHLD, lambda *_: _reap_all())

    def take_offer(self) -> None:
        if channel := _receive(self.offers):
            self._idle.append(channel)
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0).close()

    def hand_over(self, connection: socket.socket) -> None:
        """Have an idle worker serve the connection, or else a new one."""
        while self._idle:
            with self._idle.pop() as channel, suppress(OSError):  # The worker may have been killed.
                _send(channel, connection)
                return
        if not os.fork():
            try:
                self._work(connection)
            finally:
                os._exit(0)

    def _work(self, first: socket.socket) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for channel in self.offers, *self._idle:
            channel.close()
        for descriptor in self._private:
            os.close(descriptor)
        connection: socket.socket | None = first
        while connection and self._serve(connection):
            own, offered = socket.socketpair()
            with own:
                with offered:
                    _send(self._to_server, offered)
                connection = _receive(own)


def _send(channel: socket.socket, passed: socket.socket) -> None:
    socket.send_fds(channel, [b"."], [passed.fileno()])


def _receive(channel: socket.socket) -> socket.socket | None:
    """None if the sender has closed the channel, or if this process is out of descriptors."""
    descriptors = socket.recv_fds(channel, 1, 1)[1]
    if not descriptors:
        return None
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])


def _reap_all() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
