"""Start real processes, and wait for their output."""

import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

PATIENCE = 60
"""The seconds after which any one wait in a test fails."""


class Running(subprocess.Popen):
    """A process in its own session, with pipes for all three streams."""

    def __init__(self, words, **options):
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {**streams, "bufsize": 0, "start_new_session": True, **options}
        super().__init__(list(map(str, words)), **options)

    def line(self):
        return read_until(self.stdout.fileno(), b"\n").strip()

    def says(self, text):
        """Read its stderr up to and including `text`."""
        return read_until(self.stderr.fileno(), text.encode())

    def queued(self):
        self.says("waiting for")
        return self

    def has_printed(self):
        return _is_readable(self.stdout.fileno(), 0)

    def finish(self):
        """Close its input, which ends a `HOLD` job, and return its exit status."""
        self.stdin.close()
        return self.wait(PATIENCE)

    def end(self):
        """Kill its process group."""
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait(PATIENCE)
        for stream in self.stdin, self.stdout, self.stderr:
            if stream:
                stream.close()


def pop_first_to_print(tasks):
    """Wait until one of the tasks has printed something, and take it out of the list."""
    ready = select.select([task.stdout for task in tasks], [], [], PATIENCE)[0]
    first = next(task for task in tasks if task.stdout is ready[0])
    tasks.remove(first)
    return first


def read_until(descriptor, wanted):
    seen = b""
    while wanted not in seen:
        assert _is_readable(descriptor, PATIENCE), f"no {wanted} after {seen}"
        byte = os.read(descriptor, 1)
        assert byte, f"the stream ended with no {wanted}, after {seen}"
        seen += byte
    return seen.decode()


def _is_readable(descriptor, seconds):
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def eventually(condition):
    """Poll until the condition is true, and return its value. For states with no event to await."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def state(pid):
    """The kernel's letter for a process. Z also stands for one that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def is_blocked(pid):
    """Whether a process sleeps with no child to wait for, as it does not while it starts up."""
    return state(pid) == "S" and not Path(f"/proc/{pid}/task/{pid}/children").read_text()


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: all(state(pid) == "Z" for pid in pids))


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: state(pid) == "T")


def is_root():
    return os.geteuid() == 0
