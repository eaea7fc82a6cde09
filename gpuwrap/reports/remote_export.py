"""The JSON and CSV of `--host`: one machine's fields and columns, with a host in each row."""

import json

from gpuwrap.reports.history_export import JOB_COLUMNS, USER_COLUMNS, csv_text, escaped, iso_time
from gpuwrap.reports.remote_answer import VERSION, Answer, Fields

_MOMENTS = "started", "ended", "last_computed", "since", "until"


def as_json(answers: list[Answer], lists: tuple[str, ...]) -> str:
    """Join the reports' `lists`. Each machine's other fields are in its entry of `hosts`."""
    hosts = [
        {
            **{key: value for key, value in each.report.items() if key not in (*lists, "version")},
            "host": each.host,
            "error": each.error or None,
        }
        for each in answers
    ]
    joined = {name: [row for each in answers for row in each.rows(name)] for name in lists}
    return json.dumps({"version": VERSION, "hosts": hosts, **joined})


def jobs_as_csv(answers: list[Answer]) -> str:
    jobs = [job for each in answers for job in (*each.rows("leases"), *each.rows("running"))]
    jobs.sort(key=lambda job: job.moment("ended") or 0)
    for job in jobs:
        job["gpus"] = job.total("devices")
    return _as_csv(JOB_COLUMNS, jobs, answers)


def users_as_csv(answers: list[Answer]) -> str:
    users = [
        Fields(user, since=each.report.get("since"), until=each.report.get("until"))
        for each in answers
        for user in each.rows("users")
    ]
    return _as_csv(USER_COLUMNS, users, answers)


def _as_csv(columns: str, rows: list[Fields], answers: list[Answer]) -> str:
    """A machine that gave no report gets a line with only its host and the column `error`."""
    for row in rows:
        row["error"] = None
    missing = [Fields(host=each.host, error=each.error) for each in answers if each.error]
    heading = f"{columns},error"
    names = heading.split(",")
    return csv_text(heading, ([_cell(row, name) for name in names] for row in (*rows, *missing)))


def _cell(row: Fields, column: str) -> object:
    value = row.get(column)
    if column in _MOMENTS:
        seconds = row.moment(column)
        return None if seconds is None else iso_time(round(seconds * 1000))
    if isinstance(value, str):
        return escaped(value)
    if isinstance(value, list | dict):
        return escaped(" ".join(row.texts(column)))
    number = row.number(column)
    return None if number is None else round(number, 6)  # This also makes true 1, and false 0.
