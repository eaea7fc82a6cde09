"""`gpuwrap cancel`: take waiters out of the queue, and leave running work alone."""

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.jobs import by_hand
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import folder


def run(call: Call) -> None:
    chosen = call.sources.lenient_settings()
    selection = Selection.of(call.operands, call.options.get("name"))
    if bool(call.switch("all")) != selection.is_empty:
        raise Refusal("`cancel` takes either IDs, --name or --all", "`gpuwrap status` shows them.")
    state = folder.locate(call.environment)
    done = by_hand.cancel(state, selection, console.say, dry_run=chosen.dry_run)

    for waiter in done.waiters:
        console.report(f"{'would cancel' if chosen.dry_run else 'cancelled'} {waiter.id}")
    if not selection.typed_ids:
        output = console.Console(chosen.verbosity)
        if not done.waiters:
            such = "such " if selection.pattern else ""
            output.note(f"you have no {such}launch in the queue")
        if done.has_running_jobs:
            output.note("your running jobs are left alone; `gpuwrap kill` ends them")
    for refusal in done.refusals[:-1]:
        console.fail(refusal)
    if done.refusals:
        raise done.refusals[-1]
