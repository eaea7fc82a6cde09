"""Hold the cards of a container between the request that creates it and the one that starts it.

The process that served `create` is the one that the lease names. So it stays, and listens on a
socket named after the container. The start is sent through it, and from then on the container holds
the lease. The same goes for a command that `exec` creates.
"""

import glob
import math
import os
import socket
import time
from contextlib import suppress

from gpuwrap.settings import intervals
from gpuwrap.system.watch import ready

# Each connection begins with one of these bytes. The holder answers START with the same byte.
_START, _HURRY, _DROP = b"s", b"h", b"d"


class Holder:
    def __init__(self, folder: str, created_id: str, *, is_command: bool) -> None:
        """A command cannot queue again at its start, as a container does. So it is not hurried."""
        self._path, self._is_command = _path(folder, created_id), is_command
        if is_command:
            open(_command_path(folder, created_id), "x").close()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self._path)
        self._socket.listen()

    def await_start(self, seconds: float, cancelling: list[int]) -> socket.socket | None:
        """The connection on which the start will come. None if the cards are to be let go.

        That is after `seconds`, or once one of the `cancelling` descriptors is readable.
        """
        began = time.monotonic()
        try:
            while True:
                events = ready(
                    [self._socket.fileno(), *cancelling], began + seconds - time.monotonic()
                )
                if events != {self._socket.fileno()}:
                    return None
                connection = self._socket.accept()[0]
                message = connection.recv(1)
                if message == _START:
                    connection.sendall(_START)
                    return connection
                connection.close()
                if message == _DROP:
                    return None
                if message == _HURRY and seconds < math.inf and not self._is_command:
                    seconds = min(seconds, intervals.START_WITHIN_IF_WANTED)
        finally:
            self._socket.close()
            with suppress(FileNotFoundError):
                os.unlink(self._path)


def connect_to_start(folder: str, created_id: str) -> socket.socket | None:
    """A connection to the holder, which now keeps the cards until the start has passed through."""
    if connection := _send(_path(folder, created_id), _START):
        with suppress(OSError):
            if connection.recv(1) == _START:
                return connection
        connection.close()
    return None


def had_cards(folder: str, command_id: str) -> bool:
    """Whether this command was made for cards, and so must not start without its holder."""
    return os.path.exists(_command_path(folder, command_id))


def hurry_all(folder: str) -> None:
    """Have the holders let go soon. Their client may be the one that now waits for the cards."""
    for path in glob.glob(_path(folder, "*")):
        if connection := _send(path, _HURRY):
            connection.close()


def drop(folder: str, created_id: str) -> None:
    if connection := _send(_path(folder, created_id), _DROP):
        connection.close()


def _send(path: str, message: bytes) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(message)
    except OSError:
        connection.close()
        return None
    return connection


def _command_path(folder: str, command_id: str) -> str:
    return f"{folder}/command-{command_id}"


def _path(folder: str, created_id: str) -> str:
    return f"{folder}/held-{created_id[:32]}"
