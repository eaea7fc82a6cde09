"""`gpuwrap status`: the cards, who holds them and who waits."""

import os
import select
from collections.abc import Callable

from gpuwrap import console
from gpuwrap.cli import users
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import folder
from gpuwrap.reports import status_data, status_json, status_selection
from gpuwrap.reports.status_data import NodeStatus
from gpuwrap.settings import units


def run(call: Call) -> None:
    if "host" in call.options:
        from gpuwrap.cli import hosts

        hosts.status(call)
        return
    form = call.switch("json", "prometheus")
    chosen = call.sources.lenient_settings()
    idle_after = units.parse_duration(call.options.get("idle-after", "5m"), "--idle-after")
    interval = units.parse_duration(call.options.get("interval", "2s"), "--interval")
    state = folder.locate(call.environment)
    uid = users.uid(call.options["user"]) if "user" in call.options else None
    if uid is not None and form == "prometheus":
        raise Refusal("--prometheus is for all users", "Leave --user out.")
    selection = Selection.of(call.operands, call.options.get("name"))
    if not selection.is_empty and form == "prometheus":
        raise Refusal("--prometheus is for all jobs", "Leave the IDs or --name out.")

    def read() -> NodeStatus:
        now = status_data.read(state, chosen, idle_after)._replace(uid=uid)
        return now if selection.is_empty else status_selection.narrowed(now, selection)

    if call.switch("watch") or "interval" in call.options:
        _watch(read, form, interval)
    elif form == "prometheus":
        from gpuwrap.reports import status_prometheus

        # A fault is a metric here. With a failing exit status, the file would not be updated.
        console.report(status_prometheus.render(read()))
    else:
        now = read()
        console.report(status_json.render(now, indent=2) if form else _screen(now))
        if now.faults:
            raise now.faults[0]


def _watch(read: Callable[[], NodeStatus], form: str, interval: float) -> None:
    if form == "prometheus":
        raise Refusal("--prometheus cannot be watched", "Run it from a timer, into a file.")
    if not 0.1 <= interval <= 86400:
        raise Refusal(f"--interval: {interval:g}s is out of range", "Give from 0.1s to 1d.")
    if not form and os.isatty(1) and os.environ.get("TERM") not in ("dumb", "unknown"):
        from gpuwrap.reports.status_watch import Watcher

        Watcher(read, interval).run()
        return
    stdout = select.poll()
    stdout.register(1, 0)  # With no events asked for, it reports only that the reader has gone.
    while True:
        now = read()
        console.report(status_json.render(now, indent=None) if form else _screen(now) + "\n")
        for fault in [] if form else now.faults:
            console.say(*fault.lines)
        if stdout.poll(interval * 1000):
            return


def _screen(now: NodeStatus) -> str:
    from gpuwrap.reports import status_screen

    return status_screen.draw(now).render()
