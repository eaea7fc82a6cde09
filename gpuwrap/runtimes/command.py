"""A runtime's command line, read as far as its subcommand."""

import os

from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option, UnknownFlag, values
from gpuwrap.system import programs

TYPE_CHECKING = False  # `typing` is too slow to load.
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import NoReturn

    from gpuwrap.runtimes.client import Client
    from gpuwrap.runtimes.runtime import Runtime

# Where a runtime does not know one of these, it is gpuwrap's option, in the wrong place.
OWN_OPTIONS = """
    -n --busy-above --cdi --compute-capability --cuda-version --detach --dry-run --gpus --log
    --memory --model --name --no-wait --optional --pass-env --pool --priority --time --timeout
    --timeout-status
""".split()  # noqa: SIM905


class Action:
    """What gpuwrap does with a subcommand. It is no Enum, since `enum` is too slow to load."""

    PASS = "pass"
    LAUNCH = "launch"
    ENTER = "enter"
    """It runs a command in a container. That is a launch only if cards are asked for."""
    START = "start"
    """It starts existing containers, which first wait for any cards that gpuwrap gave them."""
    STOP = "stop"
    """It ends containers by name, and so also cancels launches that wait under those names."""
    COMPOSE = "compose"
    """It has Docker Compose create or start a project's containers."""
    UNSUPPORTED = "unsupported"


class LaunchGrammar(Grammar):
    """A runtime's options, old and hidden ones included. A test checks them against --help."""

    def unknown(self, flag: str, command: str, *, has_value: bool) -> None:
        if flag in OWN_OPTIONS:
            raise misplaced(flag, command)
        super().unknown(flag, command, has_value=has_value)


def misplaced(flag: str, command: str) -> UnknownFlag:
    return UnknownFlag(
        f"{flag} is gpuwrap's option, and `{command}` would not know it as such",
        f"Put it before the runtime: gpuwrap {flag} ... {command} ...",
    )


class Menu:
    """A command's own options, and the action or further menu for each of its subcommands."""

    def __init__(self, grammar: Grammar, subcommands: "Mapping[str, Menu | str]") -> None:
        self.grammar = grammar
        self.subcommands = subcommands


class Command:
    def __init__(self, runtime: "Runtime", words: list[str], environment: dict[str, str]) -> None:
        self.runtime = runtime
        self.words = words
        self.environment = environment
        self.path = programs.locate(words[0], environment) or words[0]
        self.name = os.path.basename(words[0])
        """The program and its subcommands, for messages: `docker container run`."""
        self.action = Action.LAUNCH
        self.only_help = False
        self.options: list[Option] = []
        """The options before the subcommand."""
        self.rest = words[1:]
        """The words after the subcommand."""
        self.late_globals = set(runtime.late_globals.takes_value)
        """The names of the global options that may also follow the subcommand."""

    @property
    def on_host(self) -> bool:
        return not self.runtime.name

    @property
    def head(self) -> list[str]:
        """The words up to and including the subcommand."""
        return self.words[: len(self.words) - len(self.rest)]

    @property
    def subcommand(self) -> str:
        """In its shortest spelling: `run`, `pod start`."""
        return self.name.partition(" ")[2].removeprefix("container ")

    def follow(self, menu: Menu, *, may_ask: bool = True) -> "Command":
        """Find the subcommand and its action. `may_ask` allows running the program's --help."""
        choice: Menu | str = menu
        while isinstance(choice, Menu):
            if may_ask:
                options, rest = self.scan(choice.grammar, self.rest)
            else:
                options, rest = choice.grammar.scan(self.rest, self.name)
            word = rest[0] if rest else ""
            if word == "--":  # The runtimes skip the word after it when they look for a subcommand.
                raise Refusal(
                    f"cannot tell the subcommand of `{self.name}` after --", "Leave it out."
                )
            self.options += options
            self.rest = rest[1:]
            self.name += f" {word}"
            choice = choice.subcommands.get(word, Action.PASS)
        self.only_help = self.rest[:1] == ["--help"] or "true" in values(self.options, "help")
        self.action = Action.PASS if self.only_help else choice
        return self

    def scan(self, grammar: Grammar, words: list[str]) -> tuple[list[Option], list[str]]:
        """Split off the leading options. One that `grammar` lacks is looked up in --help."""
        try:
            return grammar.scan(words, self.name)
        except UnknownFlag:
            from gpuwrap.runtimes import help_text

            return help_text.extend(grammar, self).scan(words, self.name)

    def execute(self, words: list[str], variables: "Mapping[str, str | None]") -> "NoReturn":
        """Replace this process with the program. A value of None removes that variable."""
        changed = {**self.environment, **variables}
        environment = {name: value for name, value in changed.items() if value is not None}
        path = programs.require(self.words[0], environment)
        programs.execute(
            path, words, environment if self.on_host else _past_shims(path, environment)
        )

    def client(self, late: "Iterable[Option]" = ()) -> "Client":
        """A way to ask the runtime questions, with the global options, also the `late` ones."""
        from gpuwrap.runtimes.client import Client

        options = [*self.options, *(each for each in late if each.name in self.late_globals)]
        return Client(self.path, options, _past_shims(self.path, self.environment))


def _past_shims(path: str, environment: dict[str, str]) -> dict[str, str]:
    """Put the shims last on PATH: a site's wrapper script may call the runtime by name."""
    from gpuwrap.runtimes import RUNTIMES

    if "PATH" not in environment or not programs.is_script(path):
        return environment
    folders = environment["PATH"].split(":")
    folders.sort(key=lambda at: any(programs.is_shim(f"{at}/{name}") for name in RUNTIMES))
    return environment | {"PATH": ":".join(folders)}
