"""`gpuwrap cancel`: take waiters out of the queue, and leave running work alone."""

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.ledger import by_hand, folder


def run(call: Call) -> None:
    chosen = call.sources.settings()
    if bool(call.switch("all")) == bool(call.operands):
        raise Refusal("`cancel` takes either ids or --all", "`gpuwrap status` shows the ids.")
    state = folder.locate(call.environment)
    done = by_hand.cancel(state, call.operands, console.say, dry_run=chosen.dry_run)

    for waiter in done.waiters:
        console.report(f"{'would cancel' if chosen.dry_run else 'cancelled'} {waiter.id}")
    if not call.operands:
        output = console.Console(chosen.verbosity)
        if not done.waiters:
            output.note("you have no launch in the queue")
        if done.has_running_jobs:
            output.note("your running jobs are left alone")
    for refusal in done.refusals[:-1]:
        console.fail(refusal)
    if done.refusals:
        raise done.refusals[-1]
