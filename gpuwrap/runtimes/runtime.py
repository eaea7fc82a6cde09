"""What gpuwrap needs from a container runtime, and a command line as its runtime reads it.

A runtime sets `name` and `menu`, and returns a `Launch` for each launch. If its containers can
outlive the client's process, it also has a `container.Tracker`. Its methods import those when they
are called, so that a container that needs no card does not pay for them.
"""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option, UnknownFlag, values
from gpuwrap.runtimes import job_label
from gpuwrap.runtimes.client import Client
from gpuwrap.runtimes.menu import Action, Menu
from gpuwrap.runtimes.table import RUNTIMES
from gpuwrap.system import programs

if TYPE_CHECKING:
    from gpuwrap.finding import Finding
    from gpuwrap.gpus.device import Device
    from gpuwrap.runtimes.container import Container, Targets, Tracker
    from gpuwrap.runtimes.help_text import HelpText
    from gpuwrap.runtimes.launch import Invocation, Launch
    from gpuwrap.system.processes import Process


class Runtime:
    name = ""
    """Its key in `RUNTIMES`, which leases store. Empty for the host."""
    menu = Menu(Grammar(), {})
    late_globals = Grammar()
    """The global options that may also follow a subcommand."""
    gpu_words: tuple[str, ...] = ()
    """A shim refuses a line that it cannot read if one of these is part of one of its words..."""
    gpu_variables: tuple[str, ...] = ()
    """...or if one of these variables is set."""
    preparations: tuple[str, ...] = ()
    """Subcommands that take no card, but that an engine runs with the same prefix as a launch."""
    restarts_containers = True
    """If not, a container has ended when its first process has, and /proc alone can show that."""

    # Reading a command.

    def read(self, words: list[str], environment: dict[str, str]) -> "Command":
        return Command(self, words, environment).follow(self.menu)

    def can_rewrite(self, name: str, path: str) -> bool:
        """Whether gpuwrap can control the cards of the program `name`, found at `path`."""
        return True

    def launch(self, command: "Command") -> "Launch[Invocation]":
        """Read a command with the action LAUNCH or ENTER."""
        raise NotImplementedError

    def targets(self, command: "Command") -> "Targets":
        """For a command with the action START: ask which containers with cards it will start."""
        raise NotImplementedError

    def may_add_gpus(self, command: "Command") -> bool:
        """Whether its own settings can give cards to a launch that has no GPU flag."""
        return False

    def diagnose(self, command: "Command", cards: "list[Device]", cdi: bool) -> "Iterable[Finding]":
        """What `gpuwrap doctor` says of it. `cards` are those of the pool that need a toolkit."""
        return ()

    # Judging a lease for a caller other than its keeper. See `ledger.liveness`.

    def tracker(self, container: "Container", uid: int, env: dict[str, str]) -> "Tracker | None":
        """A tracker for the container of user `uid`, if this caller would use that one anyway.

        Any other tracker would truthfully say that it has no such container. And another user's
        record must not choose what this caller runs or connects to.
        """
        return None

    def may_run(self, lease: str, client: "Process", uid: int, container: "Container") -> bool:
        """False only if /proc shows nothing that is the container, or that may yet start it."""
        return True


class Command:
    """A command line, read as far as its subcommand."""

    def __init__(self, runtime: Runtime, words: list[str], environment: dict[str, str]) -> None:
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
        choice: Menu | Action = menu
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
            subcommand = tuple(self.name.split()[1:])
            extended = self._help.extend(grammar, subcommand)
            if self.late_globals and subcommand:
                self.late_globals |= self._help.add_globals(extended)
            return extended.scan(words, self.name)

    def execute(self, words: list[str], variables: Mapping[str, str | None]) -> NoReturn:
        """Replace this process with the program. A value of None removes that variable."""
        changed = {**self.environment, **variables}
        environment = {name: value for name, value in changed.items() if value is not None}
        path = programs.require(self.words[0], environment)
        if not self.on_host:
            environment = programs.past_shims(path, environment, RUNTIMES)
        programs.execute(path, self._with_job_label(words), environment)

    def _with_job_label(self, words: list[str]) -> list[str]:
        head, label = self.head, job_label.of_caller(self.environment)
        makes_container = self.action is Action.LAUNCH and self.runtime.name in job_label.RUNTIMES
        if not (label and makes_container and words[: len(head)] == head):
            return words
        return [*head, f"--label={job_label.NAME}={label}", *words[len(head) :]]

    def require(self) -> None:
        """Fail as a shell would, if the program cannot be run."""
        programs.require(self.words[0], self.environment)

    def client(self, late: Iterable[Option] = ()) -> Client:
        """A way to ask the runtime questions, with the global options, also the `late` ones."""
        options = [*self.options, *(each for each in late if each.name in self.late_globals)]
        return Client(
            self.path, options, programs.past_shims(self.path, self.environment, RUNTIMES)
        )

    @cached_property
    def _help(self) -> "HelpText":
        from gpuwrap.runtimes.help_text import HelpText

        # Leave out the line's global options, since any of them may keep the help from showing.
        return HelpText(Client(self.path, [], self.client().environment))
