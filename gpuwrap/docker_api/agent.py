"""The server's side of an agent. The two exchange the messages below, on the agent's stdin.

An agent is the process that its container's lease names. So it stays from `create` until it has
sent the daemon that container's `start`, and from then on the container holds the lease.
"""

import os
import select
import socket
import subprocess
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from gpuwrap.docker_api.http import Client, Reply, Request
from gpuwrap.launch.project import Slot
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.settings import intervals
from gpuwrap.system import children


class Context(NamedTuple):
    """What all the calls on one socket have in common."""

    daemon: str
    """The path of the real socket."""
    stored: dict[str, str]
    """gpuwrap's options, in the form that a shim stores."""
    variables: dict[str, str]
    slots: dict[Replica, Slot] = {}  # noqa: RUF012 (it is never changed)
    is_pipeline: bool = False
    only_creates: bool = False
    """Whether the client is known to start nothing."""
    start_within: float | None = None
    """For how many seconds a new container holds its cards, if it is not started."""


class Call(NamedTuple):
    """The server's message. The agent answers each with a `Reply`."""

    context: Context
    action: str
    """`create`, `start`, `restart`, or `service` for a change to a Swarm service."""
    subject: str
    """The name of the container to create, or the id of the one to start."""
    request: Request | None
    """What to send the daemon. With none, a container that already runs is given a lease."""


class Agent:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                children.python("gpuwrap.cli.api_call"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
            )

    def ask(self, call: Call, client: Client | None = None) -> Reply | None:
        """None if the agent has ended. Raises `ConnectionError` if the client has hung up."""
        try:
            self._connection.send(call)
        except OSError:
            return None
        events = select.poll()
        events.register(self._connection, select.POLLIN)
        if client:
            events.register(client.socket, 0)  # This still reports a hang-up.
        while not (ready := dict(events.poll(intervals.KEEP_WAITING * 1000))):
            if client:
                client.keep_waiting()
        if self._connection.fileno() not in ready:
            raise ConnectionError
        with suppress(EOFError, OSError):
            reply: Reply = self._connection.recv()
            return reply
        return None

    def has_ended(self) -> bool:
        return self._connection.poll()

    def wait(self) -> int:
        return self._process.wait()

    def cancel(self) -> None:
        """End its wait for cards or for a `start`. It finishes a request that it has sent."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def dismiss(self) -> int:
        self.cancel()
        self._socket.close()
        self._connection.close()
        return self.wait()
