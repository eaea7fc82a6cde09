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

from gpuwrap import console, this_job
from gpuwrap.acquire.allocation import new_caller
from gpuwrap.cli import settings, wrap
from gpuwrap.cli.commands import Call
from gpuwrap.console import Console, quoted
from gpuwrap.errors import Refusal, as_refusal
from gpuwrap.flags import Option
from gpuwrap.ledger import fifo, folder, history, lifecycle, recovery
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Caller
from gpuwrap.runtimes import Command, scripts
from gpuwrap.system import children
from gpuwrap.system.ending import Ending


def run(launch: Callable[[], None], log: str, given: list[Option], what: Call | Command) -> None:
    """`launch` becomes the job. Until it has joined the queue, it has the caller's stderr."""
    chosen = settings.gather(given, what.environment)
    words = what.operands if isinstance(what, Call) else what.words
    job = None if isinstance(what, Call) else wrap.read(what)
    if job and job.needs_terminal and job.is_attached:
        raise Refusal("a detached job has no terminal", "Leave the container's -t out.")
    if chosen.dry_run or (job and settings.gather(given, what.environment, job.variables).dry_run):
        return launch()
    key, state = this_job.current.id, folder.locate(what.environment)
    path = log or f"gpuwrap-{key}.out"
    is_new, descriptor = not os.path.lexists(path), _open(path)
    accepted, accept = os.pipe()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, no status could be had.
    if not (child := os.fork()):
        os.close(accepted)
        name = chosen.name or (job.title if job else scripts.name(words))
        caller = new_caller(os.path.basename(words[0]), key=key, name=name)
        _Detached(caller, state, descriptor, accept).run(launch)
    os.close(accept)
    if os.read(accepted, 1):
        console.report(key)
        if os.isatty(2):
            Console(chosen.verbosity).note(f"its output goes to {path}")
        raise SystemExit(0)
    if is_new:
        with suppress(OSError):
            os.unlink(path)
    raise SystemExit(Ending.of_process(os.waitpid(child, 0)[1]).status)


def _open(path: str) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)  # A FIFO may have no reader.
        os.set_blocking(descriptor, True)
        os.write(descriptor, b"")
    except OSError as error:
        raise Refusal(
            f"cannot write the log {quoted(path)}: {error.strerror}", "Name another with --log."
        ) from None
    return descriptor


class _Detached(this_job.Job):
    def __init__(self, caller: Caller, state: str, log: int, accept: int) -> None:
        self.id, self._caller, self._state = caller.id, caller, state
        self._log, self._accept = log, accept
        self._is_accepted = self._has_ended = False

    def run(self, launch: Callable[[], None]) -> NoReturn:
        this_job.current = self
        try:
            self._ledger = Ledger(folder.Folder(self._state, create=True))
            with self._ledger.locked():  # `gpuwrap wait` sleeps until this FIFO is closed.
                self._fifo = fifo.create(self._ledger.folder, f"{self.id}.job")
            launch()
        except (Refusal, OSError, MemoryError) as error:
            status = console.fail(error)
            if not self.has_forked:
                self.gave_up(Ending.of_refusal(as_refusal(error)))
            raise SystemExit(status) from None
        raise SystemExit(0)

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
        if self._is_accepted and not self._has_ended:
            self._has_ended = True
            self._say(f"never ran: {ending}")
        with suppress(AttributeError):  # There may be no state folder.
            self._ledger.folder.remove(f"{self.id}.job")

    def granted(self, cards: str) -> None:
        self.queued()
        self._say(f"got GPU {cards}")

    def about_to_start(self) -> None:
        self.queued()
        if self.has_forked:
            return
        began, job = time.time_ns(), os.fork()
        self.has_forked = True
        if job:
            self._supervise(job, began)

    def _supervise(self, job: int, began: int) -> NoReturn:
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
            with suppress(Refusal, OSError):
                self._ledger = Ledger(folder.Folder(self._state, create=True))
                lifecycle.record_ending(self._ledger, self._caller, began, ending)
                ending = self._await_work(ending)
            status = "" if ending.status is None else f", with status {ending.status}"
            self._say(f"ended: {ending.outcome}{status}")
            self._ledger.folder.remove(f"{self.id}.job")
        finally:
            os.waitpid(job, 0)
            os._exit(0)

    def _await_work(self, own: Ending) -> Ending:
        """A container, as after `-d`, can outlive the job's process, and has its own status."""
        recovery.await_keepers(self._ledger, [self.id], math.inf)
        if row := history.latest(self._ledger.folder, self.id):
            return history.ending_of(row)
        lease = self._ledger.find(self.id)  # Its keeper was killed.
        return Ending() if lease and lease.container and not lease.container.is_attached else own

    def _say(self, text: str) -> None:
        console.say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
