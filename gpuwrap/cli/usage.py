"""The text of --help. tools/generate.py uses it for the man page too."""

import textwrap

from gpuwrap.cli.commands import SUBCOMMANDS, Subcommand
from gpuwrap.settings.options import TABLE, Entry

SYNOPSIS = (
    "gpuwrap [OPTIONS] docker|podman|apptainer|singularity ARGS...",
    "gpuwrap [OPTIONS] COMMAND [ARGS...]",
)
DESCRIPTION = (
    "Wait for free GPUs, run a container or a program on just those, and release them when it"
    " ends. Subcommands that launch nothing, such as `docker ps`, pass through untouched."
)
PRECEDENCE = (
    "An option overrides its variable, which overrides the config files"
    " ~/.config/gpuwrap/config.toml and /etc/gpuwrap.toml. A variable given to the container, as in"
    " `docker run -e GPUWRAP_GPUS=2`, overrides all. GPUWRAP_STATE_DIR names the folder that"
    " all users share (default: /var/tmp/gpuwrap)."
)
_STATUS = (
    "exit status: the command's own; 75 no GPU in time; 125 gpuwrap refused;"
    " 126 and 127 as in a shell; 143 cancelled while it waited."
)
_COLUMN = 26
_WIDTH = 79


def text(command: Subcommand | None = None) -> str:
    """The help for one of gpuwrap's commands, or else for gpuwrap as a whole."""
    if command:
        paragraphs = [
            _fill(f"usage: {synopsis(command)}", indent=7),
            _fill(f"{command.summary[0].upper()}{command.summary[1:]}. {command.details}"),
            "\n".join(["options:", *map(_describe, command.options)]) if command.options else "",
            _fill(f"Of the OPTIONS in gpuwrap --help, it takes {_taken(command)}."),
        ]
    else:
        commands = [
            _item(f"{each.name} {each.operands}", each.summary) for each in SUBCOMMANDS.values()
        ]
        paragraphs = [
            "usage: " + "\n       ".join(SYNOPSIS),
            _fill(DESCRIPTION),
            "\n".join(["commands (see gpuwrap COMMAND --help):", *commands]),
            "\n".join(["options:", *map(_describe, TABLE)]),
            _fill(PRECEDENCE),
            _fill(_STATUS),
        ]
    return "\n\n".join(filter(None, paragraphs))


def synopsis(command: Subcommand) -> str:
    own = [f"[--{entry.name} {entry.value}".rstrip() + "]" for entry in command.options]
    return " ".join(["gpuwrap [OPTIONS]", command.name, *own, command.operands]).rstrip()


def summary(entry: Entry) -> str:
    return f"{entry.summary} [{entry.variable}]" if entry.variable else entry.summary


def _taken(command: Subcommand) -> str:
    return ", ".join(f"--{name}" for name in [*command.takes, "quiet", "verbose"])


def _describe(entry: Entry) -> str:
    letter = f"-{entry.letter}, " if entry.letter else "    "
    return _item(f"{letter}--{entry.name} {entry.value}", summary(entry))


def _item(names: str, words: str) -> str:
    names = f"  {names}".rstrip()
    lines = textwrap.wrap(words, _WIDTH - _COLUMN, break_on_hyphens=False)
    first = [names] if len(names) > _COLUMN - 2 else [names.ljust(_COLUMN) + lines.pop(0)]
    return "\n".join([*first, *(" " * _COLUMN + line for line in lines)])


def _fill(words: str, indent: int = 0) -> str:
    return textwrap.fill(words, _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)
