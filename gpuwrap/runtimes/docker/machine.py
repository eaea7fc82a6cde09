"""Ask a Docker daemon how it can attach a grant's cards, and which cards are spoken for."""

from collections.abc import Callable, Sequence

from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA, Device
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.client import labels
from gpuwrap.runtimes.container import CARDS_LABEL, labelled_cards
from gpuwrap.runtimes.docker import settings, toolkit
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.docker.tracker import DockerTracker
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.edits import Machine
from gpuwrap.runtimes.oci.launch import groups_of, nodes_to_open
from gpuwrap.runtimes.oci.route import Route, Way, by_cdi_name, by_uuid
from gpuwrap.settings.request import Share


def ask(
    find_daemon: Callable[[], Daemon], config: Config, grant: GrantedCards, cdi: bool
) -> Machine:
    found = None
    if grant.vendor == NVIDIA:
        try:
            found = route(find_daemon(), config, grant.cards, cdi)
        except Unreachable:  # A wrong route by UUID fails, and attaches no other card.
            found = by_uuid(_own_way(config, cdi), grant.cards, is_known=False)
    return Machine(
        route=found,
        safe_policies=DockerTracker.safe_policies,
        groups=groups_of(nodes_to_open(grant)),
    )


def route(daemon: Daemon, config: Config, cards: Sequence[Device], cdi: bool) -> Route:
    """The route to NVIDIA's cards: the launch's own if it has one, or else --gpus if that works."""
    way = _own_way(config, cdi)
    if way is Way.CDI:
        return _by_cdi(daemon, config, cards)
    setup = toolkit.read(daemon, cards)
    if cause := setup.why_variable_is_ignored(config):
        return _only_by_cdi(daemon, config, cards, cause)
    if way is Way.VARIABLE:
        return setup.by_variable(config, cards)
    if not setup.mode and toolkit.hook(daemon):
        if toolkit.gets_wrong_node(daemon, cards):
            return _by_cdi(daemon, config, cards)
        return by_uuid(Way.GPUS, cards)
    return _without_hook(daemon, config, cards, setup)


def runs_cdi_hooks_as_root(daemon: Daemon, way: Way) -> bool:
    """See `OciLaunch.runs_cdi_hooks_as_root`."""
    if way is Way.NODES or (way is Way.GPUS and not toolkit.tries_cdi_first(daemon)):
        return False
    info = daemon.info
    is_confined = {"name=rootless", "name=userns"}.intersection(info.get("SecurityOptions") or ())
    is_local = "Docker Desktop" not in info.get("OperatingSystem", "")
    is_plain = info.get("DefaultRuntime") in ("crun", "nvidia", "runc")
    return info.get("CgroupVersion") == "2" and is_local and is_plain and not is_confined


def earmarked(find_daemon: Callable[[], Daemon]) -> list[dict[str, Share]]:
    """See `Launch.earmarked`."""
    try:
        rows = find_daemon().listed(label=CARDS_LABEL, status="created")
    except Unreachable:
        return []  # This only spreads containers over the cards. `start` waits all the same.
    return [labelled_cards(labels(row)[CARDS_LABEL]) for row in rows]


def _own_way(config: Config, cdi: bool) -> Way:
    if config.names_by_cdi or cdi:
        return Way.CDI
    return Way.VARIABLE if vendors.get(NVIDIA).is_runtime(config.runtime) else Way.GPUS


def _without_hook(
    daemon: Daemon, config: Config, cards: Sequence[Device], setup: toolkit.Toolkit
) -> Route:
    info = daemon.info
    if "Docker Desktop" in info.get("OperatingSystem", ""):  # It brings its own toolkit.
        return by_uuid(Way.GPUS, cards)
    listed = info["Runtimes"].items()
    runtimes = [name for name, each in listed if settings.is_vendors_runtime(NVIDIA, name, each)]
    if (config.runtime or info.get("DefaultRuntime")) in runtimes:
        return setup.by_variable(config, cards)
    if setup.mode and runtimes and not config.runtime:
        return setup.by_variable(config, cards)._replace(runtime=min(runtimes))
    by_cdi = _by_cdi(daemon, config, cards)
    if by_cdi.is_known:
        return by_cdi
    by_hand = config.lists_nodes and not config.uses_gpus_option
    return by_uuid(Way.NODES if by_hand else Way.GPUS, cards, is_known=False)


def _only_by_cdi(daemon: Daemon, config: Config, cards: Sequence[Device], cause: str) -> Route:
    """Any other route would start the container without its cards, and report no error."""
    by_cdi = _by_cdi(daemon, config, cards)
    if not by_cdi.is_known:
        raise Refusal(
            f"NVIDIA's toolkit would not attach the granted GPUs, since {cause}",
            "Change that, or give Docker 28.2 or newer a CDI specification. As root:"
            " nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml",
        )
    return by_cdi


def _by_cdi(daemon: Daemon, config: Config, cards: Sequence[Device]) -> Route:
    return by_cdi_name(Way.CDI, cards, daemon.info.get("CDISpecDirs") or (), config.cdi_kind)
