"""`docker stop`, `kill` and `rm`, which also cancel a launch that waits under the given name."""

import os
from contextlib import suppress
from typing import NoReturn

from gpuwrap import console, flags
from gpuwrap.acquire import cancel, cidfile
from gpuwrap.flags import Option
from gpuwrap.ledger import folder
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.oci import grammars
from gpuwrap.runtimes.oci.start import is_ending_signal, read_id, split


def run(command: Command, environment: dict[str, str]) -> NoReturn:
    options: list[Option] = []
    names: list[str] = []
    launches: dict[str, str] = {}
    with cancel.only_warning():
        options, names = _read(command)
        launches = cancel.cancel(folder.locate(environment), names)

    left = []
    for name in names:
        if name not in launches:
            left.append(name)
        elif launches[name]:
            left.append(launches[name] if name.startswith(cidfile.PREFIX) else name)
        elif _may_exist(command, options, name):
            left.append(name)
        else:  # The runtime prints each name that it has dealt with, and would call this unknown.
            console.report(name)
    if left == names:
        command.execute(command.words, {})
    if left:
        command.execute([*command.head, *flags.spell(options, without=[]), "--", *left], {})
    raise SystemExit(0)


def _read(command: Command) -> tuple[list[Option], list[str]]:
    """The options, and the names of the containers that it would end. A --cidfile is read."""
    options, names = split(
        command, grammars.STOP if command.subcommand == "stop" else grammars.KILL
    )
    signal = flags.last(options, "signal") if command.subcommand == "kill" else ""
    if not is_ending_signal(signal) or flags.switched_on(options, "help"):
        return options, []
    files = [each for each in options if each.name == "cidfile" and os.path.isfile(each.value)]
    names += [read_id(each.value) for each in files]
    return [each for each in options if each not in files], names


def _may_exist(command: Command, options: list[Option], name: str) -> bool:
    with suppress(Unreachable):
        return bool(command.client(options).inspect("container", name))
    return not name.startswith(cidfile.PREFIX)
