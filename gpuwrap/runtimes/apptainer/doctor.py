"""What `gpuwrap doctor` checks of Apptainer and Singularity."""

import shutil
import subprocess
from collections.abc import Iterator

from gpuwrap.finding import Finding, ok, warning
from gpuwrap.gpus.device import Device
from gpuwrap.runtimes.runtime import Command
from gpuwrap.system.programs import SYSTEM_PATH


def check(command: Command, cards: list[Device]) -> Iterator[Finding]:
    yield ok(f"{command.path} is {command.client().version()}")
    if not cards or not (ldconfig := shutil.which("ldconfig", path=SYSTEM_PATH)):
        return
    if b"libcuda.so" in subprocess.run([ldconfig, "-p"], capture_output=True, check=False).stdout:
        yield ok("--nv will find the driver's libraries")
    else:
        yield warning(
            "--nv finds the driver's libraries through ldconfig, which lists no libcuda",
            "Install the driver's libraries, and run ldconfig as root.",
        )
