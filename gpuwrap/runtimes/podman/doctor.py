"""What `gpuwrap doctor` checks of Podman: that it answers, and how it attaches NVIDIA's cards."""

import os
import re
from collections.abc import Iterator

from gpuwrap.finding import Finding, error, ok, warning
from gpuwrap.gpus.device import Device
from gpuwrap.runtimes.client import QUICK_SECONDS
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.doctor import check_cdi, check_selinux
from gpuwrap.runtimes.oci.route import Way
from gpuwrap.runtimes.podman import machine
from gpuwrap.runtimes.runtime import Command

_OLD_HOOK = "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json"


def check(command: Command, cards: list[Device], cdi: bool) -> Iterator[Finding]:
    client = command.client()
    machine.checked_defaults(client)
    version = client.version().rpartition(" ")[2]
    client.ask("ps", "--quiet", seconds=QUICK_SECONDS)
    remark = ", and is treated as such" if command.words[0] == "docker" else ""
    yield ok(f"{command.path} is Podman {version}{remark}")
    if not cards:
        return
    yield from check_selinux()
    installation = machine.Installation(client)
    routes = {card: installation.route(Config(), [card], cdi) for card in cards}
    if all(route.way is Way.VARIABLE for route in routes.values()):
        yield ok("NVIDIA's hook or runtime attaches GPUs")
    elif tuple(map(int, re.findall("[0-9]+", version)[:2])) < (4, 1):
        yield error(f"Podman {version} cannot attach a GPU by CDI", "Install 4.1 or newer.")
    else:
        yield check_cdi(routes)
        if os.path.exists(_OLD_HOOK):
            yield warning("NVIDIA's old hook conflicts with CDI", f"Remove {_OLD_HOOK}.")
