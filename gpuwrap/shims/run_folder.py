"""The files through which a pipeline's shims find its engine. They lie beside the shims."""

import json
import os
from contextlib import suppress

from gpuwrap.system.processes import Process

CANCEL_FILE = "cancelled"
"""An engine's hook creates this file, to cancel every task that still waits."""


def note_engine(notices: str) -> None:
    """Record this process as the engine of the run that has this notices file."""
    with open(_engine_file(notices), "w") as file:
        json.dump([Process.current(), _stderr_of("self")], file)


def engine_of(notices: str, *pids: int) -> tuple[Process | None, bool]:
    """The engine of the run with this notices file, and whether any of `pids` shares its stderr."""
    try:
        with open(_engine_file(notices)) as file:
            engine, terminal = json.load(file)
        return Process(*engine), terminal in map(_stderr_of, pids)
    except (OSError, ValueError):
        return None, False


def _engine_file(notices: str) -> str:
    return os.path.join(os.path.dirname(notices), "engine")


def _stderr_of(process: int | str) -> str:
    with suppress(OSError):
        status = os.stat(f"/proc/{process}/fd/2")
        return f"{status.st_dev}:{status.st_ino}"
    return ""
