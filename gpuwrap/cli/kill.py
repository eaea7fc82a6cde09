"""`gpuwrap kill`: end whole jobs, whether they run or wait."""

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.jobs import killing
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import folder
from gpuwrap.settings import units

_LONGEST_GRACE = 86400


def run(call: Call) -> None:
    chosen = call.sources.lenient_settings()
    selection = Selection.of(call.operands, call.options.get("name")).require("kill")
    typed = call.options.get("grace", "10s")
    if (grace := units.parse_duration(typed, "--grace")) > _LONGEST_GRACE:
        raise Refusal(f"--grace: {quoted(typed)} is too long", "Give at most 1d.")
    state = folder.locate(call.environment)
    done = killing.kill(
        state, selection, grace, call.environment, console.say, dry_run=chosen.dry_run
    )

    for job_id in done.killed:
        console.report(f"{'would kill' if chosen.dry_run else 'killed'} {job_id}")
    for job_id in done.cancelled:
        console.report(f"{'would cancel' if chosen.dry_run else 'cancelled'} {job_id}")
    if not any(done):
        console.Console(chosen.verbosity).note("every selected job has ended already")
    for refusal in done.refusals[:-1]:
        console.fail(refusal)
    if done.refusals:
        raise done.refusals[-1]
