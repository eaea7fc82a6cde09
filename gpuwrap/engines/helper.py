"""The process beside a pipeline's engine. It shows notices and the final table, and cleans up."""

import os
import shutil
import time
from contextlib import suppress
from typing import BinaryIO

from gpuwrap import console
from gpuwrap.engines.table import Table
from gpuwrap.errors import Refusal
from gpuwrap.shims import script
from gpuwrap.system import children, processes
from gpuwrap.system.processes import Process
from gpuwrap.system.watch import Watch, wait_for_any

# Tasks on other nodes may write to the notices file, and inotify would not report that.
_POLL_SECONDS = 0.25
# Time enough for a process that has found a shim on its PATH to open it.
_OPEN_SECONDS = 1


class Helper:
    def __init__(self, notices: str, fallback_shims: dict[str, str], table: Table) -> None:
        """`fallback_shims` has the text of each shim that serves tasks after the run."""
        self._folder = os.path.dirname(notices)
        self._notices = notices
        self._fallback_shims = fallback_shims
        self._table = table
        self._engine_start = Process.current().start

    def start(self) -> None:
        """Fork the helper. Call this in the process that is about to become the engine."""
        self._table.listen()
        engine, terminal = Watch.on_self(), os.dup(2)
        with open(self._notices, "a+b") as notices:
            keep = [terminal, notices.fileno(), *engine.descriptors]
            notices.seek(0)
            children.detach(lambda: self._run(engine, terminal, notices), keep, "gpuwrap-helper")

    def _run(self, engine: Watch, terminal: int, notices: BinaryIO) -> None:
        os.dup2(terminal, 2)
        try:
            while not engine.ended():
                wait_for_any([engine], _POLL_SECONDS)
                _show_new_lines(notices)
                if self._table.is_asked_for:
                    self._table.answer()
            _show_new_lines(notices)
            self._table.print()
        finally:
            while not engine.ended():  # Even after an error here, the engine needs its shims.
                wait_for_any([engine], 60)
            with suppress(OSError, Refusal):
                if any(map(self._may_call_shims, processes.pids())):
                    self._retire_shims()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _may_call_shims(self, pid: int) -> bool:
        """Whether the engine may have left this process in the background."""
        found = processes.stat(pid)
        if not found or not found.life.alive or found.start < self._engine_start:
            return False
        is_fork = found.flags & processes.FORKED_WITHOUT_EXEC
        is_helper = is_fork and found.name.startswith("gpuwrap-")
        if is_helper or found.flags & processes.KERNEL_THREAD:
            return False
        if processes.real_uid(pid) != os.getuid():
            return False
        variables = processes.read(pid, "environ")  # They read as empty during an exec.
        return not variables or os.fsencode(self._folder) in variables

    def _retire_shims(self) -> None:
        """Hand over to the fallback shims, so that a call which has begun does not fail.

        A script that ends with `PROGRAM &` looks that up on PATH just as the run ends.
        """
        script.save(self._folder, self._fallback_shims)
        time.sleep(_OPEN_SECONDS)
        for name in self._fallback_shims:  # A search of PATH now skips it, but sh can read it.
            os.chmod(os.path.join(self._folder, name), 0o600)
        time.sleep(_OPEN_SECONDS)


def _show_new_lines(notices: BinaryIO) -> None:
    text, _, unfinished = notices.read().rpartition(b"\n")
    notices.seek(-len(unfinished), os.SEEK_CUR)
    for line in text.decode(errors="replace").splitlines():
        console.say(line)
