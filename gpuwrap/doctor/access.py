"""Whether ordinary users can use a file. Root can use any, so trying it would show nothing."""

import os
import shlex
import stat
from pathlib import Path

READ, WRITE, RUN = os.R_OK, os.W_OK, os.X_OK


def remedy(path: str, needs: int) -> str:
    """The command that gives users what they need of `path`, or "" if they have it.

    What is open to a group other than root's is taken to be for that group on purpose.
    """
    for each in Path(path), Path(path).resolve():
        for folder in reversed(each.parents):
            if folder.exists() and not _allows(folder, RUN):
                return f"chmod a+x {shlex.quote(str(folder))}"
    if not os.path.exists(path) or _allows(Path(path), needs):
        return ""
    letters = "".join(c for c, bit in zip("rwx", (READ, WRITE, RUN), strict=True) if needs & bit)
    return f"chmod a+{letters} {shlex.quote(path)}"


def _allows(path: Path, needs: int) -> bool:
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    return mode & needs == needs or (status.st_gid != 0 and mode >> 3 & needs == needs)
