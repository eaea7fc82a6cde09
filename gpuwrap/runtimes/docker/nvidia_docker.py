"""`nvidia-docker`: NVIDIA's script around `docker`, or a link or script that stands in for it.

NVIDIA's adds `--runtime=nvidia` to `run` and `create`, with the cards that NV_GPU names. gpuwrap
writes both into the line, where they are read and replaced like the user's own options. Without
this, a script that still calls `nvidia-docker` would get every card, with no lease.
"""

import os

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.runtimes.runtime import Command
from gpuwrap.system import programs

NAME = "nvidia-docker"


def adds_cards(path: str) -> bool:
    """Whether it attaches cards in a way that no later option undoes, as version 1 did."""
    if programs.is_script(path):
        lines = programs.head(path).splitlines()
        code = b"\n".join(line for line in lines if not line.lstrip().startswith(b"#"))
        return b"--gpus" in code or b"--device" in code
    return os.path.isfile(path) and os.path.basename(os.path.realpath(path)) == NAME


def spell_out(command: Command) -> None:
    """Write the options that the script would add into the command, and take NV_GPU out."""
    path = command.path
    if adds_cards(path):
        raise Refusal(
            f"{quoted(path)} attaches GPUs itself, and gpuwrap could not take them away",
            "Write gpuwrap docker ... or, if it calls docker by name,"
            " gpuwrap exec nvidia-docker ...",
        )
    is_nvidias = programs.is_script(path) and b"--runtime=nvidia" in programs.head(path)
    options = ["--runtime=nvidia"] if is_nvidias else []
    command.environment = dict(command.environment)
    if listed := ",".join(command.environment.pop("NV_GPU", "").replace(",", " ").split()):
        options += ["-e", f"NVIDIA_VISIBLE_DEVICES={listed}"]
    command.words = [*command.head, *options, *command.rest]
    command.rest = [*options, *command.rest]
