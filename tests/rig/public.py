"""A gpuwrap that any user can run, since the tests' own Python may be under a private home."""

import importlib.util
import os
import shutil
import subprocess

from rig import require
from rig.processes import is_root

PYTHON = "/usr/bin/python3"


def copy_packages(folder):
    """Fill a folder for the PYTHONPATH of the system's Python."""
    require(is_root(), "acting as other users needs root")
    recent = os.path.exists(PYTHON) and subprocess.call([PYTHON, "-c", "import tomllib"]) == 0
    require(recent, f"other users need Python 3.11 as {PYTHON}")
    packages = "certifi charset_normalizer docker filelock gpuwrap idna pynvml requests urllib3"
    packages += " h11 markdown_it mdurl pygments prometheus_client rich spython yaml"
    for spec in map(importlib.util.find_spec, packages.split()):
        if spec.submodule_search_locations:
            shutil.copytree(spec.submodule_search_locations[0], folder / spec.name)
        else:
            shutil.copy(spec.origin, folder)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    subprocess.run([PYTHON, "-m", "compileall", "-q", folder], check=True)
    return folder
