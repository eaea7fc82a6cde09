"""`run` and `create`, in the grammar that Docker and Podman share."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.flags import Grammar, Option
from gpuwrap.gpus import mps, vendors
from gpuwrap.gpus.device import CDI_KIND, NVIDIA, NVIDIA_LIST, Device
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.runtimes import Command, env_files, gpu_flags, limits, pass_env
from gpuwrap.runtimes.client import labels
from gpuwrap.runtimes.container import CARDS_LABEL, Unreachable, labelled_cards, labels_for
from gpuwrap.runtimes.launch import Invocation, Launch
from gpuwrap.runtimes.oci import exposure, request
from gpuwrap.runtimes.oci.route import Route, Way
from gpuwrap.runtimes.oci.tracker import is_restart_policy
from gpuwrap.runtimes.pass_env import OURS
from gpuwrap.settings.request import Share


class OciLaunch(Launch):
    grammar: Grammar
    safe_policies: Mapping[str, str]
    """The restart policies that outlast a stop, and what each then becomes."""
    can_unset = True

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.options = self.scan(self.grammar)
        self.name = flags.last(self.options, "name")
        self.cidfile = flags.last(self.options, "cidfile")
        self.only_creates = command.subcommand == "create"
        self.is_attached = not flags.switched_on(self.options, "detach")
        self.needs_terminal = all(
            flags.switched_on(self.options, n) for n in ("interactive", "tty")
        )
        self.restarts = is_restart_policy(flags.last(self.options, "restart"))
        self.oci_runtime = flags.last(self.options, "runtime")
        """The value of --runtime."""
        self.configured: list[Option] = []
        """The options that the runtime's own settings add, once it has been asked for them."""
        self.variables = request.variables(command, self.options)
        self.spec = request.read(command, self.options)
        self.cdi_kind = self.spec.cdi_kind or CDI_KIND
        self._nodes = request.nodes(self.options)
        self._examined: dict[GrantedCards, tuple[Route | None, str]] = {}

    @property
    def names_by_cdi(self) -> bool:
        """Whether --device or --gpus has a CDI name. A CDI name in a variable does not count."""
        values = flags.values(self.options, "device", "gpus")
        return any(f"{self.cdi_kind}=" in value for value in values)

    @property
    def lists_nodes(self) -> bool:
        """Whether the command attaches NVIDIA's cards by their device nodes."""
        paths = list(self._nodes.values())
        return bool(vendors.get(NVIDIA).cards_among(paths)) or "/dev/dxg" in paths

    @abstractmethod
    def require_local(self) -> None:
        """Refuse a runtime on another machine, whose cards are not this one's."""

    def earmarked(self) -> list[dict[str, Share]]:
        client = self.command.client(self.options)
        filters = f"--filter=label={CARDS_LABEL}", "--filter=status=created"
        try:
            found = client.inspect("container", *client.ids("ps", "-aq", *filters))
        except Unreachable:
            return []  # This only spreads containers over the cards. `start` waits all the same.
        return [labelled_cards(labels(each)[CARDS_LABEL]) for each in found]

    @abstractmethod
    def route(self, cards: Sequence[Device]) -> Route:
        """How this command can attach these cards of NVIDIA's on this machine."""

    @abstractmethod
    def unset_options(self, names: list[str]) -> list[str]:
        """The options that remove these variables of the image, if the runtime `can_unset`."""

    def inherited_exposure(self, grant: GrantedCards) -> str:
        """What, outside this command, may give the container further cards."""
        return ""

    def groups(self, nodes: list[str]) -> list[str]:
        """The groups that may open these nodes. They are numbers: an image has other names."""
        return [str(gid) for gid in dict.fromkeys(os.stat(node).st_gid for node in nodes) if gid]

    def warnings(self, grant: GrantedCards) -> Iterator[str]:
        policy = flags.last(self.options, "restart")
        if grant.cards and (safe := self.safe_policies.get(policy.partition(":")[0])):
            yield (
                f"if this container is stopped, --restart={policy} becomes {quoted(safe)},"
                " so that a reboot cannot start it on GPUs that it no longer holds"
            )
        _, cause = self._examine(grant)
        if cause:
            yield f"{cause} can expose every GPU; only a variable masks the others"

    def rewrite(self, grant: GrantedCards, patterns: tuple[str, ...]) -> Invocation:
        self.require_local()
        files = flags.values(self.options, "env-file")
        added, attaching = self._attach(grant)
        visible = self._selection(grant, files)
        if (removed := grant.conflicting(visible)) and self.can_unset:
            added += self.unset_options(removed)
        # These come last, where they beat --env-file, --env-host, patterns and the image's ENV.
        # An image's own `all` would have NVIDIA's runtime or hook add the other cards.
        variables = {**visible, NVIDIA_LIST: "void", **attaching, **grant.variables()}
        for vendor in map(vendors.get, grant.vendors):  # The same goes for other vendors' runtimes.
            if vendor.toolkit_list:
                variables.setdefault(vendor.toolkit_list, "void")
        given = [name for name, equals, _ in request.env_pairs(self.options) if equals]
        variables |= limits.for_share(grant.share, self.command.environment, given, files)
        own = [*self.variables, *variables]
        # By name only: the client reads the values from its environment, and `ps` shows none.
        passed = pass_env.passed(self.command.environment, patterns, own, files)
        added += _each("-e", [*passed, *(f"{name}={value}" for name, value in variables.items())])
        added += _each("--label", [f"{name}={value}" for name, value in labels_for(grant).items()])

        kept = flags.spell(self.options, without=self._dropped(grant))
        # The client must lose the removed variables too, or -e NAME or --env-host would copy them.
        return Invocation([*self.command.head, *kept, *added, *self.tail], self.unset(removed))

    def _examine(self, grant: GrantedCards) -> tuple[Route | None, str]:
        """The route to NVIDIA's cards, and what may expose others. Asked once for each grant."""
        if grant not in self._examined:
            self.require_local()
            route = self.route(grant.cards) if grant.vendor == NVIDIA else None
            cause = exposure.by_option([*self.configured, *self.options], grant.vendor)
            cause = cause or self.inherited_exposure(grant)
            if route and route.adds_others:
                cause = cause or "`all`, the only name that the runtime has for this grant,"
            # A machine that can never hide cards gets no warning here. `doctor` mentions it.
            self._examined[grant] = route, "" if cannot_hide(grant.cards) else cause
        return self._examined[grant]

    def _selection(self, grant: GrantedCards, files: list[str]) -> dict[str, str]:
        """The variables that select the granted cards inside the container."""
        route, exposed = self._examine(grant)
        if (vendor := vendors.get(grant.vendor)).attaches_by_nodes:
            lists = vendor.all_lists
            fixed = env_files.may_set(files, lists) if self.can_unset else set(lists)
            if not exposed:
                return grant.attached(fixed)
            same_view = exposed == exposure.PRIVILEGED and vendor.sees_every_card()
            fixed |= vendor.preferred_lists(self.variables)
            return grant.masking(same_view=same_view, unremovable=fixed)
        mounts = flags.values([*self.configured, *self.options], "mount", "volume")
        # A card's device node gives access to all its MIG slices.
        has_siblings = route and route.way is Way.NODES and any(c.parent for c in grant.cards)
        names = {*self.variables, *env_files.set_by_any(files if route else (), [mps.PIPES])}
        by_mps = route and mps.may_reach(names, mounts, self.command.environment)
        if (exposed or has_siblings or by_mps) and not cannot_hide(grant.cards):
            return grant.masking(same_view=False)
        return grant.attached()

    def _attach(self, grant: GrantedCards) -> tuple[list[str], dict[str, str]]:
        """The options and variables that put the granted cards in the container."""
        nodes = grant.nodes
        if vendors.get(grant.vendor).attaches_by_nodes:
            present = flags.values(self.options, "group-add")
            groups = [group for group in self.groups(nodes) if group not in present]
            return [*_each("--device", nodes), *_each("--group-add", groups)], {}
        if not (route := self._examine(grant)[0]):
            return [], {}
        words, variables = route.spell(self.cdi_kind, self.spec.settings)
        # People also list the nodes so that a reload of systemd cannot take them away.
        return [*words, *_each("--device", nodes if self.lists_nodes else [])], variables

    def _dropped(self, grant: GrantedCards) -> list[Option]:
        """The command's own options that choose or attach cards, which ours replace."""
        dropped = list(filter(_chooses_cards, self.options))
        for vendor in vendors.every():
            is_granted = vendor.name == grant.vendor
            if is_granted or vendor.cards_among(list(self._nodes.values())):
                dropped += [each for each, node in self._nodes.items() if vendor.owns_node(node)]
            if vendor.is_runtime(self.oci_runtime) and (vendor.attaches_by_nodes or not is_granted):
                dropped += [option for option in self.options if option.name == "runtime"]
        return dropped


def _chooses_cards(option: Option) -> bool:
    if option.name == "env":
        return option.value.partition("=")[0] in (*OURS, *gpu_flags.TOOLKIT_LISTS)
    return option.name == "gpus" or (option.name == "device" and gpu_flags.is_cdi_gpu(option.value))


def _each(flag: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]
