"""What bears on GPUs in the settings of a container of Docker or Podman, and what they ask for.

A `Config` is read from a line (`oci.run_line`), from a body of the API (`docker.body`) or from an
inspection. Everything that decides about cards starts from it.
"""

import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import CDI_KIND, NVIDIA, NVIDIA_LIST
from gpuwrap.runtimes import gpu_flags
from gpuwrap.runtimes.gpu_flags import TOOLKIT_LISTS, GpuFlag
from gpuwrap.runtimes.spec import CAPABILITIES, LISTS, GpuSpec, combine, is_only_utility

PRIVILEGED = "--privileged"
OPENINGS = "annotation", "device", "device-cgroup-rule", "mount", "volume"
"""The options that can let a container reach cards beyond those attached to it."""
_TOOLKIT_MOUNTS = "/var/run/nvidia-container-devices"
_NONE: Mapping[str, str] = MappingProxyType({})


class Config(NamedTuple):
    gpu_flags: tuple[GpuFlag, ...] = ()
    """Its requests for GPUs, and its CDI names of GPUs."""
    uses_gpus_option: bool = False
    """Whether any of those is a --gpus."""
    nodes: tuple[str, ...] = ()
    """The host's path of each of its devices."""
    runtime: str = ""
    """The value of --runtime."""
    variables: Mapping[str, str] = _NONE
    """Those that it sets by name, with a value or by copying the caller's."""
    copied: frozenset[str] = frozenset()
    """The names that it gives without a value."""
    indirect: Mapping[str, str] = _NONE
    """The variables about GPUs that it gets in weaker ways, such as from its `env_files`."""
    env_files: tuple[str, ...] = ()
    is_privileged: bool | None = None
    """None leaves it to the runtime's own settings."""
    openings: tuple[tuple[str, str], ...] = ()
    """Each of its `OPENINGS`, with the value."""
    groups: tuple[str, ...] = ()
    added_capabilities: tuple[str, ...] = ()
    """The values of --cap-add."""
    restart: str = ""
    """Its restart policy, as in on-failure:3."""

    @property
    def gpu_settings(self) -> dict[str, str]:
        """The fields of --gpus that choose no card, such as its capabilities."""
        return {key: value for flag in self.gpu_flags for key, value in flag.settings}

    @property
    def cdi_kind(self) -> str:
        """The CDI kind with which it names NVIDIA's cards, or else the usual one."""
        kinds = (flag.cdi_kind for flag in self.gpu_flags if flag.vendor == NVIDIA)
        return next(filter(None, kinds), CDI_KIND)

    @property
    def names_by_cdi(self) -> bool:
        """Whether it has a CDI name for NVIDIA's cards. One in a variable does not count."""
        return any(flag.cdi_kind and flag.vendor == NVIDIA for flag in self.gpu_flags)

    @property
    def lists_nodes(self) -> bool:
        """Whether it attaches NVIDIA's cards by their device nodes."""
        return bool(vendors.get(NVIDIA).cards_among(list(self.nodes))) or "/dev/dxg" in self.nodes

    @property
    def mounts(self) -> list[str]:
        return [value for kind, value in self.openings if kind in ("mount", "volume")]

    @property
    def toolkit_mounts(self) -> list[str]:
        """The mounts that name cards to NVIDIA's toolkit. Those under imex/ name something else."""
        return [each for each in self.mounts if re.search(f"{_TOOLKIT_MOUNTS}/+(?!/|imex/)", each)]

    @property
    def toolkit_annotations(self) -> list[str]:
        """The annotations that name cards to NVIDIA's runtime."""
        annotations = [value for kind, value in self.openings if kind == "annotation"]
        return [each for each in annotations if f"{CDI_KIND}=" in each]

    @property
    def is_administrator(self) -> bool:
        """Whether it adds CAP_SYS_ADMIN, which NVIDIA's toolkit counts as being privileged."""
        names = {each.upper().removeprefix("CAP_") for each in self.added_capabilities}
        return bool(names & {"ALL", "SYS_ADMIN"})

    def exposure(self, vendor: str) -> str:
        """The first option that may expose this vendor's other cards, quoted for a message."""
        if self.is_privileged:
            return PRIVILEGED
        source = vendors.get(vendor).mount_pattern
        exposes = {
            "annotation": "|".join(f"{v.cdi_kind}=" for v in vendors.every() if v.cdi_kind),
            "device": "^/+dev/*(:|$)",
            "device-cgroup-rule": rf"^\s*(a|c\s+({vendors.get(vendor).major}|\*):)",
            "mount": f'(^|,)"?(source|src)={source}([,"]|$)|{_TOOLKIT_MOUNTS}',
            "volume": f"^{source}:|{_TOOLKIT_MOUNTS}",
        }
        for kind, value in self.openings:
            if re.search(exposes[kind], value):
                return f"--{kind} {quoted(value)}"
        return ""


