"""Write gpuwrap's own messages and reports. Nothing is buffered, since `exec` would lose it."""

import errno
import os

from gpuwrap.errors import Cancelled, Refusal, as_refusal

TYPE_CHECKING = False  # `typing` is too slow to load for a pass-through such as `docker ps`.
if TYPE_CHECKING:
    from collections.abc import Callable

QUIET, NORMAL, VERBOSE = -1, 0, 1


class Console:
    """The messages that -q and -v control. Errors go through `say` and `fail` instead."""

    def __init__(
        self,
        verbosity: int = NORMAL,
        relay: "Callable[[str], None]" = lambda _: None,
        *,
        live: bool = True,
    ) -> None:
        self._said: set[str] = set()
        self._verbosity = verbosity
        self._relay = relay
        self.live = live and verbosity >= NORMAL
        """Whether this call may redraw a line in place, because no other shares its terminal."""

    def relay(self, line: str) -> None:
        """In a pipeline's task, show a line on the terminal of the pipeline itself."""
        if self._verbosity >= NORMAL:
            self._relay(line)

    def note(self, *lines: str) -> None:
        if self._verbosity >= NORMAL:
            say(*lines)

    def note_once(self, line: str, *, about: str = "") -> None:
        """`about` names the line's subject, where one call speaks of several containers."""
        text = f"{about}: {line}" if about else line
        if text not in self._said:
            self._said.add(text)
            self.note(text)

    def detail(self, *lines: str) -> None:
        if self._verbosity >= VERBOSE:
            say(*lines)


def say(*lines: str) -> None:
    """Write one message to stderr."""
    draw("gpuwrap: " + "".join(printable(line) + "\n" for line in lines))


def draw(text: str) -> None:
    """Write to stderr as it is. A failure is ignored: a closed stderr must not end a job."""
    try:
        _write(2, text)
    except OSError:
        return


def fail(error: Refusal | OSError | MemoryError) -> int:
    """Say why gpuwrap stops, and return the exit status."""
    refusal = as_refusal(error)
    say(*_deleted_working_folder(error) or refusal.lines)
    return refusal.status


def exit_if_cancelled(error: Exception) -> None:
    """Skip Python's clean-up: it is most of the cost of leaving, and a thousand may go at once."""
    if isinstance(error, Cancelled):
        os._exit(error.status)


def report(text: str) -> None:
    """Write a report to stdout. A reader that has gone, as with `| head`, is no error."""
    try:
        _write(1, text + "\n")
    except BrokenPipeError:
        return
    except OSError as error:
        raise Refusal(f"cannot write to standard output: {error.strerror}") from None


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, so that no terminal acts on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def fit(text: str, columns: int) -> str:
    """Cut text to one line of a terminal. To be safe, what is not ASCII counts as double width."""
    text = printable(text)
    for at, character in enumerate(text):
        if (columns := columns - (1 if character.isascii() else 2)) < 0:
            return text[: max(at - 3, 0)] + "..."
    return text


def quoted(value: str) -> str:
    """A user's value for a message: in quotes, and cut short if it is long."""
    return f"'{value}'" if len(value) <= 120 else f"'{value[:117]}...'"


def _deleted_working_folder(error: BaseException) -> tuple[str, ...]:
    """A clearer message, if `error` comes from a relative path in a deleted working folder."""
    cause = error.__context__ if isinstance(error, Refusal) else error
    if not isinstance(cause, OSError) or cause.errno != errno.ENOENT:
        return ()
    try:
        if str(cause.filename).startswith("/") or os.stat(".").st_nlink:
            return ()
        path = os.readlink("/proc/self/cwd").removesuffix(" (deleted)")
    except OSError:
        return ()
    return f"the working folder {path} has been deleted", "Change to one that exists."


def _write(descriptor: int, text: str) -> None:
    data = text.encode(errors="surrogateescape")
    while data:
        data = data[os.write(descriptor, data) :]
