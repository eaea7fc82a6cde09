"""The ways gpuwrap itself fails, each with its exit status."""

import errno

_SHORTAGES = {
    errno.EMFILE: (
        "this process has as many files open as it may",
        "Raise the limit that `ulimit -n` shows.",
    ),
    errno.ENFILE: (
        "the machine has as many files open as it may",
        "Find what keeps them open, or raise fs.file-max.",
    ),
    errno.EAGAIN: (
        "no more processes can be started",
        "End some, or raise the limit: `ulimit -u`, or the cgroup's pids.max.",
    ),
    errno.ENOMEM: (
        "there is not enough memory",
        "Free some, or raise the limit: `ulimit -v`, or the cgroup's memory.max.",
    ),
}


class Refusal(Exception):
    """Why gpuwrap stops: the fault, any lines of detail, and what the user can do about it."""

    status = 125

    def __init__(self, fault: str, remedy: str = "", details: tuple[str, ...] = ()) -> None:
        super().__init__(fault)
        self.fault = fault
        self.remedy = remedy
        self.details = details

    def __str__(self) -> str:
        return "\n".join(self.lines)

    @property
    def lines(self) -> tuple[str, ...]:
        return self.fault, *self.details, *filter(None, self.remedy.split("\n"))

    def suggest(self, remedy: str) -> None:
        """Add a further remedy, on a line of its own."""
        self.remedy = f"{self.remedy}\n{remedy}".lstrip()


class Unavailable(Refusal):
    """The driver or the state folder has failed. It may recover, so a waiter tries again."""


class OutOfTime(Refusal):
    status = 75


class Cancelled(Refusal):
    status = 143  # As if killed by SIGTERM, which is what `docker stop` sends to a container.


class DependencyFailed(Cancelled):
    """A job that its --after names has not succeeded."""


class NotExecutable(Refusal):
    status = 126


class NotFound(Refusal):
    status = 127


def is_shortage(error: BaseException) -> bool:
    """Whether descriptors, processes or memory ran out, so that the failed call proves nothing."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def as_refusal(error: Refusal | OSError | MemoryError) -> Refusal:
    if isinstance(error, Refusal):
        return error
    number = error.errno if isinstance(error, OSError) else errno.ENOMEM
    if number in _SHORTAGES:
        cause, remedy = _SHORTAGES[number]
        return Unavailable(f"cannot go on: {cause}", remedy)
    return Refusal(f"cannot go on: {error}")
