"""Write completions/ and man/ from gpuwrap's tables of options and commands.

Run it after changing either table; it needs the `generate` extra. The generators read argparse, so
the tables are first copied into a parser, which never parses anything.
"""

import argparse
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage

from gpuwrap import __version__
from gpuwrap.cli import usage
from gpuwrap.cli.commands import SUBCOMMANDS
from gpuwrap.runtimes import OTHER_NAMES, main_names
from gpuwrap.settings.options import TABLE

CHECKOUT = Path(__file__).parent.parent
TEMPLATES = Path(__file__).with_name("templates")
NOTICE = "Written by tools/generate.py: change that, or gpuwrap's tables."

# By shell: its file, where shtab's script registers itself, and what separates alternatives.
SHELLS = {
    "bash": ("gpuwrap.bash", "complete -o bashdefault", " | "),
    "zsh": ("_gpuwrap", "typeset -A opt_args", " | "),
    "fish": ("gpuwrap.fish", None, " "),
}


def spellings(entry):
    return [f"-{entry.letter}"] * bool(entry.letter) + [f"--{entry.name}"]


def add_options(parser, entries, describe):
    for entry in entries:
        kind = {"metavar": entry.value} if entry.value else {"action": "store_true"}
        parser.add_argument(*spellings(entry), help=describe(entry).replace("%", "%%"), **kind)


def as_parser(describe, **options):
    parser = argparse.ArgumentParser("gpuwrap", add_help=False, **options)
    add_options(parser, TABLE, describe)
    commands = parser.add_subparsers(title="commands", prog="gpuwrap")
    for command in SUBCOMMANDS.values():
        own = commands.add_parser(
            command.name,
            help=command.summary,
            usage=usage.synopsis(command),
            add_help=False,
        )
        add_options(own, command.options, describe)
    return parser, commands


def completion(shell):
    parser, commands = as_parser(lambda entry: entry.summary)
    commands.choices["shim"].add_argument("DIR").complete = shtab.DIRECTORY
    commands.choices["doctor"].add_argument("RUNTIME", choices=main_names())
    for name in main_names():
        commands.add_parser(name, help=f"run {name} on free GPUs", add_help=False)

    _, registration, separator = SHELLS[shell]
    script = shtab.complete(parser, shell)
    script = script[: script.rindex(registration)] if registration else script
    lists = {
        "VALUED": [word for entry in TABLE if entry.value for word in spellings(entry)],
        "WRAPPERS": [command.name for command in SUBCOMMANDS.values() if command.takes_command],
        "RUNTIMES": [*main_names(), *OTHER_NAMES],
    }
    handover = (TEMPLATES / f"handover.{shell}").read_text()
    for name, words in lists.items():
        handover = handover.replace(f"@{name}@", separator.join(words))
    return f"{script.rstrip()}\n\n# {NOTICE}\n\n{handover}"


def man_page():
    parser, commands = as_parser(
        usage.summary, description=f"{usage.DESCRIPTION} {usage.PRECEDENCE}"
    )
    for (
        command
    ) in SUBCOMMANDS.values():  # Only here: shtab would offer this in place of the summary.
        commands.choices[command.name].description = command.details
    page = Manpage(parser, format="single-commands-section")
    page.description = "hand out a machine's free GPUs to containers"
    page.source, page.manual = f"gpuwrap {__version__}", "User Commands"
    page.date = ""  # Or the page would differ each day.
    synopsis = (line.replace("gpuwrap ", ".B gpuwrap\n") for line in usage.SYNOPSIS)
    page.add_section("synopsis", "=", "\n.br\n".join(synopsis))
    page.parse_include(TEMPLATES / "sections.man")
    heading, _, body = str(page).partition("\n")
    # A variable's name that is hyphenated or stretched can be neither copied nor searched for.
    return f'.\\" {NOTICE}\n{heading}\n.nh\n.ad l\n{body}'


def files():
    scripts = {f"completions/{name}": completion(shell) for shell, (name, *_) in SHELLS.items()}
    return scripts | {"man/gpuwrap.1": man_page()}


if __name__ == "__main__":
    for name, content in files().items():
        (CHECKOUT / name).write_text(content)
