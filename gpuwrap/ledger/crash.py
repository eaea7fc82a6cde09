"""The note that a keeper leaves when it crashes, since it has no stderr. The newest is kept."""

import os
import time
from contextlib import suppress

from gpuwrap.errors import Refusal, as_refusal
from gpuwrap.ledger import files
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.system.processes import user_name

_SHOWN_SECONDS = 7 * 86400
_LONGEST = 300


def record(ledger: Ledger, lease_id: str, error: Exception) -> None:
    """Write the note. An unexpected error's text is left out, since it may quote secrets."""
    import traceback

    if isinstance(error, Refusal | MemoryError):
        what = as_refusal(error).fault
    else:
        what = (isinstance(error, OSError) and error.strerror) or type(error).__name__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    with suppress(Refusal), ledger.change(deadline=0) as change:
        change.note_crash(f"{what} ({where}, lease {lease_id})\n")


def describe(folder: Folder) -> str:
    """A sentence on the last crash, if there has been one lately."""
    with suppress(OSError, ValueError):
        data, status = folder.read(files.CRASH, listed=False)
        if 0 <= time.time() - status.st_mtime < _SHOWN_SECONDS:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
            what = data[:_LONGEST].decode(errors="replace").strip()
            return f"a keeper of {user_name(status.st_uid)} crashed at {when}: {what}"
    return ""
