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
from gpuwrap.gpus.device import NO_DRIVER
from gpuwrap.ledger import folder, ids
from gpuwrap.phrases import count
from gpuwrap.reports import history_data, history_export
from gpuwrap.settings import units
from gpuwrap.system.ending import FAILURES


def run(call: Call) -> None:
    form, given = call.switch("json", "csv"), call.options
    call.sources.settings()  # Only to refuse a mistake in the settings.
    since = _since(given["since"]) if "since" in given else 0
    uid = users.uid(given["user"]) if "user" in given else None
    if form and "last" in given:
        raise Refusal(f"--last is for the screen, and --{form} lists every lease", "Use --since.")
    last = given.get("last", "20")
    if not re.fullmatch("[0-9]{1,4}", last.strip()):
        raise Refusal(
            f"--last: {quoted(last)} is not a number from 0 to 9999", "For more, use --csv."
        )

    gc.disable()  # It would scan a large history's million objects many times, and find no cycle.
    state = folder.locate(call.environment)
    found = history_data.read(state, since, uid)
    if call.operands:
        ended = {each.id for each in found.finished}
        job_id = ids.complete(call.operands[0], ended | found.live_ids, "job")
        if job_id not in ended:
            raise Refusal(f"{job_id} has not ended", "`gpuwrap status` shows it, and `wait` waits.")
        found = found._replace(finished=[each for each in found.finished if each.id == job_id])
    if only_failed := call.switch("failed"):
        found = found._replace(finished=[e for e in found.finished if e.ending.outcome in FAILURES])
    if form:
        console.report((history_export.as_csv if form == "csv" else history_export.as_json)(found))
    else:
        from gpuwrap.reports import history_screen

        node = NO_DRIVER
        with suppress(Refusal):  # Without the driver, cards are shown by their UUIDs.
            node = probe.discover()
        if call.operands and found.finished:
            screen = history_screen.draw_job(found.finished[0], node.devices)
        else:
            draw = history_screen.draw_failures if only_failed else history_screen.draw
            screen = draw(found, node.devices, int(last))
        console.report(screen.render())
    if lost := found.unreadable:
        console.say(f"left out {count(lost, 'record')}, damaged or from a newer gpuwrap")


def _since(text: str) -> int:
    """Milliseconds since the epoch, from a duration or a date in local time."""
    try:
        if re.match(r"\s*[0-9]{4}-", text):
            moment = datetime.fromisoformat(text.strip().upper()).timestamp()
        else:
            moment = time.time() - units.parse_duration(text, "--since")
    except (ValueError, OverflowError, Refusal):
        raise Refusal(
            f"--since: {quoted(text)} is neither a duration nor a date",
            "Give one such as 12h, 7d, 2026-03-01 or '2026-03-01 09:30'.",
        ) from None
    return max(int(moment * 1000), 0)
