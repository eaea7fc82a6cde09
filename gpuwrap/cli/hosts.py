"""`status --host` and `history --host`: one report from several machines."""

import re

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.reports import remote, remote_export
from gpuwrap.reports.remote_answer import Answer

STATUS_SECONDS, HISTORY_SECONDS = 30, 120
_MOST_HOSTS = 100
# ssh may put the name into a shell's command, through ProxyCommand or `Match exec`.
_HOST = r"(?a)(?:\w[\w.@-]*@)?[\w:][\w.:%-]*"
_JUDGED_HERE = "host", "json", "csv", "prometheus", "watch", "last"


def status(call: Call) -> None:
    if call.switch("json", "prometheus") == "prometheus":
        raise Refusal("--prometheus is for one machine", "Run it on each, and leave --host out.")
    if call.switch("watch") or "interval" in call.options:
        raise Refusal("--host cannot be watched", "Write: watch -n 10 gpuwrap status --host LIST")
    answers = _ask(call, ("devices", "leases", "queue"), STATUS_SECONDS)
    if call.switch("json"):
        lists = "devices", "leases", "queue", "planned", "unleased"
        console.report(remote_export.as_json(answers, lists))
    else:
        from gpuwrap.reports import remote_screen  # Slow to load.

        console.report(remote_screen.draw_status(answers).render())
    _require_one(answers)


def history(call: Call, last: int) -> None:
    form, has_totals = call.switch("json", "csv"), call.switch("totals")
    answers = _ask(call, ("users", "devices", "leases"), HISTORY_SECONDS)
    if form == "json":
        console.report(remote_export.as_json(answers, ("users", "devices", "leases", "running")))
    elif form == "csv":
        as_csv = remote_export.users_as_csv if has_totals else remote_export.jobs_as_csv
        console.report(as_csv(answers))
    else:
        from gpuwrap.reports import remote_screen  # Slow to load.

        if has_totals:
            console.report(remote_screen.draw_totals(answers).render())
        else:
            console.report(remote_screen.draw_jobs(answers, last).render())
    for each in answers:
        if each.error and form:
            console.say(f"{each.host}: {each.error}")
        elif lost := each.report.number("unreadable"):
            console.say(f"{each.host}: damaged or newer records were left out: {lost:.0f}")
    _require_one(answers)


def _ask(call: Call, lists: tuple[str, ...], seconds: float) -> list[Answer]:
    """Each machine judges the options itself: it has its own users, jobs and time zone."""
    options = [*call.options.items(), *((each.name, each.value) for each in call.given)]
    passed = [f"--{name}={text}" for name, text in options if name not in _JUDGED_HERE]
    operands = ["--", *call.operands] if call.operands else []
    words = [call.subcommand.name, "--json", *passed, *operands]
    replies = remote.ask(_hosts(call.options["host"]), words, call.environment, seconds)
    return [Answer.of(reply, lists) for reply in replies]


def _hosts(text: str) -> list[str]:
    hosts: dict[str, str] = {}
    for name in text.replace(",", " ").split():
        if len(name) > 255 or not re.fullmatch(_HOST, name):
            raise Refusal(
                f"--host: {quoted(name)} is not a host's name",
                "Give names such as gpu1,me@gpu2. Ports and keys belong in ~/.ssh/config.",
            )
        hosts.setdefault(name.lower(), name)
    if not 0 < len(hosts) <= _MOST_HOSTS:
        raise Refusal(f"--host takes from 1 to {_MOST_HOSTS} names", "For example: --host a,b,c")
    return list(hosts.values())


def _require_one(answers: list[Answer]) -> None:
    if all(each.error for each in answers):
        raise Refusal("no machine gave a report")
