"""The screen of `gpuwrap history`: a timeline, the totals, and the latest leases."""

import re
import time

from rich.text import Text

from gpuwrap import phrases
from gpuwrap.gpus.device import Device
from gpuwrap.phrases import count, duration
from gpuwrap.reports import history_timeline, user_name
from gpuwrap.reports.history_data import HOUR, History, PastLease, Total
from gpuwrap.reports.terminal import Column, Screen, text
from gpuwrap.system.ending import FAILURES, FINISHED

_USER, _HOURS = Column("USER", may_shrink=True), Column("GPU-HOURS", "right")
_TOTALS = Column("LEASES", "right"), _HOURS, Column("MEAN WAIT", "right")
_USERS = [_USER, *_TOTALS, Column("LONGEST WAIT", "right")]
_CARDS = [Column("GPU"), Column("UUID", may_shrink=True), *_TOTALS]
_WHAT = Column("GPU", may_shrink=True), Column("JOB", may_shrink=True)
_TIMES = Column("WAITED", "right"), Column("HELD", "right")
_LEASES = [Column("ID"), Column("ENDED"), _USER, *_WHAT, Column("OUTCOME"), *_TIMES, _HOURS]
_WIDE = 100  # Below this width, a job's row has neither the year nor its GPU-hours.


def draw(history: History, devices: tuple[Device, ...], last: int) -> Screen:
    """The history has only UUIDs, so `devices` supply the labels that the cards have today."""
    screen, finished, running = Screen(), history.finished, history.running
    period = f"since {_date(history.since)}" if history.since else "on record"
    if history.uid is not None:
        period = f"of {user_name(history.uid)} {period}"
    if not finished and not running:
        screen.say(f"No finished leases {period}.")
        return screen

    users, cards = history.totals()
    labels = _labels(devices, {*cards, *(card for lease in running for card in lease.cards)})
    hours = sum(total.gpu_time for total in users.values()) / HOUR
    held = sum(total.leases for total in users.values())
    others = ""
    if held < len(finished):
        others = f", and {count(len(finished) - held, 'job')} with no GPU"
    screen.say(f"{count(held, 'finished lease')} {period}: {hours:,.2f} GPU-hours{others}")
    screen.gap()
    history_timeline.draw(screen, history, labels, [*users, *(lease.uid for lease in running)])

    screen.table(_USERS, (_user(uid, total) for uid, total in users.items()))
    used = [card for card in labels if card in cards]
    screen.table(_CARDS, ([text(labels[u][:8]), text(u), *_cells(cards[u])] for u in used))
    screen.table(
        _LEASES, (_lease(screen, each, labels) for each in (finished[-last:] if last else []))
    )

    screen.gap()
    if 0 < last < len(finished):
        screen.say(f"These are the last {last}. For more, use --last, --csv or --json.", "dim")
    if estimated := sum(lease.estimated for lease in finished if lease.cards):
        which = f"{count(estimated, 'lease')} (<)"
        screen.say(f"{which} ended unobserved, as in a reboot, and may have been shorter.", "dim")
    if running:
        which = count(len(running), "live lease")
        screen.say(f"The timeline also has {which}, which the totals leave out.", "dim")
    return screen


def draw_failures(history: History, devices: tuple[Device, ...], last: int) -> Screen:
    screen, failed = Screen(), history.finished
    labels = _labels(devices, {card for lease in failed for card in lease.cards})
    screen.table(
        _LEASES, (_lease(screen, each, labels) for each in (failed[-last:] if last else []))
    )
    if not failed or last < len(failed):
        more = " For more, use --last." if failed else ""
        screen.say(f"{count(len(failed), 'job')} failed.{more}")
    return screen


def draw_job(job: PastLease, devices: tuple[Device, ...]) -> Screen:
    screen, status = Screen(), job.ending.status
    has_run = job.cards or job.ended > job.started
    facts = {
        "id": job.id,
        "name": job.name,
        "user": user_name(job.uid),
        "outcome": job.ending.outcome,
        "status": "unknown" if status is None else str(status),
        "queued": _date(job.started - job.waited, ":%S"),
        "waited": " for ".join(filter(None, [duration(job.waited / 1000), job.waited_for])),
        "GPU": _cards(job, _labels(devices, set(job.cards))) or "none",
        "ran": duration((job.ended - job.started) / 1000) if has_run else "",
        "ended": _date(job.ended, ":%S") + (", estimated" if job.estimated else ""),
        "program": job.program,
        "container": job.container,
        "folder": job.folder,
    }
    for key in filter(facts.get, facts):
        screen.say(text(f"{key:11}", "bold") + text(facts[key]))
    return screen


def _labels(devices: tuple[Device, ...], cards: set[str]) -> dict[str, str]:
    labels = {device.uuid: device.label for device in devices if device.uuid}
    gone = sorted(cards - labels.keys())
    return labels | {card: re.sub("^(GPU|MIG)-(.{8}).*", r"\2", card) for card in gone}


def _cells(total: Total) -> list[Text]:
    mean_wait = duration(total.waited / total.jobs / 1000)
    return [text(f"{total.leases:,}"), text(f"{total.gpu_time / HOUR:,.2f}"), text(mean_wait)]


def _user(uid: int, total: Total) -> list[Text]:
    return [text(user_name(uid)), *_cells(total), text(duration(total.longest_wait / 1000))]


def _lease(screen: Screen, lease: PastLease, labels: dict[str, str]) -> list[Text]:
    is_wide, outcome = screen.width >= _WIDE, lease.ending.outcome
    held = ("<" if lease.estimated else "") + duration((lease.ended - lease.started) / 1000)
    return [
        text(lease.id if is_wide else lease.id[:8], "dim"),
        text(_date(lease.ended)[0 if is_wide else 5 :]),
        text(user_name(lease.uid)),
        text(_cards(lease, labels)),
        text(phrases.short_name(lease.name) if lease.kind == "job" else lease.kind),
        text(
            str(lease.ending),
            "red" if outcome in FAILURES else "" if outcome == FINISHED else "dim",
        ),
        text(duration(lease.waited / 1000)),
        text(held if lease.cards else ""),
        text(f"{lease.gpu_hours:,.2f}" if is_wide and lease.cards else ""),
    ]


def _cards(lease: PastLease, labels: dict[str, str]) -> str:
    cards = phrases.runs(label for card, label in labels.items() if card in lease.cards)
    share = min(lease.cards.values(), default=1)
    return cards if share == 1 else f"{phrases.share(share)} of {cards}"


def _date(milliseconds: int, seconds: str = "") -> str:
    return time.strftime(f"%Y-%m-%d %H:%M{seconds}", time.localtime(milliseconds / 1000))
