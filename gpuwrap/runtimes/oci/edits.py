"""What must change in a container's settings for it to get just the granted cards.

Nothing here asks a runtime or changes anything, though env files and /proc are read. A line and a
body each apply the same `Edits`.
"""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.gpus import mps, schedulers, vendors
from gpuwrap.gpus.device import NVIDIA_LIST
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.runtimes import env_files, limits, pass_env
from gpuwrap.runtimes.container import labels_for
from gpuwrap.runtimes.gpu_flags import TOOLKIT_LISTS
from gpuwrap.runtimes.oci import policies
from gpuwrap.runtimes.oci.config import PRIVILEGED, Config
from gpuwrap.runtimes.oci.route import Route, Way
from gpuwrap.runtimes.spec import CAPABILITIES

REPLACED_VARIABLES = {*pass_env.OURS, *TOOLKIT_LISTS}
"""Every rewritten container loses its own values of these, and its own GPU flags."""
# Where NVIDIA's toolkit is set up for Swarm, it obeys such a variable in place of its own list.
_SWARM_LIST = re.compile("DOCKER_RESOURCE_.*GPU.*")


class Machine(NamedTuple):
    """What the runtime on this machine has said about one grant."""

    route: Route | None
    """How it attaches the cards, if they are NVIDIA's."""
    safe_policies: Mapping[str, str]
    """The restart policies that outlast a stop, and what each then becomes."""
    groups: Sequence[str] = ()
    """The groups that a container needs in order to open the cards' device nodes."""
    can_unset: bool = True
    """Whether it can remove a variable of the image."""
    defaults: Config = Config()
    """What its own settings add to every container."""
    exposure: str = ""
    """Anything else outside the launch that may give the container further cards."""
    driver_limit: Mapping[str, str] = MappingProxyType({})
    """For a share: the driver's own limit, if that will work."""
    image_variables: Mapping[str, str] = MappingProxyType({})
    """For a share: the image's variables, if it has been pulled."""


class Edits(NamedTuple):
    dropped_nodes: frozenset[str]
    drops_runtime: bool
    runtime: str
    """A --runtime to add."""
    gpus: Sequence[str]
    """The cards to attach with --gpus."""
    gpu_settings: Mapping[str, str]
    cdi_devices: Sequence[str]
    nodes: Sequence[str]
    groups: Sequence[str]
    unset: Sequence[str]
    """The variables that the container must not have."""
    passed: Sequence[str]
    """The caller's variables that it gets."""
    variables: Mapping[str, str]
    """These must beat env files, --env-host, patterns and the image's ENV."""
    labels: Mapping[str, str]


def edits(
    config: Config,
    grant: GrantedCards,
    machine: Machine,
    environment: dict[str, str],
    patterns: tuple[str, ...],
) -> Edits:
    """`environment` is the caller's, and `patterns` are those of --pass-env."""
    route, by_nodes = machine.route, vendors.get(grant.vendor).attaches_by_nodes
    config = _with_defaults(config, machine)
    way, names = (route.way, route.names) if route else (None, [])
    selection = _selection(config, grant, machine, environment)

    # An image's own `all` would have a vendor's runtime or hook add the other cards.
    variables = {**selection, NVIDIA_LIST: "void", **_attaching(config, route), **grant.variables()}
    for vendor in map(vendors.get, grant.vendors):
        if vendor.toolkit_list:
            variables.setdefault(vendor.toolkit_list, "void")
    with_values = {k: value for k, value in config.variables.items() if k not in config.copied}
    variables |= limits.for_share(
        grant.share, environment, with_values, config.env_files, machine.image_variables
    )
    variables |= machine.driver_limit

    own = [*config.variables, *variables]
    return Edits(
        dropped_nodes=_dropped_nodes(config, grant),
        drops_runtime=_drops_runtime(config, grant),
        runtime=route.runtime if route else "",
        gpus=names if way is Way.GPUS else (),
        gpu_settings=config.gpu_settings,
        cdi_devices=[f"{config.cdi_kind}={name}" for name in names] if way is Way.CDI else (),
        # People also list NVIDIA's nodes, so that a reload of systemd cannot take them away.
        nodes=grant.reachable().nodes if by_nodes or (route and config.lists_nodes) else (),
        groups=[group for group in machine.groups if group not in config.groups],
        unset=[*grant.conflicting(selection), *filter(_SWARM_LIST.fullmatch, config.variables)],
        passed=pass_env.passed(environment, patterns, own, config.env_files),
        variables=variables,
        labels=labels_for(grant) | policies.label_for(config.restart, grant.lease),
    )


