"""A new container of Docker or Podman: read a `Config`, work out the `Edits`, and apply them."""

import os
from abc import abstractmethod
from functools import cached_property

from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.container import Container
from gpuwrap.runtimes.launch import Launch, Rewritten
from gpuwrap.runtimes.oci import edits, policies
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.edits import Edits, Machine
from gpuwrap.runtimes.oci.tracker import OciTracker
from gpuwrap.runtimes.spec import CAPABILITIES


class OciLaunch(Launch[Rewritten]):
    config: Config

    @abstractmethod
    def ask_machine(self, grant: GrantedCards, cdi: bool) -> Machine:
        """Ask the runtime how it can attach these cards. A remote one is refused."""

    @abstractmethod
    def apply(self, changes: Edits, machine: Machine) -> Rewritten: ...

    @abstractmethod
    def tracker(self) -> OciTracker: ...

    def rewrite(
        self, grant: GrantedCards, patterns: tuple[str, ...] = (), cdi: bool = False
    ) -> Rewritten:
        machine = self._machine(grant, cdi)
        changes = edits.edits(self.config, grant, machine, self.environment, patterns)
        return self.apply(changes, machine)

    def warnings(self, grant: GrantedCards, cdi: bool = False) -> list[str]:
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

    def _machine(self, grant: GrantedCards, cdi: bool) -> Machine:
        """Ask once for each grant. The trial before a wait has no lease, so it is not reused."""
        if (grant, cdi) not in self._answers:
            self._answers[grant, cdi] = self.ask_machine(grant.reachable(), cdi)
        return self._answers[grant, cdi]

    @cached_property
    def _answers(self) -> dict[tuple[GrantedCards, bool], Machine]:
        return {}


def nodes_to_open(grant: GrantedCards) -> list[str]:
    """The device nodes for which a container may need a group. NVIDIA's are open to all."""
    return grant.nodes if vendors.get(grant.vendor).attaches_by_nodes else []


def groups_of(nodes: list[str]) -> list[str]:
    """The groups that may open these nodes. They are numbers, since an image has other names."""
    return [str(gid) for gid in dict.fromkeys(os.stat(node).st_gid for node in nodes) if gid]
