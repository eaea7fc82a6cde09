"""NVIDIA's Multi-Process Service. Its clients see only its daemon's cards, numbered from 0."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from gpuwrap.gpus.device import CUDA_LIST, NVIDIA, Device
from gpuwrap.system import processes, programs

PIPES = "CUDA_MPS_PIPE_DIRECTORY"
PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_DEFAULT_PIPES = "/tmp/nvidia-mps"


def is_in_use(environment: Mapping[str, str]) -> bool:
    asked_for = environment.get(PIPES) or environment.get(PERCENTAGE)
    return bool(asked_for) or has_default_pipes()


def has_default_pipes() -> bool:
    """NVIDIA's toolkit mounts these in every container to which it attaches a card."""
    return os.path.exists(f"{_DEFAULT_PIPES}/control")


def may_reach(variables: set[str], mounts: list[str], environment: Mapping[str, str]) -> bool:
    """Whether a container's variables name the daemon's pipes, or its mounts include them."""
    named = os.path.normpath(environment.get(PIPES) or _DEFAULT_PIPES)
    paths = [os.path.normpath(path) for each in mounts for path in re.split('[:,="]', each)]
    return PIPES in variables or any(
        path == named
        or path.endswith("/nvidia-mps")
        or os.path.exists(f"{path}/nvidia-mps/control")
        or os.path.exists(f"{path}/nvidia-cuda-mps-control.pid")
        for path in paths
        if path.startswith("/")
    )


def as_numbered(devices: tuple[Device, ...]) -> tuple[Device, ...]:
    """Under MPS, no index of CUDA's is certain."""
    if not is_in_use(os.environ):
        return devices
    return tuple(d._replace(ordinal=None) if d.vendor == NVIDIA else d for d in devices)


def daemons_list(environment: Mapping[str, str]) -> str | None:
    """The CUDA_VISIBLE_DEVICES that the daemon was started with. Only its user can read that."""
    path = f"{environment.get(PIPES) or _DEFAULT_PIPES}/nvidia-cuda-mps-control.pid"
    with suppress(OSError, ValueError), open(os.open(path, os.O_NONBLOCK), "rb", 0) as file:
        pid = int(file.read(20) or b"")
        if processes.read(pid, "comm").startswith(b"nvidia-cuda-mps"):
            variables = programs.parse_environment(processes.read(pid, "environ"))
            return variables.get(CUDA_LIST)
    return None
