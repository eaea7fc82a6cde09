"""The table of container runtimes. To add one, subclass `runtime.Runtime`, and add a line here.

A command that gpuwrap passes through loads this module, `command`, `runtime` and one runtime's
`__init__`. To keep that quick, those import nothing that a bare interpreter has not loaded.
"""

import os

from gpuwrap.runtimes.command import Action, Command
from gpuwrap.runtimes.runtime import Runtime
from gpuwrap.system import programs

__all__ = ["RUNTIMES", "Action", "Command"]

# Each program's name, and the module that has its `RUNTIME`.
RUNTIMES = {
    "docker": "gpuwrap.runtimes.docker",
    "docker-compose": "gpuwrap.runtimes.docker",
    "docker.io": "gpuwrap.runtimes.docker",
    "nvidia-docker": "gpuwrap.runtimes.docker",
    "podman": "gpuwrap.runtimes.podman",
    "podman-remote": "gpuwrap.runtimes.podman",
    "apptainer": "gpuwrap.runtimes.apptainer",
    "singularity": "gpuwrap.runtimes.apptainer",
}
OTHER_NAMES = "docker-compose", "docker.io", "nvidia-docker", "podman-remote"
"""Scripts choose by whether these exist, so one that is not installed never gets a shim."""


def get(name: str) -> Runtime:
    """For a name that is not in the table, as in a newer gpuwrap's lease, this knows nothing."""
    if name not in RUNTIMES:
        return Runtime()
    runtime: Runtime = __import__(RUNTIMES[name], fromlist=["RUNTIME"]).RUNTIME
    return runtime


def main_names() -> list[str]:
    return [name for name in RUNTIMES if name not in OTHER_NAMES]


def env_prefixes() -> list[str]:
    """Every prefix under which some runtime copies a variable into its containers."""
    return list(dict.fromkeys(prefix for name in RUNTIMES for prefix in get(name).env_prefixes))


def load_trackers() -> None:
    """Import the `tracker` module of each runtime that is a package."""
    for module in RUNTIMES.values():
        __import__(module, fromlist=["RUNTIME", "tracker"])


def read(words: list[str], environment: dict[str, str], *others: str) -> Command:
    """Read a runtime's command line. `others` are what else its first word could have been."""
    program = os.path.basename(words[0])
    if program not in RUNTIMES:
        from gpuwrap.runtimes import unsupported

        raise unsupported.refusal(program, [*RUNTIMES, *others])
    return get(program).read(words, environment)


def on_host(words: list[str], environment: dict[str, str]) -> Command:
    """The command of `gpuwrap exec`."""
    return Command(Runtime(), words, environment)


def is_served(program: str, environment: dict[str, str]) -> bool:
    """Whether it is an installed runtime whose launches gpuwrap can rewrite."""
    name = os.path.basename(program)
    path = name in RUNTIMES and programs.locate(program, environment)
    return bool(path and get(name).can_rewrite(name, path))
