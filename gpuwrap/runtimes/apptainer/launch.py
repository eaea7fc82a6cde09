"""`exec`, `run`, `shell`, `test` and `instance start|run`, in Apptainer and Singularity."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.gpus import mps, vendors
from gpuwrap.gpus.device import NVIDIA, NVIDIA_LIST
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.gpus.vendor import Vendor
from gpuwrap.runtimes import env_files, gpu_flags, limits, pass_env
from gpuwrap.runtimes.apptainer import grammars, hiding, request, settings
from gpuwrap.runtimes.apptainer.request import SWITCHES
from gpuwrap.runtimes.apptainer.settings import PRODUCTS
from gpuwrap.runtimes.apptainer.tracker import Instances, expected
from gpuwrap.runtimes.container import Container
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.launch import HidingTrial, Implicit, Invocation
from gpuwrap.runtimes.line import LineLaunch
from gpuwrap.runtimes.menu import misplaced
from gpuwrap.runtimes.pass_env import OURS
from gpuwrap.runtimes.runtime import Command
from gpuwrap.runtimes.spec import CAPABILITIES
from gpuwrap.system.programs import locate

_INSTANCE_URI = "instance://"
# The runtime's shell unescapes a run of backslashes twice, unless an empty expansion breaks it up.
_ESCAPES = str.maketrans({"$": r"\$", "`": r"\`", "\\": r"\\${_:+}"})


class ApptainerLaunch(LineLaunch):
    inherits_variables = True

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self._options = self.scan(grammars.RUN)
        # To Apptainer, `-n 2` is --net and an image named 2.
        count = self._options and self._options[-1].words == ["-n"] and "".join(self.payload[:1])
        if count and re.fullmatch("all|[0-9.-]+", count) and not os.path.exists(count):
            raise misplaced("-n", command.name)
        self._instance = ""
        """The name of the instance that the command starts, if it starts one."""
        if command.subcommand.startswith("instance ") and not self.only_help:
            self._instance = "".join(self.payload[1:2])
            if not self._instance:
                raise Refusal(f"`{command.name}` needs a name after the image")
        elif self.payload and self.payload[0].startswith(_INSTANCE_URI):
            self.joins = self.payload[0].removeprefix(_INSTANCE_URI)
        self._line = request.Options(command, self._options)
        self.variables, self.spec = self._line.variables, self._line.spec()
        self._is_contained = self._line.is_on("contain", "containall", "compat")

    @property
    def title(self) -> str:
        return self._instance or super().title

    def container(self) -> Container | None:
        return expected(self._instance) if self._instance else None

    def tracker(self) -> Instances | None:
        return Instances(self.command.path, self.environment) if self._instance else None

    def find_joined(self, containers: dict[str, Container]) -> tuple[str, Container] | None:
        instances = Instances(self.command.path, self.environment)
        try:
            return instances.find_among(self.joins, containers)
        except Unreachable as error:
            raise Refusal(f"cannot find the instance {self.joins}: {error}") from None

    def as_seen_inside(self, container: Container, grant: GrantedCards) -> GrantedCards:
        assert container.process
        return hiding.as_in_instance(container.process.pid, grant, self.environment)

    def implicit_request(self) -> Implicit | None:
        always = settings.always_used(self.command)
        used = [each for each in always if not flags.switched_on(self._options, f"no-{each}")]
        if not used:
            return None
        return Implicit(cause=f"its runtime has `always use {used[0]} = yes`", spec=self.spec)

    def warnings(self, grant: GrantedCards, cdi: bool = False) -> Iterator[str]:
        if not grant.is_masked and self._to_hide(grant) and (obstacle := self._obstacle()):
            yield f"{obstacle}, so only a variable masks the other GPUs"

    def capabilities(self) -> str:
        return self._given().get(CAPABILITIES, "")

    def hiding_trial(self, grant: GrantedCards) -> HidingTrial | None:
        if not self._covers(grant):
            return None
        return HidingTrial(self.command.path, partial(_try_hiding, self.command, grant))

    def rewrite(
        self, grant: GrantedCards, patterns: tuple[str, ...] = (), cdi: bool = False
    ) -> Invocation:
        environment, files = self.environment, self._line.files
        ours = {**self._masking(grant, files), **grant.variables()}
        ours |= limits.for_share(grant.share, self._callers(), self.variables, files)
        dropped = [option for option in self._options if self._chooses_cards(option, grant, ours)]
        added = ["--nv"] if grant.vendor == NVIDIA else []
        # --rocm also binds the host's libraries, which break an image that has newer ones.
        if grant.vendor == SWITCHES["rocm"] and (
            self._line.is_on("rocm") or self._may_lack_nodes()
        ):
            added.append("--rocm")
        elif grant.cards and grant.vendor not in SWITCHES.values() and self._may_lack_nodes():
            added += [f"--bind={node}" for node in grant.nodes]
        if self._turns_nv_off(grant):
            added.append("--no-nv")
        added += self._covers(grant)
        if grant.is_masked and self._uses_tool(grant):
            ours[NVIDIA_LIST] = grant.reachable().uuids

        if files or self.variables:
            # Those beat prefixed variables, so use --env too. Quotes keep Singularity before
            # 3.10 from splitting a list at its commas, and later versions drop them.
            pairs = [gpu_flags.csv_record([f"{name}={value}"]) for name, value in ours.items()]
            added += [word for pair in pairs for word in ("--env", pair)]

        overrides = dict(ours)
        copies: dict[str, str] = {}
        for name in pass_env.passed(environment, patterns, [*self.variables, *ours], files):
            if not any(f"{product}ENV_{name}" in environment for product in PRODUCTS):
                overrides[name] = self._literal(environment[name])
                copies |= {f"{product}ENV_{name}": name for product in PRODUCTS}
        # --nvccli reads the plain variables, and Apptainer before 1.4 warns if those differ.
        variables: dict[str, str | None] = dict(ours)
        variables |= self.unset(grant.conflicting(ours))
        for product in PRODUCTS:
            variables |= {f"{product}ENV_{name}": value for name, value in overrides.items()}
            unwanted = [switch for switch, vendor in SWITCHES.items() if vendor != grant.vendor]
            switches = [f"{product}_{switch.upper()}" for switch in unwanted]
            variables |= {name: "" for name in switches if name in environment}

        kept = flags.spell(self._options, without=dropped)
        words = [*self.command.head, *kept, *added, *self.tail]
        return self.invocation(words, variables)._replace(copies=copies)

    def _chooses_cards(self, option: Option, grant: GrantedCards, ours: dict[str, str]) -> bool:
        if option.name == "env":
            return request.pairs(option.value).keys() <= {*OURS, *ours}
        if option.name == "device":
            gpus = list(map(gpu_flags.is_cdi_gpu, option.value.split(",")))
            if any(gpus) and not all(gpus):
                raise Refusal(
                    f"--device {quoted(option.value)} mixes GPUs with other devices",
                    "Give the GPUs a --device of their own.",
                )
            return all(gpus)
        is_kept = option.name == "nvccli" and grant.vendor == NVIDIA
        return option.name in ("gpus", *SWITCHES) and not is_kept

    def _masking(self, grant: GrantedCards, files: list[str]) -> dict[str, str]:
        if (vendor := vendors.get(grant.vendor)).attaches_by_nodes:
            return grant.masking(same_view=True, unremovable=self._unremovable_lists(vendor, files))
        if cannot_hide(grant.cards) or not grant.cards:
            return grant.masking(same_view=True)
        binds = self._line.values("bind", "bindpath", "mount")
        mounts = binds if self._is_contained else [*binds, "/tmp"]
        if mps.may_reach({*self._given(), *env_files.set_by_any(files, [mps.PIPES])}, mounts, {}):
            return grant.masking(same_view=False)
        if self._to_hide(grant) and self._site is not None:
            if grant.is_masked or self._obstacle():
                return grant.masking(same_view=True)
            if hiding.renumbers(grant, binds) and not self._is_oci():
                return grant.renumbered().masking(same_view=True)
        # The container may lack some other cards. The node's first cards keep their indices anyway.
        are_first = {card.ordinal for card in grant.cards} == set(range(len(grant.cards)))
        # A site's configuration can turn nvidia-container-cli on, wherever it is installed.
        by_tool = self._is_contained and (
            self._line.is_on("nvccli") or locate(hiding.TOOL, self.environment)
        )
        return grant.masking(same_view=are_first or not (by_tool or hiding.other_nodes(grant)))

    def _unremovable_lists(self, vendor: Vendor, files: list[str]) -> set[str]:
        """No option removes a variable that the image, an env file or a kept --env sets."""
        kept = map(request.pairs, flags.values(self._options, "env"))
        found = {name for pairs in kept if not pairs.keys() <= OURS for name in pairs}
        found |= env_files.may_set(files, vendor.all_lists) | vendor.preferred_lists(self._given())
        if (scripts := self._image_scripts) is None:
            return found | {vendor.mask}  # No other list that the image may set gets past this one.
        return found | {name for name in vendor.all_lists if name in scripts}

    @cached_property
    def _image_scripts(self) -> str | None:
        """The text of the image's environment scripts. None if they cannot all be read."""
        image = self.payload[0]
        with suppress(Unreachable):
            if os.path.exists(image) and not flags.values(self._options, "app", "overlay"):
                return self.command.client().ask("inspect", "--environment", "--", image)
        return None

    def _given(self) -> dict[str, str]:
        """The caller's variables, and the command's own."""
        return self._callers() | self.variables

    def _callers(self) -> dict[str, str]:
        """The caller's variables. One under a prefix of the runtime's beats the plain one."""
        prefix = re.compile(f"^({'|'.join(PRODUCTS)})ENV_")
        prefixed = {n: value for n, value in self.environment.items() if prefix.match(n)}
        return self.environment | {prefix.sub("", n): value for n, value in prefixed.items()}

    def _may_lack_nodes(self) -> bool:
        """Whether the container may have a minimal /dev, in place of the host's."""
        if self._is_contained or self._is_oci() or self._site is None:
            return True
        return self._site.get("mount dev") == "minimal"

    def _is_oci(self) -> bool:
        by_site = (self._site or {}).get("oci mode") == "yes" and not self._line.is_on("no-oci")
        return self._line.is_on("oci") or by_site

    def _covers(self, grant: GrantedCards) -> list[str]:
        nodes = [] if grant.is_masked or grant.is_monitor else self._to_hide(grant)
        return hiding.covers(nodes) if nodes and not self._obstacle() else []

    def _turns_nv_off(self, grant: GrantedCards) -> bool:
        """A job without NVIDIA's cards gets no NVML, which no trial has seen with all covered."""
        if grant.vendor == NVIDIA or self._keeps_its_dev(grant) or not hiding.other_nodes(grant):
            return False
        return (self._site or {}).get("always use nv") == "yes"

    def _keeps_its_dev(self, grant: GrantedCards) -> bool:
        """An instance keeps its /dev for life. If it has no card, a later command may bring one."""
        return bool(self.joins or (self._instance and not grant.cards))

    def _uses_tool(self, grant: GrantedCards) -> bool:
        by_site = (self._site or {}).get("use nvidia-container-cli") == "yes"
        return grant.vendor == NVIDIA and (by_site or self._line.is_on("nvccli"))

    def _to_hide(self, grant: GrantedCards) -> list[str]:
        """Other cards' nodes that the container would have. A bind over any other is fatal."""
        if self._keeps_its_dev(grant) or not (nodes := hiding.other_nodes(grant)):
            return []
        site = self._site or {}
        unmounted = self._line.values("no-mount")
        if site.get("mount dev") == "no" or "dev" in ",".join(unmounted).split(","):
            return []
        if site.get("mount dev") != "minimal" and not self._is_contained:
            return nodes
        # A /dev of its own gets every card's node from --nv, but only ours from NVIDIA's tool.
        return nodes if grant.vendor == NVIDIA and not self._uses_tool(grant) else []

    def _obstacle(self) -> str:
        """Why nodes cannot be hidden, if they cannot."""
        if self._site is None:
            return (
                f"`{self.command.words[0]} --debug version` names no config file that can be read"
            )
        if self._site.get("user bind control") == "no":
            return "the runtime's config file has `user bind control = no`"
        return ""

    @property
    def _site(self) -> dict[str, str] | None:
        return settings.read(self.command)

    def _literal(self, value: str) -> str:
        """A value as it must be written, since a shell reads it inside double quotes."""
        oci = self._line.is_on("oci") and not self._line.is_on("no-compat")
        if oci or self._line.is_on("no-eval", "compat"):
            return value
        return value.translate(_ESCAPES)


def _try_hiding(command: Command, grant: GrantedCards) -> str:
    from gpuwrap.runtimes.apptainer import trial  # Few launches need it.

    return trial.run(command, grant)
