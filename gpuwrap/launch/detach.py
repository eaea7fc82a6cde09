"""`gpuwrap --detach`: launch in a child, and return once that child is in the queue.

The child waits as any launch does. When its job is about to start it forks once more, and stays
as the job's parent, to record how the job ends.
"""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gpuwrap import console, flags
from gpuwrap.acquire.job import Job
from gpuwrap.console import quoted
from gpuwrap.errors import DependencyFailed, Refusal, as_refusal
from gpuwrap.flags import Option
from gpuwrap.jobs import known_jobs
from gpuwrap.jobs.known_jobs import KnownJob
from gpuwrap.jobs.submissions import Submission, Submissions
from gpuwrap.launch import log_names, outer
from gpuwrap.ledger import folder, history, lifecycle, recovery
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.runtimes import job_label
from gpuwrap.settings import options
from gpuwrap.settings.values import Settings
from gpuwrap.system import children, descendants, programs
from gpuwrap.system.ending import CANCELLED, Ending


def start(
    run: Callable[[Job], None], given: list[Option], line: list[str], name: str, settings: Settings
) -> tuple[str, str]:
    """Call `run` in a child, which becomes the job. Returns the job's id and the path of its log.

    `given` has gpuwrap's options, and `line` the words after them. Until the child has joined the
    queue, it has the caller's stderr. If it ends before that, this process exits with its status.
    """
    descendants.untag()
    job_id, state = folder.new_id(), folder.locate(settings.environment)
    path = log_names.expand(flags.last(given, "log") or log_names.DEFAULT, job_id, name)
    is_new, descriptor = not os.path.lexists(path), _open(path)
    submissions = Submissions(state, settings.environment)
    submission = Submission(
        id=job_id,
        options=_spelled(given, settings),
        words=tuple(line),
        folder=os.path.realpath("/proc/self/cwd"),
        log=os.path.realpath(path),
        since=time.time_ns(),
        name=name,
    )
    accepted, accept = os.pipe()
    trouble = _try_saving(submissions, submission)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, no status could be had.
    if not (child := os.fork()):
        os.close(accepted)
        settings.environment[job_label.VARIABLE] = job_id
        _Detached(submission, submissions, state, descriptor, accept).run(run)
    os.close(accept)
    if os.read(accepted, 1):
        if trouble:
            console.Console(settings.verbosity).note(trouble)
        submissions.prune()
        return job_id, path
    submissions.remove(job_id)
    if is_new:
        with suppress(OSError):
            os.unlink(path)
    raise SystemExit(Ending.of_process(os.waitpid(child, 0)[1]).status)


def leave_enclosing_job(command: list[str], environment: dict[str, str]) -> None:
    """If this call comes from a job, become `command` with the variables from outside that job.

    A detached job is a job of its own. It takes a new program to change what /proc shows of the
    variables, by which some jobs find their processes.
    """
    if environment.keys() & {"GPUWRAP_LEASE", outer.RECORD}:
        programs.execute(command[0], command, outer.restore(environment))


def _spelled(given: list[Option], settings: Settings) -> tuple[str, ...]:
    """gpuwrap's options, each as one word. A rerun keeps its name, wherever that came from."""
    words = []
    for option in given:
        is_bare = option.value == "true" and not options.GRAMMAR.takes_value[option.name]
        words.append(f"--{option.name}" if is_bare else f"--{option.name}={option.value}")
    if settings.name and not flags.values(given, "name"):
        words.append(f"--name={settings.name}")
    return tuple(words)


def _try_saving(submissions: Submissions, submission: Submission) -> str:
    """Save the job's record. Returns what to tell the user if that fails: the job goes on."""
    try:
        submissions.save(submission)
    except OSError as error:
        return (
            f"`logs` and `rerun` will not know this job: cannot write to {submissions.path}:"
            f" {error.strerror}; XDG_STATE_HOME can name another folder"
        )
    return ""


def _open(path: str) -> int:
    mode = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
    try:
        descriptor = os.open(path, mode | os.O_NONBLOCK, 0o666)  # A FIFO may have no reader.
        os.set_blocking(descriptor, True)
        os.write(descriptor, b"")
    except OSError as error:
        raise Refusal(
            f"cannot write the log {quoted(path)}: {error.strerror}", "Name another with --log."
        ) from None
    return descriptor


