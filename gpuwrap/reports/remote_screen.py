"""The screens of `status --host` and `history --host`. Each starts with a row for each machine."""

from collections import Counter, defaultdict
from collections.abc import Callable

from rich.text import Text

from gpuwrap import phrases
from gpuwrap.reports import figures
from gpuwrap.reports.remote_answer import Answer, Fields
from gpuwrap.reports.status_data import STATES
from gpuwrap.reports.terminal import SHORT_ID, Column, Screen, text
from gpuwrap.system.ending import FAILURES

_HOST, _USER, _JOB = (Column(title, may_shrink=True) for title in ("HOST", "USER", "JOB"))
_RUNNING = [_HOST, Column("ID"), _USER, _JOB, Column("GPU", may_shrink=True)]
_WAITING = [_HOST, Column("ID"), _USER, _JOB, Column("WAITED", "right")]
_ENDED = [_HOST, Column("ID"), Column("ENDED"), _USER, _JOB, Column("OUTCOME")]
_HOURS = [Column(title, "right") for title in ("JOBS", "HELD", "USED", "MEAN WAIT")]
_MOST_NOTES = 3


def draw_status(answers: list[Answer]) -> Screen:
    screen = _machines(answers, _cards)
    running = (row for each in answers for row in _running(each))
    screen.table([*_RUNNING, Column("FOR", "right")], running)
    waiting = (row for each in answers for row in _waiting(each))
    screen.table([*_WAITING, Column("WHY", may_shrink=True)], waiting)
    screen.gap()
    for each in answers:
        for note in [*each.report.texts("errors"), *each.report.texts("warnings")][:_MOST_NOTES]:
            screen.say(f"{each.host}: {note}", "yellow")
    return screen


def draw_jobs(answers: list[Answer], last: int) -> Screen:
    screen = _machines(answers, _outcomes)
    jobs = [job for each in answers for job in each.rows("leases")]
    jobs.sort(key=lambda job: job.moment("ended") or 0)
    listed = jobs[-last:] if last else []
    screen.table([*_ENDED, Column("GPUS", "right"), Column("RAN", "right")], map(_ended, listed))
    if len(listed) < len(jobs):
        screen.gap()
        screen.say(f"These are the last {len(listed):,} of {len(jobs):,}. For more, use --last.")
    return screen


def draw_totals(answers: list[Answer]) -> Screen:
    """Users are added up by name, since a person's uid may differ between machines."""
    screen = _machines(answers, _held)
    by_name = defaultdict(list)
    for each in answers:
        for user in each.rows("users"):
            by_name[user.text("user")].append(user)
    heaviest_first = sorted(by_name.values(), key=lambda rows: -_sum(rows, "gpu_hours"))
    screen.table([_USER, *_HOURS, Column("HOSTS", may_shrink=True)], map(_user, heaviest_first))
    return screen


def _machines(answers: list[Answer], summary: Callable[[Fields], str]) -> Screen:
    screen, width = Screen(), max(len(each.host) for each in answers)
    for each in answers:
        label = text(f"{each.host:{width}}  ", "bold red" if each.error else "bold")
        screen.unbroken(label, each.error or summary(each.report))
    return screen


def _cards(report: Fields) -> str:
    cards = report.objects("devices")
    states = Counter(card.text("state") for card in cards)
    parts = [f"{states['free']} of {phrases.gpus(len(cards))} free"]
    parts += [f"{states[state]} {state}" for state in STATES if states[state] and state != "free"]
    if idle := sum(card.get("idle") is True for card in cards):
        parts.append(f"{idle} idle")
    if queue := report.objects("queue"):
        parts.append(f"{len(queue):,} waiting")
    models = phrases.few(filter(None, (card.text("model")[:40] for card in cards)), most=2)
    return ", ".join(parts) + (f" ({models})" if models else "")


def _running(answer: Answer) -> list[list[Text]]:
    labels = {card.text("uuid"): card.text("label") for card in answer.report.objects("devices")}
    rows = []
    for jobs in _alike(answer.rows("leases")):
        cards = dict.fromkeys(card for job in jobs for card in job.texts("devices"))
        held = phrases.runs(label for card, label in labels.items() if card in cards)
        rows.append([*_who(jobs), text(held or "-"), _age(jobs[0], answer)])
    return rows


def _waiting(answer: Answer) -> list[list[Text]]:
    return [
        [*_who(jobs), _age(jobs[0], answer), text(jobs[0].text("why"))]
        for jobs in _alike(answer.rows("queue"))
    ]


def _alike(jobs: list[Fields]) -> list[list[Fields]]:
    """Group one machine's jobs by user and name, in the order of each group's first."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.text("user"), _name(job)].append(job)
    return list(groups.values())


def _name(job: Fields) -> str:
    return phrases.short_name(phrases.process_name(job.text("task"))) or job.text("name")


def _who(jobs: list[Fields]) -> list[Text]:
    first = jobs[0]
    job_id = first.text("id")[:SHORT_ID] if len(jobs) == 1 else phrases.count(len(jobs), "job")
    return list(map(text, [first.text("host"), job_id, first.text("user"), _name(first)]))


def _age(job: Fields, answer: Answer) -> Text:
    """By that machine's clock."""
    return _span(job.moment("since"), answer.report.moment("time"))


def _span(start: float | None, end: float | None) -> Text:
    return text("?" if start is None or end is None else phrases.duration(end - start))


def _outcomes(report: Fields) -> str:
    jobs = report.objects("leases")
    failed = sum(job.text("outcome") in FAILURES for job in jobs)
    return f"{phrases.count(len(jobs), 'job')} ended" + (f", {failed:,} failed" if failed else "")


def _ended(job: Fields) -> list[Text]:
    ended, status = job.moment("ended"), job.number("exit_status")
    return [
        text(job.text("host")),
        text(job.text("id")[:SHORT_ID]),
        text("?" if ended is None else figures.date(round(ended * 1000))),
        text(job.text("user")),
        text(job.text("name")),
        text(job.text("outcome")[:10] + (f" ({status:.0f})" if status else "")),
        text(f"{job.total('devices'):g}"),
        _span(job.moment("started"), ended),
    ]


def _held(report: Fields) -> str:
    users = report.objects("users")
    jobs = phrases.count(int(_sum(users, "jobs")), "job")
    return f"{jobs}, {figures.hours(_sum(users, 'gpu_hours'))} GPU-hours held"


def _user(rows: list[Fields]) -> list[Text]:
    """One user's totals, from a row for each machine."""
    jobs = _sum(rows, "jobs")
    is_measured = any(row.number("used_gpu_hours") is not None for row in rows)
    return [
        text(rows[0].text("user")),
        text(f"{jobs:,.0f}"),
        text(figures.hours(_sum(rows, "gpu_hours"))),
        text(figures.hours(_sum(rows, "used_gpu_hours") if is_measured else None)),
        text(phrases.duration(_sum(rows, "waited_seconds") / max(jobs, 1))),
        text(",".join(dict.fromkeys(row.text("host") for row in rows))),
    ]


def _sum(rows: list[Fields], key: str) -> float:
    return sum(row.number(key) or 0 for row in rows)
