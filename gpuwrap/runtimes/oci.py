"""`run`, in the grammar that Docker and Podman share."""

import os
import re
from abc import abstractmethod

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.containers.model import is_restart_policy, label
from gpuwrap.flags import Grammar, Option
from gpuwrap.runtimes import Command, gpu_flags, whitelist
from gpuwrap.runtimes.gpu_flags import Wish
from gpuwrap.runtimes.job import CUDA, NVIDIA, Grant, Invocation, Job, amd_refusal

_OURS = CUDA, NVIDIA, "GPUWRAP_COUNT", "GPUWRAP_GRANTED", "GPUWRAP_LEASE"

_CARD_NODES = "/+dev(/+nvidia[0-9]+|/*)"
_TOOLKIT_MOUNTS = "/var/run/nvidia-container-devices"
_EXPOSES = {
    "annotation": re.escape(f"{gpu_flags.CDI_KIND}="),
    "device": "^/+dev/*(:|$)",
    "device-cgroup-rule": r"^\s*(a|c\s+(195|\*):)",  # 195 is NVIDIA's major number.
    "mount": f'(^|,)"?(source|src)={_CARD_NODES}([,"]|$)|{_TOOLKIT_MOUNTS}',
    "volume": f"^{_CARD_NODES}:|{_TOOLKIT_MOUNTS}",
}


class OciJob(Job):
    grammar: Grammar
    bare_list_names_cards = False

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.options, self._payload = self._scan(self.grammar)
        self.replaced: list[Option] = []
        """The options that choose GPUs, which give way to ours."""
        self.wishes: list[Wish] = []
        self._listed = ""
        self._wants_nodes = False
        for option in self.options:
            if self._read(option):
                self.replaced.append(option)

        self.request, self.asks_for_all = gpu_flags.combine(self.wishes, self._listed)
        self._exposure = _exposure(self.options)
        if self._exposure:
            self.warning = f"{self._exposure} can expose every GPU; only {CUDA} masks the others"

    @property
    def restarts(self) -> bool:
        return is_restart_policy(flags.last(self.options, "restart"))

    @property
    def cdi_kind(self) -> str:
        return next((wish.cdi_kind for wish in self.wishes if wish.cdi_kind), "")

    @abstractmethod
    def attach(self, grant: Grant) -> tuple[list[str], dict[str, str]]:
        """The options and variables that give a container these cards, one or more."""

    def attach_by_cdi(self, grant: Grant) -> tuple[list[str], dict[str, str]]:
        kind = self.cdi_kind or gpu_flags.CDI_KIND
        words = [word for card in grant.cards for word in ("--device", f"{kind}={card.uuid}")]
        # An image's own `all` would have NVIDIA's runtime or hook add the other cards.
        return words, {NVIDIA: "void"}

    def dropped(self, grant: Grant) -> list[Option]:
        return self.replaced

    def rewrite(self, grant: Grant, patterns: tuple[str, ...]) -> Invocation:
        added, attaching = self.attach(grant) if grant.cards else ([], {NVIDIA: "void"})
        if self._wants_nodes:
            minors = [card.minor for card in grant.cards if card.minor is not None]
            added += [word for minor in minors for word in ("--device", f"/dev/nvidia{minor}")]

        if self._exposure:  # The daemon's numbering need not be this caller's.
            visible = grant.masking(same_view=False)
        else:
            visible = {CUDA: ",".join(map(str, range(len(grant.cards))))}
        # These come last, where they beat --env-file, --env-host, patterns and the image's ENV.
        variables = {**visible, **attaching, **grant.variables()}
        files = flags.values(self.options, "env-file")
        own = [*self.variables, *variables]
        # By name only: the client reads the values from its environment, and `ps` shows none.
        settings = whitelist.passed(self.command.environment, patterns, own, files)
        settings += [f"{name}={value}" for name, value in variables.items()]
        added += [word for setting in settings for word in ("-e", setting)]
        if grant.lease:
            added += ["--label", label(grant.lease)]

        kept = flags.spell(self.options, without=self.dropped(grant))
        return Invocation([*self.command.head, *kept, *added, *self._payload], {})

    def _read(self, option: Option) -> bool:
        """Take note of one option, and say whether it has to give way to ours."""
        if option.name == "gpus":
            bare = self.bare_list_names_cards
            self.wishes.append(gpu_flags.from_gpus(option.value, bare_list_names_cards=bare))
            return True
        if option.name == "device":
            return self._read_device(option.value)
        if option.name == "env":
            name, equals, value = option.value.partition("=")
            if equals or name in self.command.environment:
                self.variables[name] = value if equals else self.command.environment[name]
            if name == NVIDIA:  # A bare name copies the caller's pool, and so chooses nothing.
                self._listed = value
            return name in _OURS
        return False

    def _read_device(self, device: str) -> bool:
        flag = f"--device {quoted(device)}"
        if wish := gpu_flags.from_cdi(flag, [device]):
            self.wishes.append(wish)
            return True
        node = os.path.normpath(device.partition(":")[0])
        if node == "/dev/kfd":
            raise amd_refusal(flag)
        # People list the nodes so that a reload of systemd cannot take them away. They get ours.
        is_card = bool(re.fullmatch("/+dev/nvidia[0-9]+", node))
        self._wants_nodes |= is_card
        return is_card


def _exposure(options: list[Option]) -> str:
    """An option that may let the container open cards beyond those attached to it."""
    if flags.switched_on(options, "privileged"):
        return "--privileged"
    for option in options:
        if option.name in _EXPOSES and re.search(_EXPOSES[option.name], option.value):
            return f"--{option.name} {quoted(option.value)}"
    return ""
