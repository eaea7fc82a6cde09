"""`gpuwrap release [LEASE]`: end the user's reservation, or a lease that is stuck."""

import os
import re

from gpuwrap import console
from gpuwrap.cli import ids
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.ledger import folder, recovery
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.liveness import State
from gpuwrap.system.processes import user_name

_LEASE = re.compile(r"[0-9a-f]{16}\.lease")


def run(call: Call) -> None:
    chosen = call.sources.settings()
    state = folder.locate(call.environment)
    mine = read_snapshot(state, queue=False).reservations(os.geteuid())
    if not (mine or call.operands):
        raise Refusal("you have no reservation", "`gpuwrap status` lists the leases.")
    if not os.path.lexists(state):
        raise Refusal(f"there are no leases in {state}", "Is that the right state folder?")
    ledger = Ledger(folder.Folder(state, create=False))
    named = [_releasable(ledger, text, call.environment) for text in call.operands]
    keys = named or [lease.caller.id for lease in mine]

    if not chosen.dry_run:
        for key in keys:
            ledger.mark_ended(key)
        with ledger.change() as change:
            change.sweep()
    for key in keys:
        if ledger.folder.status(f"{key}.lease") and not chosen.dry_run:
            raise Refusal(f"cannot remove {os.path.join(state, key)}.lease", "Delete it as root.")
        console.report(f"would release {key}" if chosen.dry_run else f"released {key}")


def _releasable(ledger: Ledger, text: str, environment: dict[str, str]) -> str:
    """The full id of the lease that `text` names, if this user may end it."""
    if any(each.caller.id.startswith(text.strip().lower() or " ") for each in ledger.read().queue):
        raise Refusal(f"{text.strip()} waits, and holds nothing", f"Write: gpuwrap cancel {text}")
    # Search the files, not the snapshot, so that a damaged record can be named too.
    key = ids.complete(
        text, (n[:16] for n in ledger.folder.names() if _LEASE.fullmatch(n)), "lease"
    )
    if not (file := ledger.folder.status(f"{key}.lease")):
        raise Refusal(f"lease {key} has just ended")
    if os.geteuid() not in (0, file.st_uid):
        raise Refusal(f"lease {key} is {user_name(file.st_uid)}'s", "Only they or root may end it.")

    statuses = [each for each in ledger.read(queue=False).statuses if each.lease.caller.id == key]
    for status in recovery.investigate(ledger, statuses, environment):
        # A process that the job left behind may have no use for the GPUs. Only its owner can say.
        may_end = status.lease.until is not None or status.verdict.survivor
        if status.verdict.state is State.BUSY and not may_end:
            raise Refusal(f"the work of lease {key} is still running", "Stop it to free its GPUs.")
    return key
