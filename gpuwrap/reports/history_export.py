"""The history for programs and spreadsheets. docs/monitoring.md is the contract."""

import csv
import io
import json
import time
from functools import cache

from gpuwrap.console import printable
from gpuwrap.reports.account import Account, Total
from gpuwrap.reports.past import HOUR
from gpuwrap.reports.wording import user_name

VERSION = 1

_COLUMNS = (
    "id,user,uid,kind,program,container,task,folder,devices,gpus,"
    "started,ended,end_estimated,waited_seconds,gpu_hours,within"
)


def as_json(account: Account) -> str:
    leases = [
        {
            "id": entry.id,
            "user": user_name(entry.uid),
            "uid": entry.uid,
            "kind": "reservation" if entry.reservation else "job",
            "program": entry.program,
            "container": entry.container or None,
            "task": entry.task or None,
            "folder": entry.folder or None,
            "devices": entry.cards,
            "started": entry.started / 1000,
            "ended": entry.ended / 1000,
            "end_estimated": entry.estimated,
            "waited_seconds": entry.waited / 1000,
            "gpu_hours": counted * sum(entry.cards.values()) / HOUR,
            "within": entry.within,
        }
        for entry, counted in zip(account.entries, account.times, strict=True)
    ]
    users, cards = account.by_user().items(), account.by_card().items()
    document = {
        "version": VERSION,
        "since": account.since / 1000 or None,
        "until": account.until / 1000,
        "unreadable": account.unreadable,
        "users": [{"user": user_name(uid), "uid": uid, **_total(each)} for uid, each in users],
        "devices": [{"uuid": uuid, **_total(each)} for uuid, each in cards],
        "leases": leases,
    }
    return json.dumps(document, check_circular=False)


def as_csv(account: Account) -> str:
    output = io.StringIO()
    output.write(_COLUMNS + "\n")
    # Quoted throughout, since some spreadsheets also split a bare field at semicolons.
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        (
            _inert(entry.id),
            _inert(user_name(entry.uid)),
            entry.uid,
            "reservation" if entry.reservation else "job",
            _inert(entry.program),
            _inert(entry.container),
            _inert(entry.task),
            _inert(entry.folder),
            _inert(" ".join(entry.cards)),
            gpus := sum(entry.cards.values()),
            _moment(entry.started),
            _moment(entry.ended),
            int(entry.estimated),
            entry.waited / 1000,
            round(counted * gpus / HOUR, 6),
            _inert(" ".join(entry.within)),
        )
        for entry, counted in zip(account.entries, account.times, strict=True)
    )
    return output.getvalue().removesuffix("\n")


def _total(total: Total) -> dict[str, float]:
    return {
        "leases": total.leases,
        "gpu_hours": total.gpu_hours,
        "waited_seconds": total.waited / 1000,
        "longest_wait_seconds": total.longest_wait / 1000,
    }


def _inert(words: str) -> str:
    """Text that neither a spreadsheet nor a terminal will act on."""
    if not words.isprintable():
        words = printable(words)
    return "'" + words if words.lstrip().startswith(("=", "+", "-", "@")) else words


def _moment(milliseconds: int) -> str:
    minutes, seconds = divmod(milliseconds // 1000, 60)
    return f"{_hour(minutes // 60)}:{minutes % 60:02}:{seconds:02}Z"


@cache
def _hour(hours: int) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(hours * 3600))
