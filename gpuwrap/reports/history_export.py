"""`gpuwrap history --json` and `--csv`. docs/monitoring.md promises these fields."""

import csv
import io
import json
import time
from functools import cache

from gpuwrap.console import printable
from gpuwrap.reports import user_name
from gpuwrap.reports.history_data import HOUR, History, Total

VERSION = 1

_COLUMNS = (
    "id,user,uid,kind,program,container,task,folder,devices,gpus,"
    "started,ended,end_estimated,waited_seconds,gpu_hours,within,name,outcome,exit_status,waited_for"
)


def as_json(history: History) -> str:
    users, cards = history.totals()
    document = {
        "version": VERSION,
        "since": history.since / 1000 or None,
        "until": history.until / 1000,
        "unreadable": history.unreadable,
        "users": [{"user": user_name(uid), "uid": uid, **_total(users[uid])} for uid in users],
        "devices": [{"uuid": uuid, **_total(cards[uuid])} for uuid in cards],
        "leases": [
            {
                "id": lease.id,
                "user": user_name(lease.uid),
                "uid": lease.uid,
                "kind": lease.kind,
                "program": lease.program,
                "container": lease.container or None,
                "task": lease.task or None,
                "folder": lease.folder or None,
                "devices": lease.cards,
                "started": lease.started / 1000,
                "ended": lease.ended / 1000,
                "end_estimated": lease.estimated,
                "waited_seconds": lease.waited / 1000,
                "gpu_hours": lease.gpu_hours,
                "within": lease.within,
                "name": lease.name,
                "outcome": lease.ending.outcome,
                "exit_status": lease.ending.status,
                "waited_for": lease.waited_for or None,
            }
            for lease in history.finished
        ],
    }
    return json.dumps(document, check_circular=False)


def as_csv(history: History) -> str:
    output = io.StringIO()
    # All text is quoted, since some spreadsheets also split an unquoted field at semicolons.
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        (
            _escaped(lease.id),
            _escaped(user_name(lease.uid)),
            lease.uid,
            lease.kind,
            *map(_escaped, (lease.program, lease.container, lease.task, lease.folder)),
            _escaped(" ".join(lease.cards)),
            sum(lease.cards.values()),
            _iso_time(lease.started),
            _iso_time(lease.ended),
            int(lease.estimated),
            lease.waited / 1000,
            round(lease.gpu_hours, 6),
            _escaped(" ".join(lease.within)),
            _escaped(lease.name),
            *lease.ending,
            _escaped(lease.waited_for),
        )
        for lease in history.finished
    )
    return f"{_COLUMNS}\n{output.getvalue()}".removesuffix("\n")


def _total(total: Total) -> dict[str, float]:
    return {
        "jobs": total.jobs,
        "leases": total.leases,
        "gpu_hours": total.gpu_time / HOUR,
        "waited_seconds": total.waited / 1000,
        "longest_wait_seconds": total.longest_wait / 1000,
    }


def _escaped(words: str) -> str:
    """Text that is no formula to a spreadsheet, and no escape sequence to a terminal."""
    words = printable(words)
    return "'" + words if words.lstrip().startswith(("=", "+", "-", "@")) else words


def _iso_time(milliseconds: int) -> str:
    minutes, seconds = divmod(milliseconds // 1000, 60)
    return f"{_iso_hour(minutes // 60)}:{minutes % 60:02}:{seconds:02}Z"


@cache  # Calling strftime twice for every lease is slow.
def _iso_hour(hours: int) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(hours * 3600))
