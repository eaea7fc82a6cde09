"""The runtimes that gpuwrap stands in front of, and what a command line asks of one.

A pass-through ends here, so this module imports nothing that a bare interpreter has not loaded.
"""

import os

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option, operands
from gpuwrap.runtimes import verbs
from gpuwrap.runtimes.verbs import Action
from gpuwrap.system.handover import locate

# A program's name, then its module in this package and its subcommands.
RUNTIMES = {
    "docker": ("docker", verbs.DOCKER),
    "podman": ("podman", verbs.PODMAN),
    "podman-remote": ("podman", verbs.PODMAN),
    "apptainer": ("apptainer", verbs.APPTAINER),
    "singularity": ("apptainer", verbs.APPTAINER),
}


class Command:
    """A command line, read as far as its subcommand."""

    def __init__(self, words: list[str], environment: dict[str, str]) -> None:
        self.words = words
        self.environment = environment
        self.path = locate(words[0], environment) or words[0]
        self.name = os.path.basename(words[0])
        """The program and its subcommands, for messages: `docker container run`."""
        self.module = "host"
        self.action = Action.LAUNCH
        self.options: list[Option] = []
        """Those before the subcommand."""
        self.rest = words[1:]
        """What follows the subcommand."""

    @property
    def head(self) -> list[str]:
        return self.words[: len(self.words) - len(self.rest)]


def read(words: list[str], environment: dict[str, str]) -> Command:
    """Read the command line of a runtime, or `exec COMMAND`."""
    if words[0] == "exec":
        return _on_host(words[1:], environment)
    program = os.path.basename(words[0])
    if program not in RUNTIMES:
        raise _unknown(program)

    command = Command(words, environment)
    if program == "docker" and _is_podman(command.path):
        program = "podman"
    command.module, menu = RUNTIMES[program]
    choice: verbs.Menu | str = menu
    while isinstance(choice, verbs.Menu):
        verb = _next_verb(command, choice.grammar)
        choice = choice.verbs.get(verb, Action.PASS)
    command.action = Action.PASS if command.rest[:1] == ["--help"] else choice
    return command


def _next_verb(command: Command, grammar: Grammar) -> str:
    options, rest = grammar.scan(command.rest, command.name)
    if rest[:1] == ["--"]:
        # The runtimes skip the word after it when they look for a subcommand.
        raise Refusal(f"cannot tell the subcommand of `{command.name}` after --", "Leave it out.")
    verb = rest[0] if rest else ""
    command.options += options
    command.rest = rest[1:]
    command.name += f" {verb}"
    return verb


def _on_host(words: list[str], environment: dict[str, str]) -> Command:
    if not operands(words):
        raise Refusal("`exec` needs a command", "For example: gpuwrap exec python train.py")
    if words[0].startswith("-") and words[0] != "--":
        raise Refusal(
            f"{quoted(words[0])} is not a command",
            "gpuwrap's options go before `exec`: gpuwrap -n 2 exec COMMAND",
        )
    return Command(operands(words), environment)


def _is_podman(path: str) -> bool:
    """Distributions install Podman as `docker` with a link or a short script."""
    if os.path.basename(os.path.realpath(path)).startswith("podman"):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") and any(
        os.path.basename(word.strip(b"\"'")) == b"podman"
        for line in start.splitlines()
        for word in line.partition(b"#")[0].split()
    )


def _unknown(program: str) -> Refusal:
    if program in ("sudo", "doas"):
        return Refusal(
            f"`{program}` would start the container out of gpuwrap's sight",
            f"Put it first. It drops your variables, so name the pool: "
            f"{program} gpuwrap --pool 0,1 docker ...",
        )
    return Refusal(
        f"{quoted(program)} is neither a container runtime nor a gpuwrap command",
        "Use docker, podman, apptainer, singularity or status; for another program, exec COMMAND.",
    )
