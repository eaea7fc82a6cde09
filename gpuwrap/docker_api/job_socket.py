"""The private socket of a job under `exec`, for the clients that no shim can stand in front of.

Few jobs ever call it. So the job's keeper only listens, and starts a server at the first call.
"""

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpuwrap.docker_api import listener
from gpuwrap.docker_api.listener import Listener
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger.keeper import Beside
from gpuwrap.runtimes.docker.settings import local_daemon
from gpuwrap.shims import script
from gpuwrap.shims.stored import JOB_SOCKET, Shim
from gpuwrap.system import children, private_socket
from gpuwrap.system.watch import Watch, ready, wait_for_any


class JobSocket:
    def __init__(self, shim: Shim, daemon: str, environment: dict[str, str]) -> None:
        self._shim, self._daemon, self._environment = shim, daemon, environment
        self.address = ""
        """For DOCKER_HOST, once it listens."""

    def listen(self, grant: GrantedCards) -> Beside:
        """Make the socket, for the job's keeper to hold."""
        is_default = not self._environment.get("DOCKER_HOST")
        own = listener.listen(self._daemon, is_default=is_default, for_job=True)
        self.address = own.address
        # A fresh interpreter, as behind a shim: gpuwrap may be upgraded while the job runs.
        words = script.command(self._shim, JOB_SOCKET, self._daemon, own.folder)
        environment = self._environment | grant.variables()
        return Beside([own.socket.fileno()], lambda: _standing_by(own, words, environment))

    def listen_without_keeper(self, grant: GrantedCards) -> None:
        """A job with no card has no keeper, so a helper holds the socket until the job ends."""
        beside, job = self.listen(grant), Watch.on_self()

        def hold() -> None:
            os.chdir("/")
            with beside.context():
                while not job.ended():
                    wait_for_any([job], 60)

        children.detach(hold, [*beside.descriptors, *job.descriptors], "gpuwrap-socket")


def plan(shim: Shim, environment: dict[str, str]) -> JobSocket | None:
    """None if the job cannot use a local daemon, or if a pipeline's socket serves it already."""
    address = environment.get("DOCKER_HOST", "")
    if private_socket.is_pipelines(address) or not children.can_detach():
        return None
    environment = private_socket.bypass(environment)
    daemon = local_daemon(environment)
    return JobSocket(shim, daemon, environment) if os.access(daemon, os.W_OK) else None


@contextmanager
def _standing_by(own: Listener, words: list[str], environment: dict[str, str]) -> Iterator[None]:
    def start_server_when_called() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the keeper's.
        as_stdin = os.POSIX_SPAWN_DUP2, own.socket.fileno(), 0
        with own.socket:  # If no server can be started, clients are refused and do not hang.
            ready([own.socket.fileno()], math.inf)
            os.posix_spawn(words[0], words, environment, file_actions=[as_stdin], setsigmask=())

    threading.Thread(target=start_server_when_called, daemon=True).start()
    try:
        yield
    finally:
        own.remove()
