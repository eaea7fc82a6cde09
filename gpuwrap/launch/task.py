"""What a workflow engine says about one launch, and what the launch tells the engine.

A shim loads this module for every launch, so it imports only what a bare interpreter has loaded.

GpuwrapTaskHandler.groovy makes a folder for each local Nextflow task, where these files exist:

    .PID       while that process waits for cards. The task's time limit is paused meanwhile.
    .granted   once the task has been granted cards.
    .lent      while Nextflow has lent the task's memory to other tasks. It holds Nextflow's PID.
"""

import os
import time

from gpuwrap.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuwrap.settings.request import Request

POLL_SECONDS = 0.05
# How long Nextflow may take to see `.granted` and delete `.lent`. It looks ten times a second.
_ANSWER_SECONDS = 2


class Task:
    def __init__(
        self, settings: dict[str, str], name: str = "", folder: str = "", shell: int = 0
    ) -> None:
        self.settings = settings
        """The request, as GPUWRAP_* variables. If it is empty, the command's own flags decide."""
        self.request: Request | None = None
        """The cards that the task's script names, if any. It would use those whatever it got."""
        self.time = ""
        """The run time that the engine allows it, as --time takes it. This asks for no card."""
        self.can_use_cpu = False
        """Whether the task may run without a card if the pool is empty."""
        self.refusal: Refusal | None = None
        """Raised if the task turns out to need cards."""
        self.warning = ""
        """Shown once in a run."""
        self.name = name
        self.folder = folder
        self.parents = [shell] if shell else []
        """If one of these processes ends while the task waits, the task is cancelled."""
        self.caller: int | None = None
        """The same, if this descriptor becomes readable."""
        self.is_orphan = False
        """Whether the shell that started the task has ended already."""
        self.cancel_file = ""
        """The engine creates this file to cancel every task that still waits."""
        self.notices = ""
        """The file whose lines appear on the pipeline's terminal."""
        self.waits = os.environ.get("GPUWRAP_WAITS", "")
        """The folder described above. A gpuwrap inside a task's script inherits the variable."""

    def before_wait(self) -> None:
        if self.refusal:
            raise self.refusal
        self._touch(f".{os.getpid()}")

    def after_wait(self) -> bool:
        """Whether the task can start. If its memory is still lent, it must give the cards back."""
        self._touch(".granted")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self.lacks_memory():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        if self.waits and os.path.exists(own := f"{self.waits}/.{os.getpid()}"):
            os.unlink(own)
        return True

    def lacks_memory(self) -> bool:
        if not self.waits:
            return False
        try:
            with open(f"{self.waits}/.lent") as file:
                return os.path.exists(f"/proc/{file.read()}")
        except OSError:
            return False

    def relay(self, *lines: str) -> None:
        """Show a message on the pipeline's terminal, since a task's stderr is often a file."""
        if not self.notices:
            return
        text = f"{self.name or 'a task'}: " + "".join(f"{line}\n" for line in lines)
        try:
            with open(self.notices, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
        except OSError:  # The pipeline has ended or its disk is full. The task goes on anyway.
            return

    def _touch(self, name: str) -> None:
        try:
            if self.waits:
                os.close(os.open(f"{self.waits}/{name}", os.O_CREAT | os.O_WRONLY, 0o666))
        except OSError:  # Only Nextflow's local executor makes the folder.
            return
