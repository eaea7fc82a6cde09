"""Remember whether a runtime's hiding of cards has worked with a driver.

Each user has their own file for each runtime and driver version, and believes nobody else's.
"""

import json
import os
import time
from contextlib import suppress
from zlib import crc32

from gpuwrap.errors import Refusal
from gpuwrap.ledger import files
from gpuwrap.ledger.folder import Folder, is_private

# The cause of a failure may pass, as a full disk does.
_FAILURE_SECONDS = 24 * 60 * 60
_LARGEST = 1 << 14


class TrialRecord:
    def __init__(self, state: str, program: str, driver: str) -> None:
        self._state = state
        self._key = ascii([os.geteuid(), os.uname().nodename, os.path.abspath(program), driver])
        self._name = files.trial(crc32(self._key.encode()))

    def load(self) -> str | None:
        """What went wrong, which is empty if nothing did. None if a trial is due."""
        with (
            suppress(OSError, Refusal, ValueError, TypeError, RecursionError),
            Folder(self._state, create=False) as folder,
            open(folder.open(self._name, os.O_RDONLY), "rb") as file,
        ):
            found = os.fstat(file.fileno())
            if not is_private(found):
                return None
            key, fault = json.loads(file.read(_LARGEST))
            is_old = abs(time.time() - found.st_mtime) > _FAILURE_SECONDS
            if key == self._key and isinstance(fault, str) and not (fault and is_old):
                return fault
        return None

    def save(self, fault: str) -> None:
        """If this fails, the next launch makes the trial again."""
        with suppress(OSError, Refusal), Folder(self._state, create=False) as folder:
            folder.remove(self._name)
            with open(folder.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "w") as file:
                json.dump([self._key, fault], file)
