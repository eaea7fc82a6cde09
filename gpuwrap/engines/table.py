"""In a pipeline's helper: print the table of what the tasks used, at most once."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from gpuwrap import console
from gpuwrap.engines import hook_files
from gpuwrap.ledger.folder import locate
from gpuwrap.settings.values import Settings
from gpuwrap.system import children

_RENDER_SECONDS = 10


class Table:
    def __init__(self, folder: str, pipeline_id: str, settings: Settings) -> None:
        self._pipeline_id, self._environment = pipeline_id, settings.environment
        self._due_file = Path(folder, hook_files.TABLE_DUE)
        self._asked_file = Path(folder, hook_files.TABLE_ASKED)
        self._is_due = settings.verbosity >= console.NORMAL

    def listen(self) -> None:
        """Let the engine ask for the table."""
        if self._is_due:
            with suppress(OSError):
                self._due_file.touch()

    @property
    def is_asked_for(self) -> bool:
        return self._asked_file.exists()

    def answer(self) -> None:
        """Print the table, and let the engine end."""
        self.print()
        # If no task has had a card, this may be only the first of a wrapper's calls of the engine.
        self.listen()
        with suppress(OSError):
            self._asked_file.unlink()

    def print(self) -> None:
        if self._is_due and (text := self._render()):
            self._is_due = False
            console.draw(f"gpuwrap: the GPU tasks of this run\n{text}\n")

    def _render(self) -> str:
        """Have a child make the table. Empty if that child fails or hangs."""

        def write() -> None:
            signal.alarm(_RENDER_SECONDS)
            from gpuwrap.reports import pipeline_table

            with open(writing, "w", errors="backslashreplace") as pipe:
                pipe.write(pipeline_table.render(locate(self._environment), self._pipeline_id))

        with suppress(OSError):
            reading, writing = os.pipe()
            with open(reading, errors="replace") as pipe:
                try:
                    child = children.fork(write, keep=[writing])
                finally:
                    os.close(writing)
                text = pipe.read()
            return text if children.reap(child) == 0 else ""
        return ""
