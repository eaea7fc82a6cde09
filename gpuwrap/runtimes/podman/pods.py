"""Podman gives each container of a pod the pod's devices and volumes too."""

import re
from contextlib import suppress

from gpuwrap import flags
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.client import Client
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.oci.start import read_id


def exposure(client: Client, options: list[Option], grant: GrantedCards) -> str:
    """Words for a warning if the container's pod may add cards. Empty if it certainly adds none."""
    name, path = flags.last(options, "pod"), flags.last(options, "pod-id-file")
    # A new pod has at most this command's devices, which are the grant's.
    if not (name or path) or name.startswith("new:"):
        return ""
    with suppress(Refusal, OSError):
        if not _may_have_cards(client, name or read_id(path), grant.vendor):
            return ""
    if numbered := [card for card in grant.cards if card.selector.isdigit()]:
        raise Refusal(
            f"this container's pod may have GPUs of its own, and GPU {numbered[0].label}"
            " has no UUID to tell it from them",
            "Create the pod without GPUs. gpuwrap adds each container's own.",
        )
    return "this container's pod"


def _may_have_cards(client: Client, name: str, vendor: str) -> bool:
    if not (pods := client.inspect("pod", name)):
        raise Unreachable("there is no such pod")
    if not (infra := pods[0].get("InfraContainerID")):  # Only that container passes anything on.
        return False
    # Podman shows CDI names nowhere else.
    if re.search(r"\.com/gpu=|--gpus", " ".join(pods[0].get("CreateCommand") or [])):
        return True
    if not (found := client.inspect("container", infra)):
        raise Unreachable("the pod has lost its infra container")
    devices = found[0]["HostConfig"].get("Devices") or []
    paths = [each[side] for each in devices for side in ("PathOnHost", "PathInContainer")]
    paths += [each["Source"] for each in found[0].get("Mounts") or []]
    return any(re.fullmatch(vendors.get(vendor).mount_pattern, path) for path in paths)
