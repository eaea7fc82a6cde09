"""Ask Podman how it can attach a grant's cards."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import Device
from gpuwrap.runtimes.client import Client
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.gpu_flags import is_cdi_gpu
from gpuwrap.runtimes.oci import cdi
from gpuwrap.runtimes.oci.config import OPENINGS, Config, node_of
from gpuwrap.runtimes.oci.launch import groups_of
from gpuwrap.runtimes.oci.route import Route, Way, by_cdi_name, by_uuid
from gpuwrap.runtimes.podman import settings


class Installation:
    """What one Podman can do. Each of its help texts is read at most once."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def route(self, config: Config, cards: Sequence[Device], prefers_cdi: bool) -> Route:
        """The route to NVIDIA's cards."""
        # Podman's own --gpus is ignored before 5.0, and takes a count for an index since.
        listed = self._global_options
        usual = cdi.FOLDERS if listed else ()  # Old Podman has no option for them.
        folders = settings.global_option(self._client, listed, "cdi-spec-dir") or usual
        by_cdi = by_cdi_name(Way.CDI, cards, folders, config.cdi_kind)
        if by_cdi.is_known or config.names_by_cdi or prefers_cdi:
            return by_cdi
        if any("nvidia" in name for name in settings.runtime_and_hooks(self._client, listed)):
            return by_uuid(Way.VARIABLE, cards)
        return by_uuid(Way.NODES, cards, is_known=False) if config.lists_nodes else by_cdi

    @cached_property
    def can_unset(self) -> bool:
        """Whether it has --unsetenv, as it does since 4.0."""
        with suppress(Unreachable):
            return "unsetenv" in settings.listed_options(self._client, "run")
        return False

    @cached_property
    def _global_options(self) -> dict[str, str]:
        with suppress(Unreachable):  # The launch itself will fail then, and say why.
            return settings.listed_options(self._client)
        return {}


def groups(config: Config, nodes: list[str]) -> list[str]:
    """The values of --group-add with which a container can open these nodes."""
    if os.geteuid() == 0 and "keep-groups" not in config.groups:
        return groups_of(nodes)
    # In a rootless container, the host's groups have no number. They can only be kept all
    # together, and Podman refuses that beside any other --group-add.
    open_to_all = all(os.stat(node).st_mode & 0o006 == 0o006 for node in nodes)
    return [] if config.groups or open_to_all else ["keep-groups"]


def checked_defaults(client: Client) -> Config:
    """What containers.conf adds to every container. A card among that is refused."""
    options = settings.run_defaults(client)
    for device in filter(_is_gpu, flags.values(options, "device")):
        raise Refusal(
            f"Podman's containers.conf adds {quoted(device)} to every container,"
            " whoever holds that GPU",
            "Take it out of `devices` there, or set `devices = []` under [containers] in"
            " ~/.config/containers/containers.conf. gpuwrap adds each job's own GPUs.",
        )
    return Config(
        is_privileged=flags.switched_on(options, "privileged"),
        openings=tuple((each.name, each.value) for each in options if each.name in OPENINGS),
    )


def _is_gpu(device: str) -> bool:
    node = node_of(device)
    present = map(vendors.get, vendors.possible())
    return is_cdi_gpu(device) or any(
        node in vendor.cards_among([*vendor.control_nodes, node]) for vendor in present
    )
