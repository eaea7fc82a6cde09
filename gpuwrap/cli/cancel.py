"""`gpuwrap cancel`: take waiters out of the queue, and leave running work alone."""

import os
from contextlib import nullcontext

from gpuwrap import console
from gpuwrap.cli import ids
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import open_ledger
from gpuwrap.ledger.records import Waiter
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.system.processes import user_name


def run(call: Call) -> None:
    chosen = call.sources.settings()
    if bool(call.switch("all")) == bool(call.operands):
        raise Refusal("`cancel` takes either ids or --all", "`gpuwrap status` shows the ids.")
    # Under the lock, no waiter can be granted its cards between our look and our mark.
    with (
        open_ledger(folder.locate(call.environment)) as ledger,
        ledger.change(tell=console.say) if ledger else nullcontext() as change,
    ):
        snapshot = ledger.read() if ledger else Snapshot.blank()
        waiters, refusals = _named(call.operands, snapshot)
        waiters += [] if call.operands else _mine(snapshot)
        if change and not chosen.dry_run:
            change.cancel(waiters)
    for waiter in waiters:
        console.report(f"{'would cancel' if chosen.dry_run else 'cancelled'} {waiter.caller.id}")
    if not call.operands:
        _say_what_is_left(snapshot, console.Console(chosen.verbosity))
    for refusal in refusals[:-1]:
        console.fail(refusal)
    if refusals:
        raise refusals[-1]


def _mine(snapshot: Snapshot) -> list[Waiter]:
    return [waiter for waiter in snapshot.queue if waiter.caller.uid == os.geteuid()]


def _named(texts: list[str], snapshot: Snapshot) -> tuple[list[Waiter], list[Refusal]]:
    """One id that cannot be cancelled does not spare the others."""
    waiters, refusals = {}, []
    for text in texts:
        try:
            waiter = _cancellable(text, snapshot)
            waiters[waiter.caller.id] = waiter
        except Refusal as refusal:
            refusals.append(refusal)
    return list(waiters.values()), refusals


def _cancellable(text: str, snapshot: Snapshot) -> Waiter:
    waiters = {waiter.caller.id: waiter for waiter in snapshot.queue}
    running = {status.lease.caller.id: status for status in snapshot.statuses}
    key = ids.complete(text, [*waiters, *running], "waiting launch")
    if (status := running.get(key)) and status.lease.until is not None:
        raise Refusal(f"{key} is a reservation", f"To end it: gpuwrap release {key}")
    if status:
        raise Refusal(
            f"{key} is running, and is left alone",
            f"gpuwrap never kills work. Stop its container, or its process {status.process.pid}.",
        )
    if os.geteuid() not in (0, owner := waiters[key].caller.uid):
        raise Refusal(f"{key} is {user_name(owner)}'s", "Only they or root may cancel it.")
    return waiters[key]


def _say_what_is_left(snapshot: Snapshot, output: console.Console) -> None:
    if not _mine(snapshot):
        output.note("you have no launch in the queue")
    if any(e.caller.uid == os.geteuid() and e.until is None for e in snapshot.leases):
        output.note("your running jobs are left alone")
