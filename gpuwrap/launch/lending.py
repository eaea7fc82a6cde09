"""While a Nextflow task waits for cards, Nextflow lends its CPUs and memory to other tasks.

GpuwrapTaskHandler.groovy makes a folder for each local task, where these files exist:

    .PID       while that process waits for cards. The task's time limit is paused meanwhile.
    .granted   once the task has been granted cards.
    .lent      while Nextflow has lent the task's memory to other tasks. It holds Nextflow's PID.
    .packed    if `--memory auto` has given the task less than a card.
"""

import os
import time
from contextlib import suppress

from gpuwrap.launch.task import Task

POLL_SECONDS = 0.05
# How long Nextflow may take to see `.granted` and delete `.lent`. It looks ten times a second.
_ANSWER_SECONDS = 2


class Lending:
    """For any other launch, there is no folder and nothing is ever lent."""

    def __init__(self, task: Task) -> None:
        self._task = task
        # A gpuwrap inside a task's script inherits the variable.
        self._folder = task.waits_folder or os.environ.get("GPUWRAP_WAITS", "")

    def begin(self) -> None:
        self._touch(f".{os.getpid()}")

    def note_packed(self) -> None:
        """Tell the engine that this task deserves a retry if it fails."""
        self._touch(".packed")
        if self._task.packed_file:
            with suppress(OSError), open(self._task.packed_file, "ab") as file:
                file.write(os.fsencode(self._task.name) + b"\n")

    def end(self) -> bool:
        """Ask for the task's memory back. Returns whether it has come."""
        self._touch(".granted")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self.is_lent():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        if self._folder:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/.{os.getpid()}")
        return True

    def is_lent(self) -> bool:
        if self._folder:
            with suppress(OSError), open(f"{self._folder}/.lent") as file:
                return os.path.exists(f"/proc/{file.read()}")
        return False

    def _touch(self, name: str) -> None:
        if self._folder:
            with suppress(OSError):  # Only Nextflow's local executor makes the folder.
                os.close(os.open(f"{self._folder}/{name}", os.O_CREAT | os.O_WRONLY, 0o666))
