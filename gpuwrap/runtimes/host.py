"""`gpuwrap exec`: a program on the host."""

import os
from collections.abc import Iterator

from gpuwrap import runtimes
from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes import limits
from gpuwrap.runtimes.launch import Invocation, Launch


class HostLaunch(Launch):
    def warnings(self, grant: GrantedCards) -> Iterator[str]:
        name = os.path.basename(self.command.words[0])
        is_client = name in runtimes.main_names() and not runtimes.get(name).env_prefixes
        if is_client and "run" in self.command.rest:
            yield f"a container does not inherit its client's GPUs; write `gpuwrap {name} run ...`"

    def rewrite(self, grant: GrantedCards, patterns: tuple[str, ...]) -> Invocation:
        environment, vendor = self.command.environment, vendors.get(grant.vendor)
        variables = grant.masking(same_view=True, unremovable=vendor.preferred_lists(environment))
        variables |= grant.variables()
        removed = self.unset(grant.conflicting(variables))
        # The program may start a container that inherits its variables. A prefixed copy from our
        # caller would then override the grant. And cards that are plain device nodes reach such a
        # container with no flag for a shim to notice, even if it clears its variables.
        always = vendor.all_lists if vendor.attaches_by_nodes else ()
        copies = {
            prefix + name: value
            for prefix in runtimes.env_prefixes()
            for name, value in variables.items()
            if prefix + name in environment or name in always
        }
        variables |= limits.for_share(grant.share, environment)
        return Invocation(self.command.words, {**variables, **copies, **removed})
