"""`gpuwrap exec`: a program on the host."""

import os

from gpuwrap.runtimes import Command
from gpuwrap.runtimes.job import CUDA, Grant, Invocation, Job


class Launch(Job):
    def __init__(self, command: Command) -> None:
        super().__init__(command)
        program = os.path.basename(command.words[0])
        if program in ("docker", "podman") and "run" in command.rest:
            self.warning = f"a container does not inherit {CUDA}; write `gpuwrap {program} run ...`"

    def rewrite(self, grant: Grant, patterns: tuple[str, ...]) -> Invocation:
        variables = {**grant.masking(same_view=True), **grant.variables()}
        # If the program starts Apptainer, a prefixed copy from our caller would beat the grant.
        copies = {
            prefix + name: value
            for prefix in ("APPTAINERENV_", "SINGULARITYENV_")
            for name, value in variables.items()
            if prefix + name in self.command.environment
        }
        return Invocation(self.command.words, variables | copies)
