"""The lines `podman run`, `create` and `exec`, also where Podman is installed as `docker`."""

import os
from collections.abc import Iterable
from contextlib import suppress

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import NVIDIA
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import CARDS_LABEL, Container, Phase, labelled_cards
from gpuwrap.runtimes.errors import Remote, Unreachable
from gpuwrap.runtimes.launch import Implicit
from gpuwrap.runtimes.oci import implicit
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.edits import Machine
from gpuwrap.runtimes.oci.exec import ExecLine
from gpuwrap.runtimes.oci.launch import nodes_to_open
from gpuwrap.runtimes.oci.route import Route, Way
from gpuwrap.runtimes.oci.run_line import RunLine
from gpuwrap.runtimes.podman import existing, grammars, machine, pods, settings
from gpuwrap.runtimes.podman.tracker import PodmanTracker
from gpuwrap.runtimes.runtime import Command
from gpuwrap.settings.request import Share

_NAMESPACES = "cgroupns", "ipc", "net", "network", "pid", "userns", "uts"


class PodmanRun(RunLine):
    grammar = grammars.RUN

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self._client = command.client(self.options)
        self._installation = machine.Installation(self._client)
        self._defaults = Config()
        """What containers.conf adds, once `check_extras` has asked. A dry run does not ask."""

    def ask_machine(self, grant: GrantedCards, cdi: bool) -> Machine:
        settings.require_local(self._client)
        route = None
        if grant.vendor == NVIDIA:
            route = self._installation.route(self.config, grant.cards, cdi)
        nodes = nodes_to_open(grant)
        return Machine(
            route=route,
            safe_policies=PodmanTracker.safe_policies,
            groups=machine.groups(self.config, nodes),
            # Asking costs a call of Podman, and only such cards have lists that must be removed.
            can_unset=bool(nodes) and self._installation.can_unset,
            defaults=self._defaults,
            exposure=pods.exposure(self._client, self.options, grant),
        )

    def runs_cdi_hooks_as_root(self, route: Route) -> bool:
        if os.geteuid() != 0 or route.way is not Way.CDI or flags.values(self.options, "userns"):
            return False
        runtime = flags.last(self._client.options, "runtime")
        cgroups = flags.last(self.options, "cgroups")
        return not runtime and cgroups in ("", "enabled", "no-conmon")

    def unset_options(self, names: Iterable[str]) -> list[str]:
        return [f"--unsetenv={name}" for name in names]

    def inspect_image(self, name: str) -> Inspection | None:
        return self._client.image(name)

    def implicit_request(self) -> Implicit | None:
        with suppress(Remote):
            self.check_extras()  # No option takes away a device that containers.conf adds.
            vendor = settings.default_vendor(self.command)
            return implicit.request(self.config, self.environment, vendor, self.pulled_image)
        return None

    def check_extras(self) -> None:
        self._defaults = machine.checked_defaults(self._client)
        self._check_dependencies()

    def container(self) -> Container:
        self._check_dependencies()  # Check again: a dependency can stop during a wait.
        return super().container()

    def tracker(self) -> PodmanTracker:
        return PodmanTracker(self._client)

    def replaced(self) -> Container | None:
        if not (self.name and flags.switched_on(self.options, "replace")):
            return None
        settings.require_local(self._client)
        return self.tracker().named(self.name)

    def earmarked(self) -> list[dict[str, Share]]:
        filters = f"--filter=label={CARDS_LABEL}", "--filter=status=created"
        try:
            found = self._client.containers(*self._client.ids("ps", "-aq", *filters))
        except Unreachable:
            return []  # This only spreads containers over the cards. `start` waits all the same.
        return [labelled_cards(labels(each)[CARDS_LABEL]) for each in found]

    def _check_dependencies(self) -> None:
        """Refuse to start a stopped container of gpuwrap's along with this one.

        Podman first starts the containers that this one requires, or shares a namespace with.
        """
        required = ",".join(flags.values(self.options, "requires")).split(",")
        shared = flags.values(self.options, *_NAMESPACES)
        required += [each.partition(":")[2] for each in shared if each.startswith("container:")]
        if self.only_creates or not any(required):
            return
        started = existing.with_dependencies(self._client, required)
        for target in existing.targets_among(started, self.command, self._client).ours:
            if target.phase is not Phase.ACTIVE:
                raise Refusal(
                    f"`{self.command.name}` would also start {quoted(target.container.name)},"
                    " on GPUs that it does not hold",
                    "Start that one through gpuwrap first.",
                )


class PodmanExec(ExecLine):
    def tracker(self) -> PodmanTracker:
        client = self.command.client(self.options)
        settings.require_local(client)
        return PodmanTracker(client)

    def inspect(self, name: str) -> Inspection | None:
        found = self.command.client(self.options).containers(name)
        return found[0] if found else None

    def config_of(self, found: Inspection) -> Config:
        return existing.config_of(found, self.command)
