"""Build and drive the soak's two C programs."""

import os
import subprocess
from pathlib import Path

from rig.processes import Running

GATE = ["sh", "-c", 'read line; exec "$@"', "sh"]
"""Put before a command, this holds it until a `Stepper` is attached."""


def build(name, folder):
    """Static, so that it runs in a container too."""
    source = Path(__file__).with_name(f"{name}.c")
    options = ["-static", "-Wall", "-Werror", "-Wno-unused-result"]
    subprocess.run(["cc", *options, source, "-o", folder / name], check=True)
    return folder / name


class Stepper:
    """Freezes a gated launch, or its keeper, at a step. Leaving the block lets it go."""

    def __init__(self, program, launch, step, whose):
        self._tracer = Running([program, launch.pid, step, whose], stderr=None)
        assert self._tracer.line() == "attached"
        os.write(launch.stdin.fileno(), b"\n")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._tracer.end()

    def wait(self):
        """Return "step", or "last" if there were fewer, or "" if the process never got there."""
        return self._tracer.stdout.readline().decode().partition(" ")[0]
