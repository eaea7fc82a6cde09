"""Read options the way Go's pflag does, as Docker, Podman, Apptainer and gpuwrap itself expect.

A pass-through such as `docker ps` loads this module. To keep that fast, it imports nothing from
the standard library that a bare interpreter has not loaded.
"""

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal

TRUE = ("1", "t", "T", "true", "True", "TRUE")


class UnknownFlag(Refusal):
    """A flag that is not in the grammar's table."""


class Option:
    """One option, with the words that spelled it.

    In a cluster such as `-ite A=1` the last option owns the words, and `leftover` (`-it`) is what
    has to stay if that option is taken out.
    """

    __slots__ = ("leftover", "name", "value", "words")

    def __init__(self, name: str, value: str, words: list[str], leftover: list[str]) -> None:
        self.name = name
        self.value = value
        self.words = words
        self.leftover = leftover


class Grammar:
    """The options of one command, from lists of `name` or `n,name` separated by white space."""

    most_options = 50_000  # This many, since a workflow engine may mount each input of a task.

    def __init__(self, switches: str = "", valued: str = "") -> None:
        self.takes_value: dict[str, bool] = {}
        self.short: dict[str, str] = {}
        self.implied: dict[str, str] = {}
        """For the switches that mean something other than `true` when given no value."""
        for table, takes_value in (switches, False), (valued, True):
            for entry in table.split():
                letter, _, name = entry.rpartition(",")
                self.takes_value[name] = takes_value
                if letter:
                    self.short[letter] = name

    def copy(self) -> "Grammar":
        copy = type(self)()
        copy.takes_value, copy.short = dict(self.takes_value), dict(self.short)
        copy.implied = dict(self.implied)
        return copy

    def scan(self, words: list[str], command: str) -> tuple[list[Option], list[str]]:
        """Split `words` into the leading options and the rest, which keeps any `--` it starts with.

        `command` is the command's name, for messages.
        """
        options: list[Option] = []
        at = 0
        while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
            word = words[at]
            *switches, (name, value) = self._read(word, command)
            end = at + 1
            if value is None:
                if end == len(words):
                    raise Refusal(f"`{command}` needs a value after {quoted(word)}")
                value, end = words[end], end + 1
            leftover = [word[: len(switches) + 1]] if switches else []
            options += [Option(switch, text or "", [], []) for switch, text in switches]
            options.append(Option(name, value, words[at:end], leftover))
            at = end
            if len(options) > self.most_options:
                raise Refusal(
                    f"`{command}` has more than {self.most_options:,} options", "Give it fewer."
                )
        return options, words[at:]

    def unknown(self, flag: str, command: str, *, has_value: bool) -> None:
        """Accept or refuse a flag that is not in the table, perhaps from a newer runtime.

        With `=value` attached it cannot be misread. Without, nothing tells whether the next word is
        its value or the image, and a guess could put the GPU options where they have no effect.
        """
        if not has_value:
            raise UnknownFlag(
                f"cannot tell whether {quoted(flag)} of `{command}` takes a value",
                f"If it is not a typo, write {flag}=VALUE, or {flag}=true for a switch.",
            )

    def _read(self, word: str, command: str) -> list[tuple[str, str | None]]:
        """The options in one word. A value of None is to be found in the next word."""
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if name not in self.takes_value:
                _refuse_joined(f"--{name}", command)
                self.unknown(f"--{name}", command, has_value=bool(equals))
            if equals:
                return [(name, value)]
            return [(name, None if self.takes_value[name] else self.implied.get(name, "true"))]

        found: list[tuple[str, str | None]] = []
        for at, letter in enumerate(word[1:], start=2):
            has_value = word[at : at + 1] == "=" and len(word) > at + 1
            if letter not in self.short:
                if letter.isspace():
                    _refuse_joined(word.partition("=")[0], command)
                self.unknown(f"-{letter}", command, has_value=has_value)
            name = self.short.get(letter, letter)
            if has_value:
                return [*found, (name, word[at + 1 :])]
            if self.takes_value[name]:
                return [*found, (name, word[at:] or None)]
            found.append((name, self.implied.get(name, "true")))
        return found


def _refuse_joined(start: str, command: str) -> None:
    """Refuse a word such as '--gpus all'. `start` is without any `=value`, which may be secret."""
    if len(start.split()) > 1:
        raise Refusal(
            f"{quoted(start)} has reached `{command}` as one word",
            "Split it at each space. The usual cause is quotes around a variable of options.",
        )


def values(options: list[Option], *names: str) -> list[str]:
    return [option.value for option in options if option.name in names]


def last(options: list[Option], name: str) -> str:
    """The last value given for an option, or an empty string."""
    return ["", *values(options, name)][-1]


def switched_on(options: list[Option], name: str) -> bool:
    return last(options, name) in TRUE


def spell(options: list[Option], without: list[Option]) -> list[str]:
    """The command-line words that `options` were read from, leaving out those in `without`."""
    dropped = set(without)
    return [word for each in options for word in (each.leftover if each in dropped else each.words)]


def operands(rest: list[str]) -> list[str]:
    """What follows the options, without the `--` that may have ended them."""
    return rest[1:] if rest[:1] == ["--"] else rest
