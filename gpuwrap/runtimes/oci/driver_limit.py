"""The driver's own limit on a share, which a CDI hook of NVIDIA's toolkit sets for a container.

An older toolkit ignores the variable. But if the hook runs and cannot set the limit, the container
does not start. So the variable is given only where everything that the hook needs is known to hold.
"""

import os
from collections.abc import Mapping

from gpuwrap.gpus import cgroup_limits
from gpuwrap.gpus.device import NVIDIA
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.runtimes import env_files
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.settings.request import WHOLE
from gpuwrap.settings.units import MIB
from gpuwrap.system import processes

_LIMIT = "NVIDIA_GPU_MEMORY_LIMIT"
# The hook also fails if the request is above the limit.
_VARIABLES = _LIMIT, "NVIDIA_GPU_MEMORY_REQUEST"
# Under a sandbox such as gVisor, the hook's cgroup need not be the one that uses the card.
_PLAIN_RUNTIMES = "", "crun", "nvidia", "nvidia-container-runtime", "runc"


def variables(config: Config, grant: GrantedCards, image: Mapping[str, str]) -> dict[str, str]:
    """The limit for a container whose runtime runs the hook as root, if the driver will take it."""
    if grant.share >= WHOLE or grant.vendor != NVIDIA or grant.is_masked:
        return {}
    if cannot_hide(grant.cards) or any(card.parent or not card.memory for card in grant.cards):
        return {}
    given = {*config.variables, *image, *env_files.may_set(config.env_files, _VARIABLES)}
    if given.intersection(_VARIABLES) or os.path.basename(config.runtime) not in _PLAIN_RUNTIMES:
        return {}
    sizes = [card.memory or 0 for card in grant.cards]
    shares = grant.shares or [grant.share] * len(sizes)
    # One value serves all the cards. It must cut no share short, and fit on every card.
    largest = max(share * size for share, size in zip(shares, sizes, strict=True))
    mebibytes = -(-largest // (WHOLE * MIB))
    if mebibytes * MIB > min(sizes) or not _kernel_allows():
        return {}
    is_supported = cgroup_limits.are_supported(grant.cards, grant.driver)
    return {_LIMIT: str(mebibytes)} if is_supported else {}


def _kernel_allows() -> bool:
    """Whether this machine has cgroup v2, and its root is not just that of a user namespace."""
    is_outermost = processes.read("self", "uid_map").split() == [b"0", b"0", b"4294967295"]
    return is_outermost and os.path.exists(f"{cgroup_limits.CGROUPS}/cgroup.controllers")
