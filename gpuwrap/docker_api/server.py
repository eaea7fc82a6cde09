"""Listen on a private socket for as long as its owner lives, and give each connection a worker."""

import os
import shutil
import socket
from contextlib import suppress
from typing import NoReturn

from gpuwrap.docker_api import handler, listener
from gpuwrap.docker_api.handler import SocketConfig
from gpuwrap.docker_api.workers import Workers
from gpuwrap.gpus import probe
from gpuwrap.launch.context import Context
from gpuwrap.ledger import lock
from gpuwrap.settings import intervals
from gpuwrap.system import children
from gpuwrap.system.processes import Process
from gpuwrap.system.watch import Watch, ready

# For kernels that cannot announce the owner's end.
_POLL_SECONDS = 0.5


def start(config: SocketConfig, *, is_default: bool = False) -> str:
    """Fork a server that ends when this process does. Returns the socket's address.

    `is_default` says that DOCKER_HOST was not set.
    """
    own = listener.listen(config.daemon, is_default=is_default)
    with own.socket:
        owner, terminal = Watch.on_self(), os.dup(2)

        def main() -> None:
            os.dup2(terminal, 2)
            _serve(own.socket, owner, config._replace(folder=own.folder))

        children.detach(main, [own.socket.fileno(), terminal, *owner.descriptors], "gpuwrap-socket")
    return own.address


def serve_job(context: Context, daemon: str, folder: str) -> NoReturn:
    """Serve a job under `exec`. Its keeper is our parent, and has given us the socket as stdin."""
    children.rename("gpuwrap-socket")
    keeper = Process.find(os.getppid())
    if owner := keeper and Watch.on(keeper):
        config = SocketConfig(
            daemon,
            context,
            folder=folder,
            serves_exec_job=True,
            start_within=intervals.START_WITHIN,
        )
        listening = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _serve(listening, owner, config)
    raise SystemExit(0)


def load() -> None:
    """Import once what each worker would otherwise import again."""
    lock.load()
    probe.load()


def _serve(listening: socket.socket, owner: Watch, config: SocketConfig) -> None:
    os.chdir("/")
    server_gone, server_lives = os.pipe()
    workers = Workers(
        lambda connection: handler.serve(connection, config, server_gone),
        private=[listening.fileno(), server_lives],
    )
    events = [listening.fileno(), workers.offers.fileno()]
    events += [] if owner.pidfd is None else [owner.pidfd]
    try:
        while not owner.ended():
            readable = ready(events, 60 if owner.pidfd else _POLL_SECONDS)
            # Out of descriptors or processes, a client sees its connection close.
            with suppress(OSError):
                if workers.offers.fileno() in readable:
                    workers.take_offer()
                elif listening.fileno() in readable:
                    load()
                    with listening.accept()[0] as connection:
                        workers.hand_over(connection)
    finally:
        shutil.rmtree(config.folder, ignore_errors=True)