class _Detached(Job):
    is_detached = True

    def __init__(
        self, submission: Submission, submissions: Submissions, state: str, log: int, accept: int
    ) -> None:
        self.id, self._submissions, self._state = submission.id, submissions, state
        self._log, self._accept = log, accept
        self._ledger: Ledger | None = None
        self._is_accepted = self._has_ended = self._has_forked = False

    def run(self, launch: Callable[[Job], None]) -> NoReturn:
        try:
            folder.despite_deletion(self._make_fifo)
            launch(self)
        except (Refusal, OSError, MemoryError) as error:
            status = console.fail(error)
            if not self._has_forked:
                ending = Ending.of_refusal(as_refusal(error))
                self._never_ran(ending, dependency_failed=isinstance(error, DependencyFailed))
            console.exit_if_cancelled(error)
            raise SystemExit(status) from None
        finally:
            if self._ledger and not self._has_forked:
                self._ledger.remove_parent_fifo(self.id)
        raise SystemExit(0)

    def _make_fifo(self) -> None:
        self._ledger = Ledger(folder.Folder(self._state, create=True))
        with self._ledger.change() as change:
            self._fifo = change.add_parent_fifo(self.id)

    def queued(self) -> None:
        if self._is_accepted:
            return
        self._is_accepted = True
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in 1, 2:
            os.dup2(self._log, stream)
        self._say(f"queued as {self.id}")
        with suppress(BrokenPipeError):
            os.write(self._accept, b"!")
        os.close(self._accept)

    def gave_up(self, ending: Ending) -> None:
        if ending.outcome != CANCELLED:  # A cancellation is about to reach `run`, with its cause.
            self._never_ran(ending, dependency_failed=False)

    def _never_ran(self, ending: Ending, *, dependency_failed: bool) -> None:
        if self._is_accepted and not self._has_ended:
            self._has_ended = True
            self._say(f"never ran: {ending}")
            self._note_ending(ending, dependency_failed=dependency_failed)
        if self._ledger:
            self._ledger.remove_parent_fifo(self.id)

    def granted(self, labels: str) -> None:
        self.queued()
        self._say(f"got GPU {labels}")

    def fork_if_detached(self) -> None:
        self.queued()
        job = os.fork()
        self._has_forked = True
        if job:
            self._supervise(job)

    def _supervise(self, job: int) -> NoReturn:
        try:
            children.rename("gpuwrap-parent")
            children.drop_descriptors(keep=[self._fifo, self._log])
            os.dup2(self._log, 2)
            for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM:
                signal.signal(number, signal.SIG_IGN)  # One sent to the group ends only the job.
            # The job is left as a zombie, whose status its keeper can read on any kernel.
            end = os.waitid(os.P_PID, job, os.WEXITED | os.WNOWAIT)
            assert end
            ending = Ending.of_process(end.si_status << (8 if end.si_code == os.CLD_EXITED else 0))
            ended = KnownJob(id=self.id, uid=os.geteuid(), ending=ending)
            with suppress(Refusal, OSError):
                ledger = self._ledger = Ledger(folder.Folder(self._state, create=True))
                lifecycle.record_ending(ledger, self.id, ending)
                ended = self._await_work(ledger, ended)
            status = "" if ended.ending.status is None else f", with status {ended.ending.status}"
            self._say(f"ended: {ended.ending.outcome}{status}{ended.packing_note}")
            self._note_ending(ended.ending)
            assert self._ledger
            self._ledger.remove_parent_fifo(self.id)
        finally:
            os.waitpid(job, 0)
            os._exit(0)

    def _await_work(self, ledger: Ledger, own: KnownJob) -> KnownJob:
        """Wait for the work and return how it ended. A container can outlive the job's process."""
        recovery.await_keepers(ledger, [self.id], math.inf)
        if row := history.latest(ledger.folder, self.id):
            return known_jobs.of_row(row)
        lease = ledger.find(self.id)  # Its keeper was killed.
        may_still_run = lease and lease.container and not lease.container.is_attached
        return own._replace(ending=Ending()) if may_still_run else own

    def _note_ending(self, ending: Ending, *, dependency_failed: bool = False) -> None:
        """Tell `rerun --failed` that no reboot has ended the job. One may erase the history too."""
        if submission := self._submissions.find(self.id):
            ended = submission._replace(ending=ending, dependency_failed=dependency_failed)
            _try_saving(self._submissions, ended)

    def _say(self, text: str) -> None:
        console.say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
