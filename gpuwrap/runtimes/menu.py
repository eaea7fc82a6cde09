"""A runtime's subcommands, and what gpuwrap does with each."""

from collections.abc import Iterator, Mapping
from enum import Enum

from gpuwrap.flags import Grammar, UnknownFlag

# Where a runtime does not know one of these, it is gpuwrap's option, in the wrong place.
OWN_OPTIONS = """
    -n --after --after-any --busy-above --cdi --compute-capability --cuda-version --detach
    --dry-run --gpus --limit --log --mask --memory --model --name --no-wait --optional --pass-env
    --pool --priority --time --timeout --timeout-status
""".split()  # noqa: SIM905


class Action(Enum):
    """What gpuwrap does with a subcommand."""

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
    COMPOSE_STOP = "compose-stop"
    """It has Docker Compose stop a project, and so also cancels an `up` of it that waits."""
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

    def __init__(self, grammar: Grammar, subcommands: Mapping[str, "Menu | Action"]) -> None:
        self.grammar = grammar
        self.subcommands = subcommands

    def actions(self) -> Iterator[tuple[str, Action]]:
        """Each subcommand that gpuwrap serves, here or in a further menu, with its action."""
        for word, choice in self.subcommands.items():
            yield from choice.actions() if isinstance(choice, Menu) else [(word, choice)]
