"""`podman run` and `create`, also where Podman is installed as `docker`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.finding import Finding
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import Device
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.container import Container, Phase, Unreachable
from gpuwrap.runtimes.gpu_flags import is_cdi_gpu
from gpuwrap.runtimes.oci import cdi, implicit
from gpuwrap.runtimes.oci.launch import OciLaunch
from gpuwrap.runtimes.oci.route import Route, Way, by_cdi_name, by_uuid
from gpuwrap.runtimes.podman import grammars, pods, settings
from gpuwrap.runtimes.podman.settings import listed_options
from gpuwrap.runtimes.podman.tracker import PodmanTracker

_NAMESPACES = "cgroupns", "ipc", "net", "network", "pid", "userns", "uts"


class PodmanLaunch(OciLaunch):
    grammar = grammars.RUN
    safe_policies = MappingProxyType({"always": "unless-stopped"})

    def require_local(self) -> None:
        command = self.command
        settings.require_local(command.path, command.options, command.environment)

    def implicit_request(self) -> str:
        with suppress(settings.Remote):
            self.check_extras()  # No option takes away a device that containers.conf adds.
            return implicit.cause(self, settings.default_vendor(self.command))
        return ""

    def diagnose(self, cards: list[Device]) -> Iterator[Finding]:
        from gpuwrap.runtimes.podman import doctor

        return doctor.check(self, cards)

    def check_extras(self) -> None:
        self.configured = settings.run_defaults(self.command.client(self.options))
        if device := next(filter(_is_gpu, flags.values(self.configured, "device")), ""):
            raise Refusal(
                f"Podman's containers.conf adds {quoted(device)} to every container,"
                " whoever holds that GPU",
                "Take it out of `devices` there, or set `devices = []` under [containers] in"
                " ~/.config/containers/containers.conf. gpuwrap adds each job's own GPUs.",
            )
        self._check_dependencies()

    def _check_dependencies(self) -> None:
        """Podman first starts the containers that this one requires, or shares a namespace with."""
        required = ",".join(flags.values(self.options, "requires")).split(",")
        shared = flags.values(self.options, *_NAMESPACES)
        required += [each.partition(":")[2] for each in shared if each.startswith("container:")]
        if self.only_creates or not any(required):
            return
        start = Command(self.command.runtime, self.command.words, self.command.environment)
        start.name = "podman start"
        start.options, start.rest = self.command.client(self.options).options, ["--", *required]
        for target in start.runtime.targets(start):
            if target.phase is not Phase.ACTIVE:
                raise Refusal(
                    f"`{self.command.name}` would also start {quoted(target.container.name)},"
                    " on GPUs that it does not hold",
                    "Start that one through gpuwrap first.",
                )

    def route(self, cards: Sequence[Device]) -> Route:
        # Podman's own --gpus is ignored before 5.0, and takes a count for an index since.
        client, listed = self.command.client(self.options), self._global_options
        usual = cdi.FOLDERS if listed else ()  # Old Podman has no option for them.
        folders = settings.global_option(client, listed, "cdi-spec-dir") or usual
        by_cdi = by_cdi_name(Way.CDI, cards, folders, self.cdi_kind)
        if by_cdi.is_known or self.names_by_cdi or self.prefers_cdi:
            return by_cdi
        if any("nvidia" in name for name in settings.runtime_and_hooks(client, listed)):
            return by_uuid(Way.VARIABLE, cards)
        return by_uuid(Way.NODES, cards, is_known=False) if self.lists_nodes else by_cdi

    @cached_property
    def _global_options(self) -> dict[str, str]:
        with suppress(Unreachable):  # The launch itself will fail then, and say why.
            return listed_options(self.command.client(self.options))
        return {}

    def unset_options(self, names: list[str]) -> list[str]:
        return [f"--unsetenv={name}" for name in names]

    @cached_property
    def can_unset(self) -> bool:  # type: ignore[override]
        """Since Podman 4.0."""
        with suppress(Unreachable):
            return "unsetenv" in listed_options(self.command.client(self.options), "run")
        return False

    def inherited_exposure(self, grant: GrantedCards) -> str:
        return pods.exposure(self.command.client(self.options), self.options, grant)

    def groups(self, nodes: list[str]) -> list[str]:
        present = flags.values(self.options, "group-add")
        if os.geteuid() == 0 and "keep-groups" not in present:
            return super().groups(nodes)
        # In a rootless container, the host's groups have no number. They can only be kept all
        # together, and Podman refuses that beside any other --group-add.
        open_to_all = all(os.stat(node).st_mode & 0o006 == 0o006 for node in nodes)
        return [] if present or open_to_all else ["keep-groups"]

    def container(self) -> Container:
        self._check_dependencies()  # Check again: a dependency can stop during a wait.
        return Container(
            "podman", self.tracker().place, self.restarts, is_attached=self.is_attached
        )

    def replaced(self) -> Container | None:
        if not (self.name and flags.switched_on(self.options, "replace")):
            return None
        self.require_local()
        return self.tracker().named(self.name)

    def tracker(self) -> PodmanTracker:
        return PodmanTracker(self.command.client(self.options))


def _is_gpu(device: str) -> bool:
    node = os.path.normpath(device.partition(":")[0])
    present = map(vendors.get, vendors.possible())
    return is_cdi_gpu(device) or any(
        node in vendor.cards_among([*vendor.control_nodes, node]) for vendor in present
    )
