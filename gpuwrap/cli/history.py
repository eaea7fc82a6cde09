"""`gpuwrap history`: how jobs have ended, and who used how much."""

import gc
import re
import time
from contextlib import suppress
from datetime import datetime

from gpuwrap import console
from gpuwrap.cli import ids
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe
from gpuwrap.gpus.device import NO_DRIVER
from gpuwrap.ledger import folder, recovery
from gpuwrap.ledger.ledger import open_ledger
from gpuwrap.ledger.liveness import State
from gpuwrap.phrases import count
from gpuwrap.reports import history_data, history_export
from gpuwrap.settings import units
from gpuwrap.system.ending import FAILURES
from gpuwrap.system.processes import Life

_KEEPER_SECONDS = 2


def run(call: Call) -> None:
    form, given = call.switch("json", "csv"), call.options
    call.sources.settings()  # Only to refuse a mistake in the settings.
    since = _since(given["since"]) if "since" in given else 0
    uid = ids.uid(given["user"]) if "user" in given else None
    if form and "last" in given:
        raise Refusal(f"--last is for the screen, and --{form} lists every lease", "Use --since.")
    if not re.fullmatch("[0-9]{1,4}", (last := given.get("last", "20")).strip()):
        raise Refusal(
            f"--last: {quoted(last)} is not a number from 0 to 9999", "For more, use --csv."
        )

    gc.disable()  # It would scan a large history's million objects many times, and find no cycle.
    state = folder.locate(call.environment)
    live = _live_jobs(state)
    found = history_data.read(state, since, uid)
    if call.operands:
        ended = {each.id for each in found.finished}
        if (key := ids.complete(call.operands[0], ended | live, "job")) not in ended:
            raise Refusal(f"{key} has not ended", "`gpuwrap status` shows it, and `wait` waits.")
        found = found._replace(finished=[each for each in found.finished if each.id == key])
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


def _live_jobs(state: str) -> set[str]:
    """Their ids. A job that has just ended is given a moment, for its keeper to record how."""
    with suppress(Refusal), open_ledger(state) as ledger:
        if ledger:
            snapshot = ledger.read()
            doubts = (each for each in snapshot.statuses if each.verdict.state is State.UNSURE)
            callers = (each.lease.caller for each in (*snapshot.ended, *doubts))
            ending = [each.id for each in callers if each.process.life() is Life.DEAD]
            recovery.await_keepers(ledger, ending, time.monotonic() + _KEEPER_SECONDS)
            return {each.caller.id for each in snapshot.leases} | {
                each.caller.id for each in snapshot.queue
            }
    return set()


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