def node_of(device: str) -> str:
    """The host's path in a value of --device."""
    return os.path.normpath(device.partition(":")[0]).replace("//", "/")


def read_spec(config: Config) -> GpuSpec:
    """What a container with these settings asks for."""
    # `-e NAME` without a value copies the caller's pool, and so demands no card.
    toolkits = [name for name in config.variables if name in TOOLKIT_LISTS]
    lists = {name: gpu_flags.from_variable(name, config.variables[name]) for name in toolkits}
    demands = [listed for name, listed in lists.items() if name not in config.copied]

    switches = [
        GpuFlag(f"--runtime {config.runtime}", vendor=vendor.name)
        for vendor in vendors.every()
        if vendor.is_runtime(config.runtime)
    ]
    by_node = _cards_by_node(list(config.nodes))
    if by_node and not by_node.names:
        switches.append(by_node)
    spec = combine(list(config.gpu_flags), demands, switches)
    if by_node:
        flags = [*config.gpu_flags, *filter(None, demands), *switches]
        spec = spec._replace(vendor=_only_vendor(config, by_node, flags))

    variables = {**config.indirect, **config.variables}
    named_vendors = {each.vendor for each in (*config.gpu_flags, *switches, by_node) if each}
    named_vendors.add(spec.vendor)
    return spec._replace(
        has_gpu_flag=spec.has_gpu_flag or any(lists.values()) or bool(by_node),
        nodes=by_node if by_node and by_node.names else None,
        lists={name: text for name, text in variables.items() if name in LISTS},
        only_driver=named_vendors <= {"", NVIDIA}
        and _wants_only_driver(config.gpu_flags, variables, has_nodes=bool(by_node)),
    )


def _cards_by_node(paths: list[str]) -> GpuFlag | None:
    # A control node, such as /dev/kfd, shows which vendor the other nodes are meant for.
    for vendor in sorted(vendors.every(), key=lambda each: not each.control_nodes):
        if names := sorted(set(vendor.cards_among(paths)), key=lambda name: (len(name), name)):
            words = gpu_flags.joined([f"--device {name}" for name in names])
            is_all = names == [vendor.node_folder]
            return GpuFlag(words, names=() if is_all else tuple(names), vendor=vendor.name)
    return None


def _only_vendor(config: Config, by_node: GpuFlag, flags: list[GpuFlag]) -> str:
    """The vendor of a line that lists device nodes. Empty if the line is written for several.

    A script for any machine has a plain --gpus for NVIDIA's cards, and /dev/kfd for AMD's.
    """
    named = {by_node.vendor, *(flag.vendor or NVIDIA for flag in flags)}
    if config.lists_nodes:
        named.add(NVIDIA)
    return named.pop() if len(named) == 1 else ""


def _wants_only_driver(
    given: tuple[GpuFlag, ...], variables: dict[str, str], *, has_nodes: bool
) -> bool:
    """Whether NVIDIA's toolkit is asked for no card, or for no capability but `utility`."""
    # Beside a GPU flag the toolkit's variable says nothing: Docker replaces it, and CDI ignores it.
    lists = [",".join(flag.names) or "all" for flag in given] or [variables.get(NVIDIA_LIST, "all")]
    if not has_nodes and all(gpu_flags.is_no_card(each) for each in lists):
        return True
    by_flag = [dict(flag.settings).get("capabilities", "") for flag in given] or [""]
    return all(is_only_utility(f"{each},{variables.get(CAPABILITIES, '')}") for each in by_flag)
