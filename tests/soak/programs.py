"""Build and drive the soak's two C programs."""

import os
import subprocess
from pathlib import Path

from rig.processes import Running

WAIT_FOR_TRACER = ["sh", "-c", 'read line; exec "$@"', "sh"]
"""A prefix that delays a command until a `Tracer` is attached."""


def build(name, folder):
    """Link it statically, so that it also runs in a container."""
    source = Path(__file__).with_name(f"{name}.c")
    options = ["-static", "-Wall", "-Werror", "-Wno-unused-result"]
    subprocess.run(["cc", *options, source, "-o", folder / name], check=True)
    return folder / name


class Tracer:
    """Freezes a launch, or its keeper, at a step (see tracer.c) until the `with` block ends."""

    def __init__(self, program, launch, step, whose):
        self._tracer = Running([program, launch.pid, step, whose], stderr=None)
        assert self._tracer.line() == "attached"
        os.write(launch.stdin.fileno(), b"\n")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._tracer.end()

    def wait(self):
        """Return the PID of the frozen process, or 0 if it has ended in fewer steps."""
        return int(self._tracer.stdout.readline() or 0)
