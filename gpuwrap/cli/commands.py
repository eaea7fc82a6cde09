"""gpuwrap's own commands. Each is the module of its name in this package."""

from gpuwrap import flags
from gpuwrap.cli import options
from gpuwrap.cli.options import Entry
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option


class Verb:
    def __init__(self, name: str, operands: str, summary: str, *own: Entry) -> None:
        self.name = name
        self.operands = operands
        """As a usage line shows them. Brackets mark an optional one, and dots a command line."""
        self.summary = summary
        self.options = own


VERBS = {
    verb.name: verb
    for verb in (
        Verb("exec", "COMMAND...", "run a program on the host"),
        Verb("pipeline", "ENGINE...", "run a workflow engine so that its GPU tasks take turns"),
        Verb("shim", "DIR", "write lasting stand-ins for the installed runtimes"),
        Verb("status", "", "list the GPUs, who holds them and who waits"),
        Verb(
            "reserve",
            "",
            "keep GPUs for your later launches",
            Entry("for", "how long: 2h, 1d", value="DURATION"),
        ),
        Verb("release", "[LEASE]", "end your reservation, or a lease that cannot be judged"),
        Verb(
            "drain",
            "GPU",
            "take a GPU out of service once its jobs have ended",
            Entry("reason", "why, for status to show", value="TEXT"),
        ),
        Verb("resume", "GPU", "put a drained GPU back in service"),
    )
}


class Call:
    """One use of a command. gpuwrap's options may come after its name too."""

    def __init__(
        self, verb: Verb, given: list[Option], words: list[str], environment: dict[str, str]
    ) -> None:
        self.verb = verb
        self.environment = environment
        grammar, name = options.grammar(*options.TABLE, *verb.options), f"gpuwrap {verb.name}"
        found, rest = grammar.scan(words, name)
        self.operands: list[str] = []
        while rest and rest[0] != "--" and not verb.operands.endswith("..."):
            self.operands.append(rest[0])
            more, rest = grammar.scan(rest[1:], name)
            found += more
        self.operands += flags.operands(rest)
        own = {entry.name for entry in verb.options}
        self.options = [option for option in found if option.name in own]
        self.given = [*given, *(option for option in found if option.name not in own)]

    def check_operands(self) -> None:
        name, shape = self.verb.name, self.verb.operands
        usage = f"Write: gpuwrap {name} {shape}".rstrip()
        extra = [] if shape.endswith("...") else self.operands[len(shape.split()) :]
        if extra:
            amount = "one argument" if shape else "no arguments"
            raise Refusal(f"`{name}` takes {amount}, but got {quoted(extra[0])}", usage)
        if shape and not shape.startswith("[") and not self.operands:
            raise Refusal(f"`{name}` needs an argument", usage)
