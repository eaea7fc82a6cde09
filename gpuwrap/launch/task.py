"""What a workflow engine says about one launch."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.settings.request import Request


class Task(NamedTuple):
    """A launch that comes from no engine has `NO_TASK`."""

    name: str = ""
    folder: str = ""
    """Where the engine runs it."""
    options: Mapping[str, str] = MappingProxyType({})
    """Its request, as GPUWRAP_* variables. If it is empty, the command's own flags decide."""
    request: Request | None = None
    """The cards that its script names, if any. It would use those whatever it got."""
    time: str = ""
    """The run time that the engine allows it, as --time takes it. This asks for no card."""
    can_use_cpu: bool = False
    """Whether it may run without a card if the pool is empty."""
    is_retry_alone: bool = False
    """Whether an attempt failed while it was packed, so that this one must have a whole card."""
    counts_by_naming: bool = False
    """Whether its engine names the cards 0 to N-1 when it means any N."""
    refusal: Refusal | None = None
    """Raised if it turns out to need cards."""
    warning: str = ""
    """Shown once in a run."""
    waits_folder: str = ""
    """See `launch.lending`."""
    parents: tuple[int, ...] = ()
    """If one of these processes ends while the task waits, the task is cancelled."""
    is_orphan: bool = False
    """Whether the shell that started it has ended already."""
    cancel_file: str = ""
    """The engine creates this file to cancel every task that still waits."""
    notices: str = ""
    """The file whose lines appear on the pipeline's terminal."""

    @property
    def packed_file(self) -> str:
        """The file in the run's folder that lists the tasks which have been packed."""
        return self.cancel_file and os.path.join(os.path.dirname(self.cancel_file), "packed")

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


NO_TASK = Task()
