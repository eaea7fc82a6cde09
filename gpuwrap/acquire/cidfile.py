"""A name in a waiting launch's --cidfile, so that `docker kill $(cat FILE)` can cancel it."""

import os
from contextlib import suppress

from gpuwrap.ledger.folder import new_id

PREFIX = "gpuwrap-waiting-"


class Placeholder:
    """A file that cannot be written, or that holds something else, is left to the runtime."""

    def __init__(self, path: str) -> None:
        self.name = PREFIX + new_id()
        self._path = path
        self._is_written = False

    def write(self) -> None:
        if self._is_written:
            return
        self.remove()
        with suppress(OSError), open(self._path, "xb", buffering=0) as file:
            try:
                self._is_written = file.write(self.name.encode()) == len(self.name)
            finally:
                if not self._is_written:  # On a full disk, an empty file would stop the launch.
                    os.unlink(self._path)

    def remove(self) -> None:
        """Remove any placeholder, even a killed waiter's: Docker refuses a file that exists."""
        with suppress(OSError):
            if os.path.isfile(self._path):
                with open(self._path, "rb") as file:
                    if file.read(len(PREFIX)) == PREFIX.encode():
                        os.unlink(self._path)
