"""What a waiter says: one live line on a terminal, and one plain line anywhere else."""

import math
import os
import signal
import time
from contextlib import suppress

from gpuwrap import console, phrases
from gpuwrap.acquire import outlook
from gpuwrap.acquire.blockers import Blockers
from gpuwrap.console import Console
from gpuwrap.errors import Refusal

# After this long, a waiting task would look hung to whoever watches its pipeline.
_LONG_SECONDS = 10
_ERASE = "\r\x1b[K"


class WaitMessage:
    def __init__(self, output: Console, environment: dict[str, str], hint: str) -> None:
        self._console, self._hint = output, hint
        self._may_be_live = output.live and environment.get("TERM", "dumb") != "dumb"
        self._began = time.monotonic()
        self._said: set[str] = set()
        self._drawn = False

    def show(self, blockers: Blockers) -> float:
        """Say what is in the way. Returns the seconds until there is more to say."""
        wanted, waited = blockers.me.need.describe(), time.monotonic() - self._began
        if damage := blockers.snapshot.damage:
            self._once("damage", *damage[0].lines)
        elif self._may_be_live and (columns := _columns()):
            if self._hint:  # The live line has no room for it.
                self._once("hint", f"waiting for {wanted}; {self._hint}")
            progress = f"place {len(blockers.ahead) + 1}, {phrases.duration(waited)}"
            line = f"gpuwrap: waiting for {wanted} ({progress}): {_why(blockers, queue=False)}"
            console.draw(_ERASE + console.fit(line, columns - 1))
            self._drawn = True
            return 1 - waited % 1 + len(blockers.ahead) // 4  # A redraw reads the queue ahead.
        elif "wait" not in self._said:
            hint = f"; {self._hint}" if self._hint else ""
            self._once("wait", f"waiting for {wanted}: {_why(blockers)}{hint}")

        if "long" in self._said or self._console.live:
            return math.inf
        if waited < _LONG_SECONDS:
            return _LONG_SECONDS - waited
        self._said.add("long")
        self._console.relay(f"still waiting for {wanted}: {_why(blockers)}")
        return math.inf

    def start_again(self) -> None:
        """From now on the wait is for something else."""
        self._said -= {"wait", "long"}

    def fault(self, fault: Refusal) -> None:
        first, *details = fault.lines
        if first not in self._said:
            self._console.relay(f"still in the queue, but {first}")
        self._once(first, f"still in the queue, but {first}", *details)

    def clear(self) -> None:
        if self._drawn and _columns():
            console.draw(_ERASE)
        self._drawn = False

    def _once(self, kind: str, *lines: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self.clear()
            self._console.note(*lines)


def _why(blockers: Blockers, *, queue: bool = True) -> str:
    start = blockers.expected_start()
    return (f"{outlook.expected(start)}; " if start else "") + blockers.describe(queue=queue)


def _columns() -> int:
    """The width of the terminal on stderr, or 0 if there is none or other jobs have it."""
    # A script's `&` leaves a job in the foreground, but has it ignore Ctrl-C.
    if not os.isatty(2) or signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        return 0
    with suppress(OSError):  # The terminal need not be our controlling one.
        if os.tcgetpgrp(2) != os.getpgrp():
            return 0
    return os.get_terminal_size(2).columns or 80
