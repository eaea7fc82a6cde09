"""A new container of Docker or Podman: read a `Config`, work out the `Edits`, and apply them.

A launch that is only read does not import `edits`. Any other has a trial rewrite before it waits.
"""

import os
from abc import abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.container import Container
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.launch import Launch, Rewritten
from gpuwrap.runtimes.oci import driver_limit, inspection, policies
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.spec import CAPABILITIES
from gpuwrap.settings.request import WHOLE

if TYPE_CHECKING:
    from gpuwrap.runtimes.oci.edits import Edits, Machine
    from gpuwrap.runtimes.oci.route import Route
    from gpuwrap.runtimes.oci.tracker import OciTracker


class OciLaunch(Launch[Rewritten]):
    config: Config

    @abstractmethod
    def ask_machine(self, grant: GrantedCards, cdi: bool) -> "Machine":
        """Ask the runtime how it can attach these cards. A remote one is refused."""

    @abstractmethod
    def runs_cdi_hooks_as_root(self, route: "Route") -> bool:
        """Whether NVIDIA's CDI hooks run on this route, as root, for a cgroup of its own."""

    @abstractmethod
    def inspect_image(self, name: str) -> Inspection | None: ...

    @abstractmethod
    def apply(self, changes: "Edits", machine: "Machine") -> Rewritten: ...

    @abstractmethod
    def tracker(self) -> "OciTracker": ...

    def rewrite(
        self, grant: GrantedCards, patterns: tuple[str, ...] = (), cdi: bool = False
    ) -> Rewritten:
        from gpuwrap.runtimes.oci import edits

        machine = self._machine(grant, cdi)
        changes = edits.edits(self.config, grant, machine, self.environment, patterns)
        return self.apply(changes, machine)

    def warnings(self, grant: GrantedCards, cdi: bool = False) -> list[str]:
        from gpuwrap.runtimes.oci import edits

        return edits.warnings(self.config, grant, self._machine(grant, cdi))

    def capabilities(self) -> str:
        variables = {**self.config.indirect, **self.config.variables}
        by_flag = self.config.gpu_settings.get("capabilities", "")
        return f"{by_flag},{variables.get(CAPABILITIES, '')}"

    def container(self) -> Container:
        return Container(
            runtime=self.runtime,
            place=self.tracker().place,
            restarts=policies.restarts(self.config.restart),
            is_attached=self.is_attached,
        )

    def _machine(self, grant: GrantedCards, cdi: bool) -> "Machine":
        """Ask once for each grant. The trial before a wait has no lease, so it is not reused."""
        if (grant, cdi) not in self._answers:
            machine = self.ask_machine(grant.reachable(), cdi)
            is_share = grant.share < WHOLE
            self._answers[grant, cdi] = self._with_limits(machine, grant) if is_share else machine
        return self._answers[grant, cdi]

    def _with_limits(self, machine: "Machine", grant: GrantedCards) -> "Machine":
        """Add what only a share needs to know. Without an answer, the driver sets no limit."""
        route = machine.route
        with suppress(Unreachable):
            image = inspection.variables_of(self.inspect_image(self.image) or {})
            machine = machine._replace(image_variables=image)
            is_exact = route and route.is_known and not route.adds_others
            if route and is_exact and self.runs_cdi_hooks_as_root(route):
                limit = driver_limit.variables(self.config, grant, image)
                machine = machine._replace(driver_limit=limit)
        return machine

    @cached_property
    def _answers(self) -> "dict[tuple[GrantedCards, bool], Machine]":
        return {}


def nodes_to_open(grant: GrantedCards) -> list[str]:
    """The device nodes for which a container may need a group. NVIDIA's are open to all."""
    return grant.nodes if vendors.get(grant.vendor).attaches_by_nodes else []


def groups_of(nodes: list[str]) -> list[str]:
    """The groups that may open these nodes. They are numbers, since an image has other names."""
    return [str(gid) for gid in dict.fromkeys(os.stat(node).st_gid for node in nodes) if gid]
