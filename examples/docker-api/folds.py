"""Six containers at once through Docker's API, each asking for every GPU. It knows no gpuwrap."""

import os
from concurrent.futures import ThreadPoolExecutor

import docker
from docker.types import DeviceRequest


def train(fold: int) -> str:
    output = docker.from_env().containers.run(
        os.environ.get("IMAGE", "busybox"),
        ["sh", "-c", f'echo "fold {fold}: GPUs [$NVIDIA_VISIBLE_DEVICES]"; sleep 1'],
        device_requests=[DeviceRequest(count=-1, capabilities=[["gpu"]])],
        network_mode="none",
        remove=True,
    )
    return output.decode().strip()


with ThreadPoolExecutor(6) as threads:
    print(*threads.map(train, range(6)), sep="\n")
