"""What another machine has answered: its report, or why there is none. None of it is trusted."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuwrap.reports.remote import Reply

VERSION = 1
"""That of the JSON of both `status` and `history`."""

_SSH_FAILED, _NOT_FOUND = 255, 127
_LONGEST_ERROR = 300
_MOST_FALSE_STARTS = 20
_LARGEST_NUMBER = 2**63
_LATEST = 2**37  # In seconds: thousands of years away, and still a valid date.
_OLDER = r"unknown option \S+|`(?:status|history)` takes (?:no|one) argument"


class Fields(dict[str, object]):
    """A JSON object. A field that is absent, or not of the expected type, reads as unknown."""

    def text(self, key: str) -> str:
        value = self.get(key)
        return value if isinstance(value, str) else ""

    def number(self, key: str) -> float | None:
        value = self.get(key)
        return value if isinstance(value, int | float) and 0 <= value < _LARGEST_NUMBER else None

    def moment(self, key: str) -> float | None:
        seconds = self.number(key)
        return seconds if seconds is not None and seconds < _LATEST else None

    def texts(self, key: str) -> list[str]:
        """The strings of a list, or the keys of an object."""
        value = self.get(key)
        return [e for e in value if isinstance(e, str)] if isinstance(value, list | dict) else []

    def objects(self, key: str) -> list["Fields"]:
        value = self.get(key)
        return [Fields(e) for e in value if isinstance(e, dict)] if isinstance(value, list) else []

    def total(self, key: str) -> float:
        """The sum of an object's numbers, such as a job's shares of its cards."""
        value = self.get(key)
        shares = Fields(value if isinstance(value, dict) else {})
        return sum(shares.number(each) or 0 for each in shares)


class Answer(NamedTuple):
    host: str
    """As the user named it."""
    report: Fields
    """Empty if there is an error."""
    error: str = ""

    @classmethod
    def of(cls, reply: Reply, lists: Iterable[str]) -> "Answer":
        """`lists` names those that every report of this kind has."""
        # `status` prints its report and then fails if the driver does, so the status is no guide.
        report = None if reply.cut_short else _parse(reply.output)
        if report is None:
            return cls(reply.host, Fields(), reply.cut_short or _failure(reply))
        if (version := report.number("version") or 0) != VERSION:
            age = "a newer" if version > VERSION else "an older"
            return cls(reply.host, Fields(), f"it has {age} gpuwrap, whose report cannot be read")
        if not all(isinstance(report.get(name), list) for name in lists):
            return cls(reply.host, Fields(), "its answer is not gpuwrap's report")
        return cls(reply.host, report)

    def rows(self, key: str) -> list[Fields]:
        """One of the report's lists, with this machine's name in each object."""
        rows = self.report.objects(key)
        for row in rows:
            row["host"] = self.host
        return rows


def _parse(output: bytes) -> Fields | None:
    """The first JSON object that starts a line. A shell's start-up files may print around it."""
    text = output.decode(errors="replace")
    starts = re.finditer(r"(?m)^\{", text)
    for start, _ in zip(starts, range(_MOST_FALSE_STARTS), strict=False):
        try:
            report, _ = json.JSONDecoder().raw_decode(text, start.start())
            json.dumps([[[[report]]]], allow_nan=False)  # It must be fit to be part of our own.
        except (ValueError, RecursionError):
            continue
        return Fields(report)
    return None


def _failure(reply: Reply) -> str:
    lines = [line.strip() for line in reply.errors.decode(errors="replace").splitlines()]
    lines = [line[:_LONGEST_ERROR] for line in lines if line]
    own = [line.removeprefix("gpuwrap: ") for line in lines if line.startswith("gpuwrap: ")]
    last = lines[-1] if lines else f"status {reply.status}"
    if reply.status == _SSH_FAILED:
        return f"no answer: {last.removeprefix('ssh: ')}"
    if own and re.match(_OLDER, own[-1]):
        return f"it has an older gpuwrap: {own[-1]}"
    if own and reply.status:
        return own[-1]
    if reply.status == _NOT_FOUND:
        return "gpuwrap is not installed there, or is not on the PATH that ssh gives"
    return f"it failed: {last}" if reply.status else "its answer is not gpuwrap's report"
