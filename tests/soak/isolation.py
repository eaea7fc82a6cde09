"""The soak signals and mounts only in PID and mount namespaces of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_FOLDER = "SOAK_FOLDER"
# The shell is the namespace's init. It reaps orphans, and its exit ends every process of the soak.
_ISOLATED = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--fork", "--kill-child"]
_ISOLATED += ["--mount-proc", "sh", "-c", '"$@"; exit $?', "sh"]


def enter(module):
    """Run the module again in the namespaces, and exit. In there, return a folder for its files."""
    if _FOLDER not in os.environ:
        with tempfile.TemporaryDirectory(prefix="gw-", dir="/tmp") as folder:
            again = [*_ISOLATED, sys.executable, "-m", module, *sys.argv[1:]]
            sys.exit(subprocess.call(again, env={**os.environ, _FOLDER: folder}))
    assert os.getppid() == 1
    os.umask(0o022)
    # In memory, since the runtimes write and sync many files for each container.
    subprocess.run(["mount", "-t", "tmpfs", "-omode=755", "none", os.environ[_FOLDER]], check=True)
    return Path(os.environ[_FOLDER])
