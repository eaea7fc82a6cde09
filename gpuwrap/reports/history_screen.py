"""The screens of `gpuwrap history`: the list of jobs, and the totals with their timeline."""

from rich.text import Text

from gpuwrap import phrases
from gpuwrap.gpus.device import Device
from gpuwrap.phrases import count
from gpuwrap.reports import figures, history_timeline, history_totals, incidents, user_name
from gpuwrap.reports.figures import date, duration
from gpuwrap.reports.history_data import History
from gpuwrap.reports.history_rows import PastLease
from gpuwrap.reports.history_totals import Total
from gpuwrap.reports.terminal import SHORT_ID, Column, Screen, text
from gpuwrap.system.ending import FINISHED

_USER = Column("USER", may_shrink=True)
_TOTALS = [Column(title, "right") for title in ("LEASES", "HELD", "USED", "MEAN WAIT")]
_USERS = [_USER, *_TOTALS, Column("LONGEST WAIT", "right"), Column("OVERRUNS", "right")]
_CARDS = [Column("GPU"), Column("UUID", may_shrink=True), *_TOTALS]
_JOBS = [
    Column("ID"),
    Column("ENDED"),
    _USER,
    Column("GPU", may_shrink=True),
    Column("JOB", may_shrink=True),
    Column("OUTCOME"),
    *(Column(title, "right") for title in ("WAITED", "RAN", "UTIL", "PEAK", "ASKED", "GPU-HOURS")),
]
_WIDE = 110  # Below this width, a job's row has a short id, and no year, request or GPU-hours.
_MOST_INCIDENTS = 5

_Devices = tuple[Device, ...]
"""The history has only UUIDs, so these supply the labels that the cards have today."""


def draw_jobs(history: History, devices: _Devices, last: int, *, only_failed: bool) -> Screen:
    screen, finished = Screen(), history.finished
    listed = finished[-last:] if last else []
    is_wide = screen.width >= _WIDE
    # A narrow screen has no room for the waits beside the measurements.
    has_waits = is_wide or all(each.use.peak_memory is None for each in listed)
    screen.table(_JOBS, (_job(e, devices, is_wide=is_wide, has_waits=has_waits) for e in listed))

    screen.gap()
    _incidents(screen, listed, devices)
    _estimates(screen, listed, " (<)")
    if only_failed and (not finished or len(listed) < len(finished)):
        more = " For more, use --last." if finished else ""
        screen.say(f"{count(len(finished), 'job')} failed.{more}")
    elif not finished:
        screen.say(f"No finished jobs {_period(history)}.")
    elif len(listed) < len(finished):
        which = f"These are the last {len(listed):,}"
        screen.say(f"{which}. For more, use --last; for the hours, --totals.", "dim")
    return screen


def draw_totals(history: History, devices: _Devices) -> Screen:
    screen, leases = Screen(), history.leases
    if not leases:
        screen.say(f"No jobs {_period(history)}.")
        return screen

    total = history_totals.of(leases)
    users, cards = history_totals.by_user(leases), history_totals.by_card(leases)
    labels = figures.labels(devices, cards)
    without_cards = total.jobs - total.leases
    others = f", and {count(without_cards, 'job')} with no GPU" if without_cards else ""
    screen.say(f"{count(total.leases, 'lease')} {_period(history)}{others}")
    screen.say(_hours(total))
    screen.gap()
    history_timeline.draw(screen, history, labels, list(users))

    screen.table(_USERS, (_user(uid, each) for uid, each in users.items()))
    used = [card for card in labels if card in cards]
    screen.table(_CARDS, ([text(labels[u][:8]), text(u), *_cells(cards[u])] for u in used))

    screen.gap()
    _incidents(screen, leases, devices)
    _estimates(screen, leases, "")
    if total.running:
        screen.say(f"This includes {count(total.running, 'job')} still running.", "dim")
    return screen


def _period(history: History) -> str:
    limits = [f"since {date(history.since)}"] if history.since else []
    if history.until is not None:
        limits.append(f"until {date(history.until)}")
    whose = "" if history.uid is None else f"of {user_name(history.uid)} "
    return whose + (" ".join(limits) or "on record")


def _hours(total: Total) -> str:
    held = f"{figures.hours(total.gpu_hours)} GPU-hours held"
    if total.used is None:
        return f"{held}; their use was not measured"
    used, measured = figures.hours(total.used_gpu_hours), figures.hours(total.measured_gpu_hours)
    return f"{held}; {used} used, of the {measured} that were measured"


def _cells(total: Total) -> list[Text]:
    return [
        text(f"{total.leases:,}"),
        text(figures.hours(total.gpu_hours)),
        text(figures.hours(total.used_gpu_hours)),
        text(duration(total.waited / total.jobs)),
    ]


def _user(uid: int, total: Total) -> list[Text]:
    overruns = text(f"{total.overruns:,}" if total.overruns else "")
    return [text(user_name(uid)), *_cells(total), text(duration(total.longest_wait)), overruns]


def _job(job: PastLease, devices: _Devices, *, is_wide: bool, has_waits: bool) -> list[Text]:
    use, asked = job.use, job.requested_memory
    style = "red" if job.has_failed else "" if job.ending.outcome == FINISHED else "dim"
    ran = ("<" if job.estimated else "") + duration(job.ended - job.started)
    return [
        text(job.id if is_wide else job.id[:SHORT_ID], "dim"),
        text(date(job.ended)[0 if is_wide else 5 :]),
        text(user_name(job.uid)),
        text(figures.grant(job.cards, devices)),
        text(phrases.short_name(job.name) if job.kind == "job" else job.kind),
        text(str(job.ending), style),
        text(duration(job.waited) if has_waits else ""),
        text(ran if job.has_run else "", "yellow" if job.overrun else ""),
        text("" if use.utilization is None else figures.percent(use.utilization)),
        text("" if use.peak_memory is None else figures.memory(use.peak_memory)),
        text(figures.memory(asked) if is_wide and asked else ""),
        text(figures.hours(job.gpu_hours) if is_wide and job.cards else ""),
    ]


def _incidents(screen: Screen, jobs: list[PastLease], devices: _Devices) -> None:
    """Name the latest jobs that went beyond their grants or their times, or lost a card."""
    found = [(job, texts) for job in jobs if (texts := incidents.describe(job, devices))]
    for job, texts in found[-_MOST_INCIDENTS:]:
        screen.say(incidents.sentence(job, texts), "yellow")
    if len(found) > _MOST_INCIDENTS:
        earlier = count(len(found) - _MOST_INCIDENTS, "earlier job")
        screen.say(f"For {earlier} with such notes, use --csv or --json.", "dim")
    if late := [job.id[:SHORT_ID] for job in reversed(jobs) if job.overrun]:
        screen.say(f"{count(len(late), 'job')} ran past the stated --time: {phrases.few(late)}.")


def _estimates(screen: Screen, jobs: list[PastLease], mark: str) -> None:
    if estimated := sum(job.estimated for job in jobs if job.cards and not job.is_running):
        which = count(estimated, "lease") + mark
        screen.say(f"{which} ended unobserved, as in a reboot, and may have been shorter.", "dim")
