"""`gpuwrap exec`: a program on the host."""

from collections.abc import Iterator, Mapping

from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes import limits
from gpuwrap.runtimes.launch import Invocation
from gpuwrap.runtimes.line import LineLaunch
from gpuwrap.runtimes.runtime import Command, Runtime
from gpuwrap.runtimes.table import ENV_PREFIXES


class Host(Runtime):
    def launch(self, command: Command) -> "HostLaunch":
        return HostLaunch(command)


class HostLaunch(LineLaunch):
    def warnings(self, grant: GrantedCards, cdi: bool = False) -> Iterator[str]:
        name = self.program
        if name in ("docker", "podman") and "run" in self.command.rest:
            yield f"a container does not inherit its client's GPUs; write `gpuwrap {name} run ...`"

    def with_variables(self, variables: Mapping[str, str]) -> Invocation:
        return Invocation(self.command.words, variables)

    def rewrite(
        self, grant: GrantedCards, patterns: tuple[str, ...] = (), cdi: bool = False
    ) -> Invocation:
        environment, vendor = self.environment, vendors.get(grant.vendor)
        variables = grant.masking(same_view=True, unremovable=vendor.preferred_lists(environment))
        variables |= grant.variables()
        removed = self.unset(grant.conflicting(variables))
        # The program may start a container that inherits its variables. A prefixed copy from our
        # caller would then override the grant. And cards that are plain device nodes reach such a
        # container with no flag for a shim to notice, even if it clears its variables.
        always = vendor.all_lists if vendor.attaches_by_nodes else ()
        copies = {
            prefix + name: value
            for prefix in ENV_PREFIXES
            for name, value in variables.items()
            if prefix + name in environment or name in always
        }
        variables |= limits.for_share(grant.share, environment)
        return self.invocation(self.command.words, {**variables, **copies, **removed})