def warnings(config: Config, grant: GrantedCards, machine: Machine) -> list[str]:
    lines = []
    safe = machine.safe_policies.get(policies.name_of(config.restart))
    if grant.cards and safe:
        lines.append(
            f"while this container is stopped, --restart={config.restart} becomes {quoted(safe)},"
            " so that a reboot cannot start it on GPUs that it no longer holds;"
            " a start through gpuwrap puts it back"
        )
    cause = _exposure(_with_defaults(config, machine), grant, machine)
    if cause and not grant.is_masked:
        lines.append(f"{cause} can expose every GPU; only a variable masks the others")
    return lines


def _with_defaults(config: Config, machine: Machine) -> Config:
    """Add the ways to other cards that the runtime opens for every container."""
    is_privileged = config.is_privileged
    return config._replace(
        is_privileged=machine.defaults.is_privileged if is_privileged is None else is_privileged,
        openings=(*machine.defaults.openings, *config.openings),
    )


def _exposure(config: Config, grant: GrantedCards, machine: Machine) -> str:
    """What may let the container reach other cards, quoted for a message."""
    if cannot_hide(grant.cards):  # That is so for every launch here, and `doctor` mentions it.
        return ""
    cause = config.exposure(grant.vendor) or machine.exposure
    if not cause and machine.route and machine.route.adds_others:
        return "`all`, the only name that the runtime has for this grant,"
    return cause


def _attaching(config: Config, route: Route | None) -> dict[str, str]:
    """The variables that NVIDIA's toolkit needs on this route."""
    if not route or route.way in (Way.CDI, Way.NODES):
        return {}
    variables = {NVIDIA_LIST: ",".join(route.names)}
    capabilities = config.gpu_settings.get("capabilities", "").split(",")
    wanted = [each for each in capabilities if each != "gpu"]
    if route.way is Way.VARIABLE and any(wanted):
        variables[CAPABILITIES] = ",".join(wanted)
    return variables


def _selection(
    config: Config, grant: GrantedCards, machine: Machine, environment: dict[str, str]
) -> dict[str, str]:
    """The variables that select the granted cards inside the container."""
    route, exposure = machine.route, _exposure(config, grant, machine)
    vendor = vendors.get(grant.vendor)
    if vendor.attaches_by_nodes:
        lists = vendor.all_lists
        fixed = env_files.may_set(config.env_files, lists) if machine.can_unset else set(lists)
        if not exposure:
            return grant.attached(fixed)
        same_view = exposure == PRIVILEGED and vendor.sees_every_card()
        fixed |= vendor.preferred_lists(config.variables)
        return grant.masking(same_view=same_view, unremovable=fixed)

    needs_uuids = grant.is_masked
    if route:
        # A card's device node gives access to all its MIG slices.
        needs_uuids |= route.way is Way.NODES and any(card.parent for card in grant.cards)
        needs_uuids |= route.way is not Way.NODES and mps.has_default_pipes()
        names = {*config.variables, *env_files.set_by_any(config.env_files, [mps.PIPES])}
        needs_uuids |= mps.may_reach(names, config.mounts, environment)
    if (exposure or needs_uuids) and not cannot_hide(grant.cards):
        same_view = not needs_uuids and _keeps_indices(config, grant, environment)
        return grant.masking(same_view=same_view)
    return grant.attached()


def _keeps_indices(config: Config, grant: GrantedCards, environment: dict[str, str]) -> bool:
    """Whether a container that may see further cards is certain to number its own as we do."""
    if schedulers.job(environment) or not vendors.get(grant.vendor).sees_every_card():
        return False
    if any(card.parent for card in grant.cards):  # The container may see other slices than we do.
        return False
    # The node's first cards keep their indices, whichever others are beside them.
    are_first = {card.ordinal for card in grant.cards} == set(range(len(grant.cards)))
    return bool(config.is_privileged) or are_first


def _dropped_nodes(config: Config, grant: GrantedCards) -> frozenset[str]:
    """The container's own device nodes that attach cards."""
    owners = [
        vendor
        for vendor in vendors.every()
        if vendor.name == grant.vendor or vendor.cards_among(list(config.nodes))
    ]
    return frozenset(node for node in config.nodes if any(v.owns_node(node) for v in owners))


def _drops_runtime(config: Config, grant: GrantedCards) -> bool:
    """Whether it names a vendor's runtime that the granted cards have no use for."""
    return any(
        vendor.attaches_by_nodes or vendor.name != grant.vendor
        for vendor in vendors.every()
        if vendor.is_runtime(config.runtime)
    )
