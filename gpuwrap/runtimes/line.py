"""A launch that is read from a command line. A runtime's subclass must write `rewrite`."""

import os
from collections.abc import Iterable, Mapping

from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option, operands, switched_on
from gpuwrap.runtimes import limits, scripts
from gpuwrap.runtimes.launch import Invocation, Launch
from gpuwrap.runtimes.runtime import Command
from gpuwrap.runtimes.table import ENV_PREFIXES


class LineLaunch(Launch[Invocation]):
    def __init__(self, command: Command) -> None:
        program = os.path.basename(command.words[0])
        super().__init__(command.runtime.name, program, command.environment)
        self.command = command
        self.tail: list[str] = []
        """The words after the options, with any `--`. They are never changed."""
        self.payload: list[str] = []
        """The words from the image on."""

    @property
    def title(self) -> str:
        return self.name or scripts.name(self.payload[1:] if self.payload else self.command.words)

    def scan(self, grammar: Grammar) -> list[Option]:
        """Read the subcommand's options, and note the words after them."""
        name = self.command.name
        options, self.tail = self.command.scan(grammar, self.command.rest)
        self.only_help = switched_on(options, "help")
        self.payload = operands(self.tail)
        self.image = "".join(self.payload[:1])
        if not self.payload and not self.only_help:
            raise Refusal(f"`{name}` needs an image", f"See `{name} --help`.")
        return options

    def unchanged(self) -> Invocation:
        return Invocation(self.command.words, {})

    def with_variables(self, variables: Mapping[str, str]) -> Invocation:
        added = [f"--env={name}={value}" for name, value in variables.items()]
        return Invocation([*self.before_tail(), *added, *self.tail], {})

    def before_tail(self) -> list[str]:
        """The words up to the end of the options."""
        return self.command.words[: len(self.command.words) - len(self.tail)]

    def invocation(self, words: list[str], variables: Mapping[str, str | None]) -> Invocation:
        """A rewritten line, whose client also loses the variables of an enclosing job's share."""
        return Invocation(words, {**dict.fromkeys(limits.inherited(self.environment)), **variables})

    def unset(self, names: Iterable[str]) -> dict[str, None]:
        """Remove variables from the runtime's environment, also under any runtime's prefix."""
        spelled = [prefix + name for name in names for prefix in ("", *ENV_PREFIXES)]
        return dict.fromkeys(name for name in spelled if name in self.environment)
