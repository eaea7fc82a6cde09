"""What `gpuwrap doctor` checks of Podman: that it answers, and how it attaches NVIDIA's cards."""

import os
import re
from collections.abc import Iterator

from gpuwrap.finding import Finding, error, ok, warning
from gpuwrap.gpus.device import Device
from gpuwrap.runtimes.client import QUICK_SECONDS
from gpuwrap.runtimes.oci.doctor import check_cdi
from gpuwrap.runtimes.oci.launch import OciLaunch
from gpuwrap.runtimes.oci.route import Way

_OLD_HOOK = "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json"


def check(job: OciLaunch, cards: list[Device]) -> Iterator[Finding]:
    command = job.command
    version = command.client().version().rpartition(" ")[2]
    command.client().ask("ps", "--quiet", seconds=QUICK_SECONDS)
    is_named_docker = command.words[0] == "docker"
    yield ok(f"{command.path} is Podman {version}" + ", and is treated as such" * is_named_docker)
    if not cards:
        return
    routes = {card: job.route([card]) for card in cards}
    if all(route.way is Way.VARIABLE for route in routes.values()):
        yield ok("NVIDIA's hook or runtime attaches GPUs")
    elif tuple(map(int, re.findall("[0-9]+", version)[:2])) < (4, 1):
        yield error(f"Podman {version} cannot attach a GPU by CDI", "Install 4.1 or newer.")
    else:
        yield check_cdi(routes)
        if os.path.exists(_OLD_HOOK):
            yield warning("NVIDIA's old hook conflicts with CDI", f"Remove {_OLD_HOOK}.")
