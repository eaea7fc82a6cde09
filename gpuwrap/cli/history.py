"""`gpuwrap history`: how jobs have ended, and who used how much."""

import gc
import re
import time
from contextlib import suppress
from datetime import datetime

from gpuwrap import console
from gpuwrap.cli import users
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe
from gpuwrap.gpus.device import Device
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import folder
from gpuwrap.phrases import count
from gpuwrap.reports import history_data, history_export
from gpuwrap.reports.history_data import History
from gpuwrap.reports.history_rows import LATEST
from gpuwrap.settings import units


def run(call: Call) -> None:
    form, given = call.switch("json", "csv"), call.options
    totals, only_failed = bool(call.switch("totals")), bool(call.switch("failed"))
    last = _last(given, form or ("totals" if totals else ""))
    if "host" in given:
        from gpuwrap.cli import hosts

        hosts.history(call, last)
        return
    call.sources.lenient_settings()  # Only to point out a mistake in the settings.
    selection = Selection.of(call.operands, given.get("name"))
    since, until = _period(given)
    uid = users.uid(given["user"]) if "user" in given else None

    gc.disable()  # It would scan a large history's million objects many times, and find no cycle.
    state = folder.locate(call.environment)
    is_list = not (form or totals)
    is_in_full = is_list and bool(selection.typed_ids) and not only_failed
    is_filtered = only_failed or not selection.is_empty or uid is not None or until is not None
    everything = found = history_data.read(
        state,
        since,
        until,
        uid,
        enough=last + 1 if is_list and not is_filtered else None,
        typed_ids=selection.typed_ids if is_in_full else (),
    )
    chosen = [] if selection.is_empty else history_data.choose(everything, selection)
    if chosen:
        with_tasks = bool(selection.typed_ids) and (totals or only_failed)
        found = history_data.narrowed(everything, chosen, with_tasks=with_tasks)
    if only_failed:
        found = found.only(lambda each: each.has_failed)

    if form == "json":
        console.report(history_export.as_json(found))
    elif form == "csv":
        as_csv = history_export.users_as_csv if totals else history_export.jobs_as_csv
        console.report(as_csv(found))
    elif is_in_full:
        console.report(_in_full(everything, chosen, state, call.environment))
    else:
        console.report(_screen(found, last, totals=totals, only_failed=only_failed))
    if lost := found.unreadable:
        console.say(f"left out {count(lost, 'record')}, damaged or from a newer gpuwrap")


def _period(given: dict[str, str]) -> tuple[int, int | None]:
    """The moments of --since and --until, in milliseconds since the epoch."""
    since = _moment(given["since"], "--since") if "since" in given else 0
    until = _moment(given["until"], "--until") if "until" in given else None
    if until is not None and "since" in given and until <= since:
        raise Refusal(
            f"--until {quoted(given['until'])} is not after --since {quoted(given['since'])}",
            "A period ends at the start of that day. For March: --since 2026-03-01"
            " --until 2026-04-01",
        )
    return since, until


def _moment(text: str, option: str) -> int:
    """Milliseconds since the epoch, from a duration or a date in local time."""
    try:
        if re.match(r"\s*[0-9]{4}-", text):
            moment = datetime.fromisoformat(text.strip().upper()).timestamp()
        else:
            moment = time.time() - units.parse_duration(text, option)
    except (ValueError, OverflowError, Refusal):
        raise Refusal(
            f"{option}: {quoted(text)} is neither a duration nor a date",
            "Give one such as 12h, 7d, 2026-03-01 or '2026-03-01 09:30'.",
        ) from None
    return min(max(int(moment * 1000), 0), LATEST)


def _last(given: dict[str, str], form: str) -> int:
    """How many jobs to list. `form` names the option that asks for something other than a list."""
    if form and "last" in given:
        does = "counts" if form == "totals" else "lists"
        raise Refusal(f"--last is for the list, and --{form} {does} every lease", "Use --since.")
    last = given.get("last", "20")
    if not re.fullmatch("[0-9]{1,4}", last.strip()):
        raise Refusal(
            f"--last: {quoted(last)} is not a number from 0 to 9999", "For more, use --csv."
        )
    return int(last)


def _screen(found: History, last: int, *, totals: bool, only_failed: bool) -> str:
    from gpuwrap.reports import history_screen

    if totals:
        return history_screen.draw_totals(found, _devices()).render()
    return history_screen.draw_jobs(found, _devices(), last, only_failed=only_failed).render()


def _in_full(found: History, job_ids: list[str], state: str, environment: dict[str, str]) -> str:
    from gpuwrap.jobs.submissions import Submissions
    from gpuwrap.reports import history_job

    submissions = Submissions(state, environment)  # It finds only the caller's own.
    private = {
        job_id: {"line": own.line, "folder": own.folder, "log": own.log, "rerun as": own.rerun}
        for job_id in job_ids
        if (own := submissions.find(job_id))
    }
    return history_job.draw(found, job_ids, _devices(), private).render()


def _devices() -> tuple[Device, ...]:
    with suppress(Refusal):  # Without the driver, cards are shown by their UUIDs.
        return probe.discover().devices
    return ()
