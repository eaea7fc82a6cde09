"""Make a private socket, in a folder that only its owner can enter."""

import os
import socket
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.system import private_socket


class Listener(NamedTuple):
    socket: socket.socket
    folder: str
    path: str

    @property
    def address(self) -> str:
        return f"unix://{self.path}"

    def remove(self) -> None:
        import shutil

        shutil.rmtree(self.folder, ignore_errors=True)


def listen(daemon: str, *, is_default: bool, for_job: bool = False) -> Listener:
    """`is_default` says that DOCKER_HOST was not set. See `system.private_socket` for the path."""
    folder = (private_socket.JOB_PREFIX if for_job else private_socket.PREFIX) + os.urandom(4).hex()
    path = folder + (private_socket.DEFAULT if is_default else daemon)
    own = Listener(socket.socket(socket.AF_UNIX), folder, path)
    try:
        os.mkdir(folder, 0o700)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            own.socket.bind(path)
            os.chmod(path, 0o600)
            own.socket.listen(socket.SOMAXCONN)
        except OSError:
            own.remove()
            raise
    except OSError as error:
        raise Refusal(f"cannot listen at {path}: {error.strerror or error}") from None
    return own
