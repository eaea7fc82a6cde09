"""`gpuwrap history --json` and `--csv`. docs/formats.md promises these fields, in order."""

import csv
import io
import json
import time
from collections.abc import Iterable
from functools import cache

from gpuwrap.console import printable
from gpuwrap.reports import history_totals, user_name
from gpuwrap.reports.history_data import History
from gpuwrap.reports.history_rows import PastLease
from gpuwrap.reports.history_totals import Total

VERSION = 1

JOB_COLUMNS = (
    "id,user,uid,kind,program,container,task,folder,devices,gpus,"
    "started,ended,end_estimated,waited_seconds,gpu_hours,within,name,outcome,exit_status,"
    "waited_for,requested_memory_bytes,peak_memory_bytes,mean_utilization_percent,energy_joules,"
    "used_gpu_hours,last_computed,above_share,other_devices,device_fault,packed,time_seconds,"
    "overrun_seconds,pipeline,part_of,detached,sudo,host"
)
USER_COLUMNS = (
    "user,uid,host,since,until,jobs,leases,gpu_hours,used_gpu_hours,measured_gpu_hours,"
    "waited_seconds,longest_wait_seconds,running,overruns,jobs_above_share,jobs_on_other_devices"
)

_Object = dict[str, object]


def as_json(history: History) -> str:
    users, cards = history_totals.by_user(history.leases), history_totals.by_card(history.leases)
    document: _Object = {
        "version": VERSION,
        "since": history.since / 1000 or None,
        "until": _end(history) / 1000,
        "unreadable": history.unreadable,
        "host": history.host,
        "users": [{"user": user_name(uid), "uid": uid, **_total(users[uid])} for uid in users],
        "devices": [{"uuid": uuid, **_total(cards[uuid])} for uuid in cards],
        "leases": [_job_object(each, history.host) for each in history.finished],
        "running": [_job_object(each, history.host) for each in history.running],
    }
    return json.dumps(document, check_circular=False)


def jobs_as_csv(history: History) -> str:
    return csv_text(JOB_COLUMNS, (_job_line(each, history.host) for each in history.leases))


def users_as_csv(history: History) -> str:
    lines = []
    for uid, total in history_totals.by_user(history.leases).items():
        fields: _Object = {
            "user": escaped(user_name(uid)),
            "uid": uid,
            "host": escaped(history.host),
            "since": iso_time(history.since) if history.since else None,
            "until": iso_time(_end(history)),
            **{key: _rounded(value) for key, value in _total(total).items()},
        }
        lines.append([fields[column] for column in USER_COLUMNS.split(",")])
    return csv_text(USER_COLUMNS, lines)


def _job_object(lease: PastLease, host: str) -> _Object:
    use = lease.use
    return {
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
        "end_estimated": lease.estimated or lease.is_running,
        "waited_seconds": lease.waited / 1000,
        "gpu_hours": lease.gpu_hours,
        "within": lease.within,
        "name": lease.name,
        "outcome": lease.ending.outcome,
        "exit_status": lease.ending.status,
        "waited_for": lease.waited_for or None,
        "requested_memory_bytes": lease.requested_memory,
        "peak_memory_bytes": use.peak_memory,
        "mean_utilization_percent": use.utilization,
        "energy_joules": use.energy,
        "used_gpu_hours": lease.used_gpu_hours,
        "last_computed": _seconds(use.last_computed),
        "above_share": use.is_above_share,
        "other_devices": use.other_cards,
        "device_fault": use.card_fault or None,
        "packed": lease.is_packed,
        "time_seconds": _seconds(lease.stated_time),
        "overrun_seconds": _seconds(lease.overrun),
        "pipeline": lease.pipeline or None,
        "part_of": lease.part_of or None,
        "detached": lease.is_detached,
        "sudo": lease.is_sudo,
        "host": lease.host or host,
    }


def _job_line(lease: PastLease, host: str) -> tuple[object, ...]:
    use = lease.use
    return (
        escaped(lease.id),
        escaped(user_name(lease.uid)),
        lease.uid,
        lease.kind,
        *map(escaped, (lease.program, lease.container, lease.task, lease.folder)),
        escaped(" ".join(lease.cards)),
        sum(lease.cards.values()),
        iso_time(lease.started),
        iso_time(lease.ended),
        int(lease.estimated or lease.is_running),
        lease.waited / 1000,
        _rounded(lease.gpu_hours),
        escaped(" ".join(lease.within)),
        escaped(lease.name),
        *lease.ending,
        escaped(lease.waited_for),
        lease.requested_memory,
        use.peak_memory,
        use.utilization,
        use.energy,
        _rounded(lease.used_gpu_hours),
        None if use.last_computed is None else iso_time(use.last_computed),
        int(use.is_above_share),
        escaped(" ".join(use.other_cards)),
        escaped(use.card_fault),
        int(lease.is_packed),
        _seconds(lease.stated_time),
        _seconds(lease.overrun),
        escaped(lease.pipeline),
        escaped(lease.part_of),
        int(lease.is_detached),
        int(lease.is_sudo),
        escaped(lease.host or host),
    )


def _total(total: Total) -> dict[str, float | None]:
    return {
        "jobs": total.jobs,
        "leases": total.leases,
        "gpu_hours": total.gpu_hours,
        "waited_seconds": total.waited / 1000,
        "longest_wait_seconds": total.longest_wait / 1000,
        "used_gpu_hours": total.used_gpu_hours,
        "measured_gpu_hours": total.measured_gpu_hours,
        "running": total.running,
        "overruns": total.overruns,
        "jobs_above_share": total.above_share,
        "jobs_on_other_devices": total.on_other_cards,
    }


def _end(history: History) -> int:
    return history.now if history.until is None else history.until


def csv_text(columns: str, lines: Iterable[Iterable[object]]) -> str:
    output = io.StringIO()
    # All text is quoted, since some spreadsheets also split an unquoted field at semicolons.
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(lines)
    return f"{columns}\n{output.getvalue()}".removesuffix("\n")


def escaped(words: str) -> str:
    """Text that is no formula to a spreadsheet, and no escape sequence to a terminal."""
    if not words:
        return words
    words = printable(words)
    return "'" + words if words.lstrip().startswith(("=", "+", "-", "@")) else words


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else round(figure, 6)


def _seconds(milliseconds: int | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000


def iso_time(milliseconds: int) -> str:
    minutes, seconds = divmod(milliseconds // 1000, 60)
    return f"{_iso_hour(minutes // 60)}:{minutes % 60:02}:{seconds:02}Z"


@cache  # Calling strftime twice for every lease is slow.
def _iso_hour(hours: int) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(hours * 3600))
