"""Container runtimes: read what a launch asks for, rewrite it for a grant, and follow its work.

This module finds a program's runtime in `table`, and loads only that one. The modules inside the
package never import it.
"""

import os
from importlib import import_module

from gpuwrap.runtimes.menu import Action
from gpuwrap.runtimes.runtime import Command, Runtime
from gpuwrap.runtimes.table import OTHER_NAMES, RUNTIMES, main_names
from gpuwrap.system import programs

__all__ = [
    "OTHER_NAMES",
    "RUNTIMES",
    "Action",
    "Command",
    "Runtime",
    "get",
    "is_served",
    "load_trackers",
    "main_names",
    "on_host",
    "read",
]


def get(name: str) -> Runtime:
    """A program's runtime. An unknown name, as in a newer gpuwrap's lease, gets the defaults."""
    if name not in RUNTIMES:
        return Runtime()
    runtime: Runtime = import_module(RUNTIMES[name]).RUNTIME
    return runtime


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
    from gpuwrap.runtimes.host import Host

    return Command(Host(), words, environment)


def is_served(program: str, environment: dict[str, str]) -> bool:
    """Whether it is an installed runtime whose launches gpuwrap can rewrite."""
    name = os.path.basename(program)
    path = name in RUNTIMES and programs.locate(program, environment)
    return bool(path and get(name).can_rewrite(name, path))
