"""gpuwrap's own words. They go straight to the descriptors, since `exec` drops Python's buffers."""

import os

from gpuwrap.errors import Refusal

QUIET, NORMAL, VERBOSE = -1, 0, 1


class Console:
    def __init__(self, verbosity: int = NORMAL) -> None:
        self._verbosity = verbosity

    def note(self, *lines: str) -> None:
        if self._verbosity >= NORMAL:
            say(*lines)

    def detail(self, *lines: str) -> None:
        if self._verbosity >= VERBOSE:
            say(*lines)


def say(*lines: str) -> None:
    """Write one message to stderr. Having no stderr is no reason to lose a job."""
    try:
        _write(2, "gpuwrap: " + "".join(printable(line) + "\n" for line in lines))
    except OSError:
        return


def fail(error: Refusal | OSError) -> int:
    """Say why gpuwrap stops, and return the exit status."""
    # An OSError gets this far when the machine is out of processes, descriptors or memory.
    refusal = error if isinstance(error, Refusal) else Refusal(f"cannot go on: {error}")
    say(*refusal.lines)
    return refusal.status


def report(text: str) -> None:
    """Write a report to stdout, for as long as someone reads it."""
    try:
        _write(1, text + "\n")
    except BrokenPipeError:
        return
    except OSError as error:
        raise Refusal(f"cannot write to standard output: {error.strerror}") from None


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on instead of showing."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(value: str) -> str:
    """A user's value as a message shows it."""
    return f"'{value}'" if len(value) <= 120 else f"'{value[:117]}...'"


def gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def _write(descriptor: int, text: str) -> None:
    data = text.encode(errors="surrogateescape")
    while data:
        data = data[os.write(descriptor, data) :]
