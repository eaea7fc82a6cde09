"""The text of --help."""

import textwrap

from gpuwrap.cli.commands import VERBS, Verb
from gpuwrap.cli.options import TABLE, Entry

SYNOPSIS = (
    "gpuwrap [OPTIONS] docker|podman|apptainer|singularity ARGS...",
    "gpuwrap [OPTIONS] COMMAND [ARGS...]",
)
DESCRIPTION = (
    "Wait for free GPUs, run a container or a program on just those, and release them when it"
    " ends. Subcommands that launch nothing, such as `docker ps`, pass through untouched."
)
PRECEDENCE = (
    "Each variable sets its option's default, and beats the option's key in"
    " ~/.config/gpuwrap/config.toml and /etc/gpuwrap.toml. Given to the container, as in"
    " `docker run -e GPUWRAP_GPUS=2`, it beats the option. GPUWRAP_STATE_DIR names the folder that"
    " all users share (default: /var/tmp/gpuwrap)."
)
_STATUS = (
    "exit status: the command's own; 75 no GPU in time; 125 gpuwrap refused;"
    " 126 and 127 as in a shell."
)
_COLUMN = 26
_WIDTH = 79


def text(verb: Verb | None = None) -> str:
    return "\n\n".join(filter(None, _of_verb(verb) if verb else _overall()))


def synopsis(verb: Verb) -> str:
    own = [f"[--{entry.name} {entry.value}".rstrip() + "]" for entry in verb.options]
    return " ".join(["gpuwrap [OPTIONS]", verb.name, *own, verb.operands]).rstrip()


def summary(entry: Entry) -> str:
    return f"{entry.summary} [{entry.variable}]" if entry.variable else entry.summary


def _overall() -> list[str]:
    commands = [_item(f"{verb.name} {verb.operands}", verb.summary) for verb in VERBS.values()]
    return [
        "usage: " + "\n       ".join(SYNOPSIS),
        _fill(DESCRIPTION),
        "\n".join(["commands (see gpuwrap COMMAND --help):", *commands]),
        "\n".join(["options:", *map(_describe, TABLE)]),
        _fill(PRECEDENCE),
        _fill(_STATUS),
    ]


def _of_verb(verb: Verb) -> list[str]:
    options = "\n".join(map(_describe, verb.options))
    return [
        _fill(f"usage: {synopsis(verb)}", indent=7),
        _fill(f"{verb.summary[0].upper()}{verb.summary[1:]}. {verb.details}"),
        options and f"options:\n{options}",
        "For gpuwrap's own OPTIONS, see gpuwrap --help.",
    ]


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
