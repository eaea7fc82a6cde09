"""AMD's cards: /dev/kfd, and a render node for each."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from gpuwrap.finding import Finding, warning
from gpuwrap.gpus.device import NVIDIA, Device, Node
from gpuwrap.gpus.vendor import GrantView, Progress, Vendor, View
from gpuwrap.gpus.vendors.amd import kfd, rocm
from gpuwrap.gpus.vendors.amd.kfd import AMD, KFD

if TYPE_CHECKING:
    from gpuwrap.gpus.meter import Meter


class Amd(Vendor):
    name = AMD
    mask = rocm.ROCR
    lists = rocm.HIP, rocm.ROCR, rocm.CUDA
    unread_lists = (rocm.OPENCL,)
    node_pattern = "dri(/[a-zA-Z0-9]*)?"
    node_folder = "/dev/dri"
    major = 226
    control_nodes = (KFD,)
    toolkit_list = "AMD_VISIBLE_DEVICES"
    cdi_kind = kfd.CDI_KIND
    uuid_pattern = "GPU-([0-9a-f]{16}|[0-9a-f]{4,}(:[0-9a-f]{2}){2})(-renderD[0-9]+)?"
    allowed = staticmethod(rocm.allowed)
    obeyed_lists = staticmethod(rocm.obeyed)
    sees_every_card = staticmethod(kfd.sees_every_card)

    def may_be_present(self) -> bool:
        return os.path.exists(KFD)

    def discover(self, progress: Progress, *, topology: bool, activity: bool) -> Node:
        return kfd.discover(topology=topology, activity=activity)

    def meter(self, card: Device) -> "Meter":
        from gpuwrap.gpus.vendors.amd.meter import KfdMeter

        return KfdMeter(card)

    def diagnose(self, node: Node, environment: dict[str, str]) -> Iterator[tuple[str, Finding]]:
        if not os.access(KFD, os.R_OK | os.W_OK):
            remedy = "Join its group, which is render or video."
            yield "driver", warning(f"you may not open {KFD}", remedy)

    def owns_node(self, path: str) -> bool:
        return bool(re.match(f"{KFD}$|/dev/dri(/|$)", path))

    def cards_among(self, paths: list[str]) -> list[str]:
        if KFD not in paths:  # Without it, a render node is only for drawing.
            return []
        cards = [path for path in paths if path.startswith("/dev/dri/renderD")]
        return cards if cards and self.node_folder not in paths else [self.node_folder]

    def select(self, grant: GrantView, unremovable: Collection[str]) -> dict[str, str]:
        needed = set(unremovable)
        if grant.view is View.UNKNOWN:  # Older versions of HIP take no UUID.
            needed.add(rocm.ROCR)
        if NVIDIA in grant.vendors:  # CUDA's list will be empty. HIP obeys it, if it has no own.
            needed.add(rocm.HIP)
        return rocm.select(grant.names, needed, masks=grant.view is not View.ONLY_GRANT)

    def preferred_lists(self, variables: Mapping[str, str]) -> set[str]:
        return {rocm.HIP} if variables.get(rocm.HIP) else set()  # Ray's users have no other choice.


VENDOR = Amd()
