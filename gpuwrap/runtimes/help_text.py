"""Learn the flags that gpuwrap's tables lack from the installed runtime's own --help."""

import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.client import QUICK_SECONDS, Client
from gpuwrap.runtimes.errors import Unreachable

_HEADING = re.compile(r"^(\S.*):[ \r]*$", re.MULTILINE)
# As Go's pflag prints one: `  -n, --name string[="default"]   What it does`. The further lines of
# a description, which may start with another flag's name, are indented more.
_ENTRY = re.compile(
    r"^  (?:-(?P<letter>\w), | {4})--(?P<name>\w[\w.-]*)"
    r"(?: (?P<kind>\S.*?))??(?:\[=(?P<implied>.*?)\])?"
    r"(?:(?: {2,}|[ \r]*$)(?P<description>.*(?:\n {7}.*)*))",
    re.MULTILINE,
)
_TYPES = re.compile(r"(string|u?int|float|duration|list|map|bytes)([0-9]*|s|Array)")


class _Flag(NamedTuple):
    letter: str
    kind: str
    """The word after its name, which stands for a value."""
    implied: str | None
    """Its value when none is attached. Such a flag never takes the next word."""
    description: str


class HelpText:
    def __init__(self, client: Client) -> None:
        self._client = client

    def extend(self, grammar: Grammar, subcommand: tuple[str, ...]) -> Grammar:
        """A copy of `grammar`, with the further flags that the help leaves no doubt about."""
        extended = grammar.copy()
        for name, flag in _listed(self._client, subcommand).items():
            _learn(extended, name, flag, self._client, subcommand)
        return extended

    def add_globals(self, grammar: Grammar) -> set[str]:
        """Add the global flags, which a subcommand takes but does not list. Returns their names."""
        added = set()
        for name, flag in _listed(self._client, ()).items():
            if name not in grammar.takes_value:
                # A one-letter form may mean something else after the subcommand.
                _learn(grammar, name, flag._replace(letter=""), self._client, ())
                added.add(name)
        return added


def _learn(
    grammar: Grammar, name: str, flag: _Flag, client: Client, subcommand: tuple[str, ...]
) -> None:
    if name not in grammar.takes_value:
        # If a description quotes a word, pflag prints that in place of a type, even for a switch.
        is_quoted = not _TYPES.fullmatch(flag.kind) and flag.kind in flag.description
        if flag.implied is not None or not flag.kind:
            grammar.takes_value[name] = False
            grammar.implied[name] = flag.implied or "true"
        elif flag.kind == "count" and not is_quoted:
            grammar.takes_value[name] = False
            grammar.implied[name] = "+1"
        elif not is_quoted or _needs_a_value(client, subcommand, name):
            grammar.takes_value[name] = True
        else:
            return
    if flag.letter:
        grammar.short.setdefault(flag.letter, name)


def _needs_a_value(client: Client, subcommand: tuple[str, ...], name: str) -> bool:
    with suppress(Unreachable):
        complaint = client.log(*subcommand, "--help", f"--{name}", seconds=QUICK_SECONDS)
        return f"flag needs an argument: --{name}" in complaint
    return False


@cache
def _listed(client: Client, subcommand: tuple[str, ...]) -> dict[str, _Flag]:
    """The flags in a help text's lists of options. Examples and a site's banner do not count."""
    try:
        shown = client.ask(*subcommand, "--help", seconds=QUICK_SECONDS)
    except Unreachable:
        return {}
    _, *parts = _HEADING.split(shown)
    found: dict[str, set[_Flag]] = {}
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        for entry in _ENTRY.finditer(text) if heading.endswith(("Options", "Flags")) else ():
            flag = _Flag(
                entry["letter"] or "",
                entry["kind"] or "",
                entry["implied"] and entry["implied"].strip('"'),
                " ".join(entry["description"].split()),
            )
            found.setdefault(entry["name"], set()).add(flag)
    return {name: flags.pop() for name, flags in found.items() if len(flags) == 1}
