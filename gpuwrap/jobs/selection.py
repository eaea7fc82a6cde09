"""The one way in which a command names jobs: by their IDs, or by a pattern for their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.ledger import ids


class Selection(NamedTuple):
    typed_ids: tuple[str, ...] = ()
    """As they were typed: each is an id or its start."""
    pattern: str = ""
    """A shell pattern."""
    is_exact: bool = False
    """Whether `pattern` is one name, in which no character is special."""

    @classmethod
    def of(cls, operands: Sequence[str], pattern: str | None) -> "Selection":
        """Read a command's operands and the value of its --name, if it has one."""
        if pattern is None:
            return cls(typed_ids=tuple(operands))
        if operands:
            raise Refusal(
                f"got both --name and the ID {quoted(operands[0])}",
                "Give IDs or one --name. Put a pattern in quotes, or the shell expands it.",
            )
        if not pattern.strip():
            raise Refusal("--name is empty", "Give a name, or a pattern such as 'sweep-*'.")
        return cls(pattern=pattern.strip())

    @property
    def is_empty(self) -> bool:
        return not (self.typed_ids or self.pattern)

    def require(self, command: str) -> "Selection":
        """Return this selection, or refuse an empty one."""
        if self.is_empty:
            raise Refusal(
                f"`{command}` needs an ID or --name",
                f"Write: gpuwrap {command} ID, or gpuwrap {command} --name PATTERN",
            )
        return self

    def matches(self, name: str) -> bool:
        """Whether the pattern matches a name. A name such as `lr[0]` also matches itself."""
        return name == self.pattern or (not self.is_exact and fnmatchcase(name, self.pattern))

    @property
    def fixed_text(self) -> str:
        """The longest text that every matching name contains. It may be empty."""
        before_brackets = self.pattern.partition("[")[0]
        return max(re.split(r"[*?]", before_brackets), key=len)

    def choose(self, names: Mapping[str, str], what: str = "job") -> list[str]:
        """The ids of the selected jobs, given each job's name by its id.

        `what` says which jobs those are, for the refusal of an ID or a name that matches none.
        """
        if not self.pattern:
            return list(dict.fromkeys(_complete(text, names, what) for text in self.typed_ids))
        chosen = [job_id for job_id, name in names.items() if self.matches(name)]
        if not chosen:
            raise Refusal(
                f"no {what} has a name that matches {quoted(self.pattern)}",
                "`gpuwrap status` and `history` show the names.",
            )
        return chosen


def _complete(text: str, known: Iterable[str], what: str) -> str:
    try:
        return ids.complete(text, known, what)
    except Refusal as refusal:
        if not re.fullmatch("[0-9a-f]*", ids.prefix(text)):
            refusal.suggest(f"To select jobs by name, write: --name {quoted(text)}")
        raise
