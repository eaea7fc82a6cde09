"""The cells that the tables of `gpuwrap status` have in common."""

from rich.text import Text

from gpuwrap import phrases
from gpuwrap.ledger.records import Caller
from gpuwrap.reports import user_name
from gpuwrap.reports.likeness import Likeness
from gpuwrap.reports.status_data import NodeStatus
from gpuwrap.reports.terminal import Column, text

WIDE = 110
"""From this width there is room for whole ids, for a longer memory bar, and for reasons in rows."""
WHO = [
    Column("USER", may_shrink=True),
    Column("PID", "right"),
    Column("JOB", may_shrink=True),
    Column("FOR", "right"),
]


def who(caller: Caller, pid: int, name: str) -> list[Text]:
    return [text(user_name(caller.user)), text(str(pid)), text(phrases.short_name(name))]


def several(likeness: Likeness, number: int) -> list[Text]:
    """The same cells, for a row that stands for like jobs."""
    name = phrases.short_name(likeness.name)
    return [text(user_name(likeness.user)), Text(), text(f"{number:,} x {name}")]


def age(now: NodeStatus, since: int) -> Text:
    return text(phrases.duration(now.seconds_since(since)))


def task_remark(caller: Caller) -> str:
    """A pipeline task's folder, and its full name, which is often too long for the column."""
    return caller.folder and f"{caller.task} in {caller.folder}".lstrip()
