"""`gpuwrap logs`: print the output of detached jobs, as `cat` or `tail -f` would."""

import os
import stat

from gpuwrap import console
from gpuwrap.cli.commands import Call
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.jobs import following, submitted
from gpuwrap.jobs.selection import Selection
from gpuwrap.jobs.submissions import Submission, Submissions
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import Ledger, open_ledger
from gpuwrap.system import watch

# A log may be on a network file system, of whose changes no event tells.
_POLL_SECONDS = 0.2
_BLOCK = 1 << 16
_STDOUT = 1


def run(call: Call) -> None:
    call.sources.lenient_settings()
    selection = Selection.of(call.operands, call.options.get("name")).require("logs")
    follows, state = call.switch("follow"), folder.locate(call.environment)
    with open_ledger(state) as ledger:
        chosen = submitted.select(ledger, Submissions(state, call.environment), selection)
        printer = _Printer(_readable(chosen, skips=bool(selection.pattern)))
        try:
            if follows and ledger:
                _follow(ledger, [each.id for each in chosen], printer, call.environment)
            printer.print_new()
        except BrokenPipeError:
            return  # The reader has gone, as with `| head`.


class _Printer:
    """Prints what has been added to some logs, each under a heading if there are several."""

    def __init__(self, records: list[Submission]) -> None:
        self._by_path: dict[str, list[Submission]] = {}
        for each in records:
            self._by_path.setdefault(each.log, []).append(each)
        self._printed = dict.fromkeys(self._by_path, 0)
        self._last_path = ""

    def print_new(self) -> None:
        """Each log is opened anew, since a sweep may have more than a process can keep open."""
        for path, printed in self._printed.items():
            try:
                size = os.stat(path).st_size
            except FileNotFoundError:
                continue
            if size != printed:
                self._print_from(path, printed if printed < size else 0)

    def _print_from(self, path: str, start: int) -> None:
        if len(self._by_path) > 1 and path != self._last_path:
            first, *others = self._by_path[path]
            title = path if others else f"{first.id} {first.name}"
            gap = "\n" if self._last_path else ""
            console.report(f"{gap}==> {console.printable(title)} <==")
        self._last_path = path
        with open(path, "rb") as log:
            log.seek(start)
            while data := log.read(_BLOCK):
                while data:
                    data = data[os.write(_STDOUT, data) :]
            self._printed[path] = log.tell()


def _follow(
    ledger: Ledger, job_ids: list[str], printer: _Printer, environment: dict[str, str]
) -> None:
    """Print until these jobs and their tasks have ended."""
    while live_ids := following.follow_ids(ledger, job_ids, environment).live_ids:
        for job_id in live_ids:
            is_live = True
            while is_live:
                printer.print_new()
                if watch.has_no_reader(_STDOUT):
                    raise BrokenPipeError
                is_live = following.sleep_if_live(ledger, job_id, _POLL_SECONDS, environment)


def _readable(records: list[Submission], *, skips: bool) -> list[Submission]:
    """The jobs whose logs can be read. If it `skips`, any other is only named, unless all are."""
    faults = {each.id: fault for each in records if (fault := _fault_of(each))}
    if faults and (not skips or len(faults) == len(records)):
        raise Refusal(next(iter(faults.values())), "gpuwrap keeps no other copy.")
    for fault in faults.values():
        console.say(fault)
    return [each for each in records if each.id not in faults]


def _fault_of(record: Submission) -> str:
    try:
        cause = "" if stat.S_ISREG(os.stat(record.log).st_mode) else "it is not a regular file"
        if not (cause or os.access(record.log, os.R_OK)):
            cause = "Permission denied"
    except OSError as error:
        cause = str(error.strerror)
    return cause and f"cannot read {quoted(record.log)}, the log of {record.id}: {cause}"
