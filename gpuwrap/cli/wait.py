"""`gpuwrap wait ID...`: return when those jobs have ended, with the first failure's status."""

import os
import time

from gpuwrap import console
from gpuwrap.cli import ids
from gpuwrap.cli.commands import Call
from gpuwrap.errors import OutOfTime, Refusal
from gpuwrap.ledger import fifo, folder, recovery
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.reports import history_data
from gpuwrap.settings import intervals
from gpuwrap.system.ending import FINISHED, UNKNOWN, Ending
from gpuwrap.system.watch import wait_for_events

# In the order in which a job has them, so that it is not missed as it moves from one to the next.
_RECORDS = "wait", "lease", "ended"
_FIFOS = "bell", "keeper", "job"
_SHORT_PAUSE = 0.05


def run(call: Call) -> None:
    chosen = call.sources.settings()
    state = folder.locate(call.environment)
    # A config file's timeout is meant for the queue, and must not cut this wait short.
    is_limited = any(option.name in ("no-wait", "timeout") for option in call.given)
    deadline = time.monotonic() + (chosen.timeout if is_limited else float("inf"))
    with open_ledger(state) as ledger:
        names = ledger.folder.names() if ledger else []
        known = [name[:16] for name in names if name[17:] in (*_RECORDS, *_FIFOS)]
        known += _endings(state)
        keys = [ids.complete(text, known, "job") for text in call.operands]
        for key in keys:
            while ledger and _sleep_if_live(ledger, key, deadline, call.environment):
                if time.monotonic() > deadline:
                    raise OutOfTime(f"{key} has not ended in time")
    found = _endings(state)
    _finish({key: found.get(key, Ending()) for key in keys}, console.Console(chosen.verbosity))


def _endings(state: str) -> dict[str, Ending]:
    return {each.id: each.ending for each in history_data.read(state, 0, None).finished}


def _sleep_if_live(ledger: Ledger, key: str, deadline: float, environment: dict[str, str]) -> bool:
    """Returns False once the job has no process and no record left."""
    with ledger.folder.explained():
        ledger.folder.refresh()
        for kind in _FIFOS:
            if (end := fifo.open_writer(ledger.folder, f"{key}.{kind}")) is not None:
                wait_for_events([end], min(deadline - time.monotonic(), intervals.NEIGHBOUR_CHECK))
                os.close(end)
                return True
        # Nothing of gpuwrap's is left to tell us, as after a kill, or for a reservation.
        own = [each for each in ledger.read(queue=False).statuses if each.lease.caller.id == key]
        is_held = recovery.investigate(ledger, own, environment)
        ledger.try_sweep()
        if not any(ledger.folder.status(f"{key}.{kind}") for kind in _RECORDS):
            return False
    pause = intervals.RECHECK / 3 if is_held else _SHORT_PAUSE
    time.sleep(max(min(pause, deadline - time.monotonic()), 0))
    return True


def _finish(endings: dict[str, Ending], output: console.Console) -> None:
    for key, ending in endings.items():
        if ending.outcome not in (FINISHED, UNKNOWN):
            output.note(f"{key} {ending}")
    for ending in endings.values():
        if ending.outcome not in (FINISHED, UNKNOWN):
            raise SystemExit(ending.status or 1)
    if unknown := [key for key, ending in endings.items() if ending.outcome == UNKNOWN]:
        raise Refusal(f"{', '.join(unknown)} ended, with a status that is unknown")
