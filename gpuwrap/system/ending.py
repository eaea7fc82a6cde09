"""How a job ended."""

import os
import signal
from typing import NamedTuple

from gpuwrap.errors import Cancelled, DependencyFailed, OutOfTime, Refusal

OUTCOMES = FINISHED, STOPPED, FAILED, KILLED, GAVE_UP, CANCELLED, UNKNOWN = (
    *("finished", "stopped", "failed", "killed"),
    *("gave up", "cancelled", "unknown"),
)
FAILURES = FAILED, KILLED, GAVE_UP
"""STOPPED is none: it is a container that its runtime's `stop`, `down` or `restart` has ended."""
_FATAL = signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM


class Ending(NamedTuple):
    outcome: str = UNKNOWN
    status: int | None = None
    """The exit status as a shell shows it: after a signal, 128 plus that signal's number."""

    @classmethod
    def of_process(cls, wait_status: int) -> "Ending":
        code = os.waitstatus_to_exitcode(wait_status)
        return cls(KILLED, 128 - code) if code < 0 else cls(FAILED if code else FINISHED, code)

    @classmethod
    def of_container(cls, code: int) -> "Ending":
        """A runtime reports a signal only as a shell would."""
        return cls(KILLED if code - 128 in _FATAL else FAILED if code else FINISHED, code)

    @classmethod
    def of_refusal(cls, refusal: Refusal) -> "Ending":
        return cls(
            {OutOfTime: GAVE_UP, Cancelled: CANCELLED, DependencyFailed: CANCELLED}.get(
                type(refusal), FAILED
            ),
            refusal.status,
        )

    def __str__(self) -> str:
        return self.outcome + (f" ({self.status})" if self.status else "")
