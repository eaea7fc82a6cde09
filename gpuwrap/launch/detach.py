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

from gpuwrap import console
from gpuwrap.acquire.job import Job
from gpuwrap.acquire.waiting import new_caller
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal, as_refusal
from gpuwrap.ledger import folder, history, lifecycle, recovery
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Caller
from gpuwrap.runtimes import scripts
from gpuwrap.settings.request import LONGEST_NAME
from gpuwrap.settings.values import Settings
from gpuwrap.system import children
from gpuwrap.system.ending import Ending


def start(
    run: Callable[[Job], None], log: str, settings: Settings, words: list[str]
) -> tuple[str, str]:
    """Call `run` in a child, which becomes the job. Returns the job's id and the path of its log.

    Until it has joined the queue, the child has the caller's stderr. If it ends before that, this
    process exits with its status.
    """
    caller = new_caller(os.path.basename(words[0]), name=settings.name or scripts.name(words))
    state, path = folder.locate(settings.environment), log or f"gpuwrap-{caller.id}.out"
    is_new, descriptor = not os.path.lexists(path), _open(path)
    accepted, accept = os.pipe()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, no status could be had.
    if not (child := os.fork()):
        os.close(accepted)
        _Detached(caller, state, descriptor, accept).run(run)
    os.close(accept)
    if os.read(accepted, 1):
        return caller.id, path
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


class _Detached(Job):
    is_detached = True

    def __init__(self, caller: Caller, state: str, log: int, accept: int) -> None:
        self.id, self._caller, self._state = caller.id, caller, state
        self._log, self._accept = log, accept
        self._ledger: Ledger | None = None
        self._is_accepted = self._has_ended = self._has_forked = False

    def run(self, launch: Callable[[Job], None]) -> NoReturn:
        try:
            self._ledger = Ledger(folder.Folder(self._state, create=True))
            with self._ledger.change() as change:
                self._fifo = change.add_parent_fifo(self.id)
            launch(self)
        except (Refusal, OSError, MemoryError) as error:
            status = console.fail(error)
            if not self._has_forked:
                self.gave_up(Ending.of_refusal(as_refusal(error)))
            console.exit_if_cancelled(error)
            raise SystemExit(status) from None
        finally:
            if self._ledger and not self._has_forked:
                self._ledger.remove_parent_fifo(self.id)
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
        if self._ledger:
            self._ledger.remove_parent_fifo(self.id)

    def granted(self, labels: str) -> None:
        self.queued()
        self._say(f"got GPU {labels}")

    def fork_if_detached(self, name: str = "") -> None:
        self.queued()
        self._caller = self._caller._replace(name=name[:LONGEST_NAME] or self._caller.name)
        began, job = time.time_ns(), os.fork()
        self._has_forked = True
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
                ledger = self._ledger = Ledger(folder.Folder(self._state, create=True))
                lifecycle.record_ending(ledger, self._caller, began, ending)
                ending = self._await_work(ledger, ending)
            status = "" if ending.status is None else f", with status {ending.status}"
            self._say(f"ended: {ending.outcome}{status}")
            assert self._ledger
            self._ledger.remove_parent_fifo(self.id)
        finally:
            os.waitpid(job, 0)
            os._exit(0)

    def _await_work(self, ledger: Ledger, own: Ending) -> Ending:
        """Wait for the work and return its ending. A container can outlive the job's process."""
        recovery.await_keepers(ledger, [self.id], math.inf)
        if row := history.latest(ledger.folder, self.id):
            return history.ending_of(row)
        lease = ledger.find(self.id)  # Its keeper was killed.
        return Ending() if lease and lease.container and not lease.container.is_attached else own

    def _say(self, text: str) -> None:
        console.say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
