"""Read and rewrite a command line without running anything."""

import shlex

from gpuwrap import runtimes
from gpuwrap.gpus.device import Device
from gpuwrap.gpus.grant import GrantedCards

CARDS = (
    Device("GPU-b", 1, node="/dev/nvidia5", ordinal=1),
    Device("GPU-d", 3, node="/dev/nvidia0", ordinal=3),
)


def command(line, **environment):
    words = shlex.split(line) if isinstance(line, str) else line
    environment = {"PATH": "/nowhere", "DOCKER_CONFIG": "/nowhere", **environment}
    if words[0] == "exec":
        return runtimes.on_host(words[1:], environment)
    return runtimes.read(words, environment)


def job(line, **environment):
    read = command(line, **environment)
    return read.runtime.launch(read)


def rewritten(line, cards=2, **environment):
    return job(line, **environment).rewrite(
        GrantedCards(CARDS[:cards], lease="L" if cards else ""), ()
    )
