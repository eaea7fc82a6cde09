"""The screen of `gpuwrap history ID`: one job in full, with its use over time."""

from rich.text import Text

from gpuwrap.gpus.device import Device
from gpuwrap.reports import figures, incidents, pipeline_table, user_name
from gpuwrap.reports.figures import date, duration
from gpuwrap.reports.history_data import History
from gpuwrap.reports.history_rows import PastLease
from gpuwrap.reports.terminal import Screen, text
from gpuwrap.settings.units import show_size

_MARGIN = 11
_LONGEST_TRACE = 64
# How each level of a trace is drawn, from 0 to 9.
_BLOCKS, _PLAIN = "·▁▂▃▄▅▆▇▇█", "_.:-=+*#%@"


def draw(
    history: History,
    job_ids: list[str],
    devices: tuple[Device, ...],
    private: dict[str, dict[str, str]],
) -> Screen:
    """Show each job, and each pipeline's table. `private` has, by id, the facts for its owner."""
    screen, jobs = Screen(), {each.id: each for each in history.finished}
    for job_id in job_ids:
        screen.gap()
        if job_id in jobs:
            _job(screen, jobs[job_id], devices, private.get(job_id, {}))
        table = pipeline_table.lines(history.leases, job_id)
        if table:
            screen.gap()
        elif job_id not in jobs:
            table = [f"No task of the pipeline {job_id} had a GPU."]
        for line in table:
            screen.say(line)
    return screen


def _job(
    screen: Screen, job: PastLease, devices: tuple[Device, ...], private: dict[str, str]
) -> None:
    for key, fact in (_facts(job, devices) | private).items():
        if fact:
            # A line or a path is copied from here, so it is neither wrapped nor cut short.
            screen.unbroken(text(key.ljust(_MARGIN), "bold"), fact)
    _traces(screen, job)

    notes = [f"It {each}." for each in incidents.describe(job, devices)]
    if job.is_packed and job.has_failed:
        notes.append("It had a share from --memory auto, so packing may be the cause.")
    if notes:
        screen.gap()
    for note in notes:
        screen.say(note, "yellow")


def _facts(job: PastLease, devices: tuple[Device, ...]) -> dict[str, str]:
    status, use = job.ending.status, job.use
    facts = {
        "id": job.id,
        "name": job.name,
        "user": user_name(job.uid) + (", through sudo" if job.is_sudo else ""),
        "host": job.host,
        "outcome": job.ending.outcome,
        "status": "unknown" if status is None else str(status),
        "queued": date(job.started - job.waited, seconds=True),
        "waited": " for ".join(filter(None, [duration(job.waited), job.waited_for])),
        "GPU": figures.grant(job.cards, devices) or "none",
        "ran": _run_time(job) if job.has_run else "",
        "ended": date(job.ended, seconds=True) + (", estimated" if job.estimated else ""),
    }
    if job.cards and job.kind == "job":
        asked = f", of {show_size(job.requested_memory)} asked for" if job.requested_memory else ""
        peak = "unknown" if use.peak_memory is None else show_size(use.peak_memory)
        mean = "unknown" if use.utilization is None else figures.percent(use.utilization)
        if use.last_computed is not None:
            mean += f"; it last computed at {date(use.last_computed, seconds=True)}"
        facts["peak"] = peak + asked
        facts["mean util"] = mean
        facts["energy"] = "unknown" if use.energy is None else _energy(use.energy)
    return facts | {
        "program": job.program,
        "container": job.container,
        "pipeline": job.pipeline,
        "part of": job.part_of if job.part_of != job.pipeline else "",
        "folder": job.folder,
    }


def _run_time(job: PastLease) -> str:
    ran = duration(job.ended - job.started)
    if job.stated_time is None:
        return ran
    late = f", and overran by {duration(job.overrun)}" if job.overrun else ""
    return f"{ran}; it stated {duration(job.stated_time)}{late}"


def _energy(joules: float) -> str:
    watt_hours = joules / 3600
    return f"{watt_hours / 1000:,.2f} kWh" if watt_hours >= 1000 else f"{watt_hours:.3g} Wh"


def _traces(screen: Screen, job: PastLease) -> None:
    """Draw memory and utilisation from the start to the end, as a row of marks each."""
    use = job.use
    traces = {"memory": use.memory_trace, "util": use.utilization_trace}
    known = {key: trace for key, trace in traces.items() if trace.strip("?")}
    if not known:
        return
    width = min(screen.width - _MARGIN, _LONGEST_TRACE)
    marks = _BLOCKS if screen.unicode else _PLAIN
    screen.gap()
    for key, trace in known.items():
        levels = (_level(trace, column, width) for column in range(width))
        drawn = "".join("?" if level is None else marks[level] for level in levels)
        screen.say(Text.assemble(text(key.ljust(_MARGIN), "bold"), text(drawn, "cyan")))
    end = duration(job.ended - job.started)
    screen.say("0s".ljust(width - len(end)) + end, "dim", _MARGIN)
    scale = f"From {marks[0]} for none to {marks[-1]} for the peak memory, or 100%."
    screen.say(scale, "dim", _MARGIN)


def _level(trace: str, column: int, width: int) -> int | None:
    """The highest level of the part of a trace that one of `width` columns stands for."""
    first = column * len(trace) // width
    last = max((column + 1) * len(trace) // width, first + 1)
    return max((int(each) for each in trace[first:last] if each in "0123456789"), default=None)
