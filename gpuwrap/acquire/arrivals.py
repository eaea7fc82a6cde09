"""Find in /proc the launches that have only just begun, and so cannot be cancelled yet."""

import os
import time
from contextlib import suppress

from gpuwrap.ledger import files
from gpuwrap.ledger.files import Kind
from gpuwrap.system import processes, programs

# A launch listens within a tenth of a second, unless the machine is overloaded or it is suspended.
_LISTEN_SECONDS = 10
_PAUSE = 0.01
_LAUNCHING = {"run", "start", "restart"}
# gpuwrap's keepers and probes are forks.
_NO_LAUNCH = processes.EXITING | processes.FORKED_WITHOUT_EXEC | processes.KERNEL_THREAD


def await_listening(names: list[str]) -> None:
    """Return when this user's launches of these names all listen for `stop`, run or have ended."""
    spellings = {*names, *(f"--name={name}" for name in names)}
    deadline = time.monotonic() + _LISTEN_SECONDS
    pids = list(processes.pids()) if names and processes.proc_is_ours() else []
    while pids := [pid for pid in pids if _is_arriving(pid, spellings)]:
        if time.monotonic() > deadline:
            return
        time.sleep(_PAUSE)


def _is_arriving(pid: int, spellings: set[str]) -> bool:
    if pid == os.getpid() or processes.real_uid(pid) != os.getuid():
        return False
    if not (found := processes.stat(pid)) or found.flags & _NO_LAUNCH:
        return False
    words = os.fsdecode(processes.read(pid, "cmdline")).split("\0")
    if words == [""]:
        return True  # It is in the middle of an exec, as from a shim to Python.
    is_launch = not (spellings.isdisjoint(words) or _LAUNCHING.isdisjoint(words))
    return is_launch and _is_gpuwrap(pid, words) and not _has_a_fifo(pid)


def _is_gpuwrap(pid: int, words: list[str]) -> bool:
    """Whether an interpreter runs gpuwrap or a shim. `timeout gpuwrap ...` is only a parent."""
    if not os.path.basename(words[0]).startswith(("python", "sh")):
        return False
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    return (
        os.path.basename(program) == "gpuwrap"
        or "gpuwrap.cli" in program
        or programs.is_shim(os.path.join(f"/proc/{pid}/cwd", program))
    )


def _has_a_fifo(pid: int) -> bool:
    """A launch makes the FIFOs for its names first, so any of its FIFOs shows that it listens."""
    names = []
    with suppress(OSError):
        for entry in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                names.append(os.path.basename(os.readlink(f"/proc/{pid}/fd/{entry}")))
    return bool(files.ids(names, Kind.WAITER_FIFO, Kind.NAME_FIFO))
