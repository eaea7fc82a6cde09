"""NVIDIA's cards. A container needs the driver's libraries too: see `runtimes.oci.route`."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from gpuwrap import phrases
from gpuwrap.finding import Finding, ok, warning
from gpuwrap.gpus.device import CDI_KIND, CUDA_LIST, NVIDIA, NVIDIA_LIST, Device, Node
from gpuwrap.gpus.vendor import GrantView, Progress, Vendor, View
from gpuwrap.gpus.vendors.nvidia import kernel, lists

if TYPE_CHECKING:
    from gpuwrap.gpus.meter import Meter


class Nvidia(Vendor):
    name = NVIDIA
    mask = CUDA_LIST
    node_pattern = "nvidia[0-9]+"
    major = 195
    attaches_by_nodes = False
    toolkit_list = NVIDIA_LIST
    cdi_kind = CDI_KIND
    uuid_pattern = "(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    allowed = staticmethod(lists.allowed)
    device_files = staticmethod(kernel.device_files)
    sees_every_card = staticmethod(kernel.sees_every_card)

    def may_be_present(self) -> bool:
        return True  # The driver makes its device nodes only when it is first used.

    def discover(self, progress: Progress, *, topology: bool, activity: bool) -> Node:
        from gpuwrap.gpus.vendors.nvidia import nvml  # Only the probe's child pays for pynvml.

        return nvml.discover(progress, topology=topology, activity=activity)

    def recheck(self, progress: Progress, known: Node, cards: Collection[Device]) -> Node | None:
        from gpuwrap.gpus.vendors.nvidia import nvml

        return nvml.recheck(progress, known, {card.number or 0 for card in cards})

    def load(self) -> None:
        from gpuwrap.gpus.vendors.nvidia import nvml  # noqa: F401

    def meter(self, card: Device) -> "Meter":
        from gpuwrap.gpus.vendors.nvidia.meter import NvmlMeter

        return NvmlMeter(card)

    def diagnose(self, node: Node, environment: dict[str, str]) -> Iterator[tuple[str, Finding]]:
        if asleep := dict.fromkeys(str(d.number) for d in node.devices if d.persistent is False):
            finding = warning(
                f"persistence mode is off for GPU {phrases.runs(asleep)}, so each launch can spend"
                " seconds on waking a GPU",
                "As root: systemctl enable --now nvidia-persistenced, or nvidia-smi -pm 1.",
            )
            yield "driver", finding
        if len({device.model.partition(" MIG")[0] for device in node.devices if device.model}) > 1:
            yield "order", _check_order(environment)

    def is_restricted(self, environment: dict[str, str]) -> bool:
        return CUDA_LIST in environment or bool(lists.toolkit_entries(environment))

    def is_runtime(self, name: str) -> bool:
        return name.startswith("nvidia")

    def select(self, grant: GrantView, unremovable: Collection[str]) -> dict[str, str]:
        variables = {CUDA_LIST: ",".join(grant.names)}
        if grant.view is not View.ONLY_GRANT:
            variables |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", NVIDIA_LIST: grant.uuids or "void"}
        return variables

    def exclude(self, grant: GrantView) -> dict[str, str]:
        toolkit = {} if grant.view is View.ONLY_GRANT else {NVIDIA_LIST: "void"}
        return super().exclude(grant) | toolkit

    def can_hide(self, cards: Collection[Device]) -> bool:
        return not (kernel.is_wsl() or kernel.is_jetson(cards))


def _check_order(environment: dict[str, str]) -> Finding:
    if environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return ok("the GPUs differ, and CUDA_DEVICE_ORDER numbers them by their place on the bus")
    return warning(
        "the GPUs differ, so a program outside gpuwrap numbers them fastest first, and its"
        " CUDA_VISIBLE_DEVICES=0 may not be the GPU 0 of gpuwrap and nvidia-smi",
        "Set CUDA_DEVICE_ORDER=PCI_BUS_ID in /etc/environment, or name GPUs by UUID.",
    )


VENDOR = Nvidia()
