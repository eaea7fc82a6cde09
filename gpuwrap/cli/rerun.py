"""`gpuwrap rerun`: queue detached jobs again, with their lines, options and folders."""

import os
import subprocess

from gpuwrap import console, flags
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.jobs import dependencies, submitted
from gpuwrap.jobs.selection import Selection
from gpuwrap.jobs.submissions import Submission, Submissions
from gpuwrap.jobs.submitted import Submitted
from gpuwrap.ledger import folder, ids
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.settings import options
from gpuwrap.system import programs
from gpuwrap.system.ending import FAILURES, FINISHED, UNKNOWN

_AFTER = "after", "after-any"


def run(call: Call) -> None:
    settings = call.sources.settings()
    selection = Selection.of(call.operands, call.options.get("name"))
    only_failed = bool(call.switch("failed"))
    if selection.is_empty and not only_failed:
        raise Refusal("`rerun` needs an ID, --name or --failed", "See gpuwrap rerun --help.")
    state = folder.locate(call.environment)
    submissions = Submissions(state, call.environment)
    with submissions.locked():
        with open_ledger(state) as ledger:
            chosen = _choose(ledger, submissions, selection, call.environment, only_failed)
            for each in chosen:
                _check_folder(each)
                _check_dependencies(each, chosen, ledger)
        if not chosen:
            console.Console(settings.verbosity).note("there is no job to rerun")
        statuses = []
        for each in _dependencies_first(chosen):
            if settings.dry_run:
                console.report(console.printable(f"would rerun {each.id}: {each.line}"))
            else:
                statuses.append(_queue(each, submissions, call.environment))
    if any(statuses):
        raise SystemExit(next(filter(None, statuses)))


def _choose(
    ledger: Ledger | None,
    submissions: Submissions,
    selection: Selection,
    environment: dict[str, str],
    only_failed: bool,
) -> list[Submission]:
    """Leave out the jobs that are live or have been rerun, or refuse one that an ID names."""
    if selection.is_empty:
        every = submissions.starting("")
        records = [e for e in every if not (e.rerun or (e.ending and e.ending.outcome == FINISHED))]
    else:
        records = submitted.select(ledger, submissions, selection)
    states = submitted.with_states(ledger, records, environment)
    for job in states:
        if (job.is_live or job.submission.rerun) and selection.typed_ids and not only_failed:
            raise _not_again(job.submission, submissions)
    ended = [job for job in states if not (job.is_live or job.submission.rerun)]
    return _failed(ended) if only_failed else [job.submission for job in ended]


def _failed(ended: list[Submitted]) -> list[Submission]:
    """The jobs that have failed, and those that were cancelled for that reason."""
    chosen = {job.submission.id: job.submission for job in ended if _has_failed(job)}
    cancelled = [job.submission for job in ended if job.submission.dependency_failed]
    for each in _dependencies_first(cancelled):
        if any(_named(text, list(chosen.values())) for text in _after(each)):
            chosen[each.id] = each
    return sorted(chosen.values(), key=lambda each: each.since)


def _has_failed(job: Submitted) -> bool:
    """Whether it failed, or ended with nothing of gpuwrap's left to see it, as at a reboot."""
    was_cut_off = job.ending.outcome == UNKNOWN and not job.submission.ending
    return was_cut_off or job.ending.outcome in FAILURES


def _not_again(record: Submission, submissions: Submissions) -> Refusal:
    if record.rerun:
        last = submissions.last_rerun(record.id)
        return Refusal(
            f"{record.id} has been rerun already, as {record.rerun}",
            f"To run it once more: gpuwrap rerun {last}",
        )
    return Refusal(f"{record.id} has not ended", f"Wait for it, or write: gpuwrap kill {record.id}")


def _check_folder(record: Submission) -> None:
    """Refuse a job whose working folder is gone, or that of its log, unless that has a %j."""
    template = flags.last(_options(record), "log")
    places = {record.folder: "working folder"}
    if "%j" not in os.path.dirname(template):
        places.setdefault(os.path.dirname(record.log), "folder for the log")
    for path, what in places.items():
        if not (os.path.isdir(path) and os.access(path, os.X_OK)):
            cause = "cannot be entered" if os.path.isdir(path) else "no longer exists"
            raise Refusal(
                f"{quoted(path)}, the {what} of {record.id}, {cause}",
                "Nothing was queued. Restore the folder, or select other jobs by ID or --name.",
            )


def _check_dependencies(
    record: Submission, chosen: list[Submission], ledger: Ledger | None
) -> None:
    """Refuse a job whose --after names one that is neither still known nor about to be rerun."""
    for text in _after(record):
        if _named(text, chosen):
            continue
        if not (ledger and dependencies.find(ledger, text, os.geteuid())):
            raise Refusal(
                f"{record.id} is to run after {quoted(text)}, which is no longer in the history",
                f"Nothing was queued. Submit it anew, in {record.folder}:\n{record.line}",
            )


def _options(record: Submission) -> list[flags.Option]:
    return options.GRAMMAR.scan(list(record.options), "gpuwrap")[0]


def _dependencies_first(records: list[Submission]) -> list[Submission]:
    """Keep the order of submission, but put a job after those that its --after names."""
    pending, ordered = list(records), []
    awaited = {
        each.id: {other.id for text in _after(each) for other in _named(text, records)} - {each.id}
        for each in records
    }
    while pending:
        pending_ids = {each.id for each in pending}
        first = next((e for e in pending if awaited[e.id].isdisjoint(pending_ids)), pending[0])
        pending.remove(first)
        ordered.append(first)
    return ordered


def _after(record: Submission) -> list[str]:
    """The IDs and names in a job's --after and --after-any."""
    values = flags.values(_options(record), *_AFTER)
    return [text.strip() for value in values for text in value.split(",") if text.strip()]


def _named(text: str, records: list[Submission]) -> list[Submission]:
    """The jobs that one entry of an --after stands for. A name comes before an ID's start."""
    start = ids.prefix(text)
    by_id = [each for each in records if ids.is_possible(start) and each.id.startswith(start)]
    return [each for each in records if each.name == text] or by_id


def _with_reruns(record: Submission, submissions: Submissions) -> list[str]:
    """A job's options, with each ID in an --after replaced by that of its job's last rerun."""

    def latest(text: str) -> str:
        start = ids.prefix(text)
        found = submissions.starting(start) if ids.is_possible(start) else []
        if len(found) != 1:
            return text
        if start != found[0].id and any(each.name == text for each in submissions.starting("")):
            return text  # It is a name, which only looks like the start of an ID.
        return submissions.last_rerun(found[0].id)

    words = []
    for option in _options(record):
        if option.name in _AFTER:
            words.append(f"--{option.name}={','.join(map(latest, option.value.split(',')))}")
        else:
            words += option.words
    return words


def _queue(record: Submission, submissions: Submissions, environment: dict[str, str]) -> int:
    """Submit a job's line again, and print its new id. Returns the status of that call."""
    done = subprocess.run(
        [*programs.own_python(__package__), *_with_reruns(record, submissions), *record.words],
        cwd=record.folder,
        env=environment | {"PWD": record.folder},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if done.returncode:
        console.say(f"{record.id} was not queued again")
        return done.returncode if done.returncode > 0 else Refusal.status
    new_id = done.stdout.strip()
    try:
        submissions.save(record._replace(rerun=new_id))
    finally:
        console.report(new_id)
    return 0
