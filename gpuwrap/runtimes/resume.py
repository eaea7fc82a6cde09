"""`start` and `restart`, which would put a container back on cards that it no longer holds."""

import subprocess

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.containers.model import LABEL
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.runtimes import Command, tables, verbs

_SELECTORS = "all", "cidfile", "filter", "latest", "running"


def check(command: Command) -> None:
    """Refuse the command if it may start a container that gpuwrap launched."""
    options, names = _split(command)
    global_names = verbs.PODMAN.grammar.takes_value
    late = [option for option in options if option.name in global_names and option.name != "help"]
    client = [command.words[0], *(f"--{o.name}={o.value}" for o in [*command.options, *late])]

    if flags.values(options, *_SELECTORS):
        query = ["ps", "--all", f"--filter=label={LABEL}", "--format={{.Names}}"]
    elif names:
        template = '{{if index .Config.Labels "' + LABEL + '"}}{{.Name}}{{end}}'
        query = ["container", "inspect", f"--format={template}", "--", *names]
    else:
        return
    # If this fails, for a missing container or daemon, the command itself will say so.
    answer = subprocess.run(
        [*client, *query],
        executable=command.path,
        env=command.environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if ours := answer.stdout.split():
        raise Refusal(
            f"`{command.name}` would run {quoted(ours[0].lstrip('/'))} on the GPUs that gpuwrap"
            " once gave it, which may be another job's by then",
            "Remove the container, and launch it again with `run`.",
        )


def _split(command: Command) -> tuple[list[Option], list[str]]:
    """The options and the containers' names, which these subcommands take in any order."""
    grammar = tables.RESTART if command.head[-1] == "restart" else tables.START
    options: list[Option] = []
    names: list[str] = []
    rest = command.rest
    while rest and rest[0] != "--":
        found, rest = grammar.scan(rest, command.name)
        options += found
        if rest and rest[0] != "--":
            names.append(rest[0])
            rest = rest[1:]
    return options, [*names, *rest[1:]]
