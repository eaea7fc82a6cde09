"""Run gpuwrap on several machines at once, over ssh, with no prompt and within a time limit."""

import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.system import programs, signals
from gpuwrap.system.watch import ready

LARGEST_OUTPUT = 256 << 20
_KEPT_OF_ERRORS = 1 << 14
_EXIT_CHECK_SECONDS = 0.05
_SSH_OPTIONS = (
    *("-a", "-T", "-x", "-oBatchMode=yes", "-oConnectTimeout=10"),
    *("-oClearAllForwardings=yes", "-oRemoteCommand=none"),
)
# ssh reads no profile, so its PATH lacks the folder that pipx and `pip --user` install into.
_START = 'PATH=$PATH:/usr/local/bin:$HOME/.local/bin; exec gpuwrap "$@"'


class Reply(NamedTuple):
    host: str
    status: int
    output: bytes
    errors: bytes
    """The end of its stderr, which ssh and gpuwrap share."""
    cut_short: str
    """Why we stopped listening, if we did."""


def ask(
    hosts: list[str], words: list[str], environment: dict[str, str], seconds: float
) -> list[Reply]:
    """Run `gpuwrap WORDS` on each host."""
    if not (ssh := programs.locate("ssh", environment)):
        raise Refusal("--host needs ssh, which is not on PATH", "Install OpenSSH's client.")
    command = " ".join(map(_quote, ["sh", "-c", _START, "sh", *words]))
    deadline = time.monotonic() + seconds
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, no status could be had.
    with ExitStack() as stack, signals.before_dying(lambda _: stack.close()):
        sessions = []
        for host in hosts:
            sessions.append(_Session(host, [ssh, *_SSH_OPTIONS, "--", host, command], environment))
            stack.callback(sessions[-1].end)
        while running := [each for each in sessions if each.is_running]:
            if time.monotonic() > deadline:
                for each in running:
                    each.end(f"no answer within {seconds:g}s")
                break
            # Streams need not close when ssh exits: a ProxyCommand may keep them open.
            ready([stream for each in running for stream in each.streams], _EXIT_CHECK_SECONDS)
            for each in running:
                each.read()
        return [each.reply() for each in sessions]


def _quote(word: str) -> str:
    """Quote for any login shell. Inside single quotes, fish acts on a backslash and csh on `!`."""
    return "'" + re.sub(r"['\\!]", r"'\\\g<0>'", word) + "'"


class _Session:
    def __init__(self, host: str, words: list[str], environment: dict[str, str]) -> None:
        self._host, self._cut_short = host, ""
        self._output, self._errors = bytearray(), bytearray()
        # BatchMode does not reach the ssh of a jump host. With no terminal, that cannot ask either.
        self._process = subprocess.Popen(
            words,
            env=environment | {"SSH_ASKPASS_REQUIRE": "never"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stdout and self._process.stderr
        self.streams = {
            self._process.stdout.fileno(): self._output,
            self._process.stderr.fileno(): self._errors,
        }
        self.is_running = True

    def read(self) -> None:
        """Take what has arrived. The session is over once ssh has exited and left nothing."""
        has_exited = self._process.poll() is not None
        readable = ready(list(self.streams), 0)
        for stream in readable:
            if data := os.read(stream, 1 << 20):
                self.streams[stream] += data
            else:
                del self.streams[stream]
        del self._errors[:-_KEPT_OF_ERRORS]
        if len(self._output) > LARGEST_OUTPUT:
            self._output.clear()
            self.end(f"its answer is larger than {LARGEST_OUTPUT >> 20} MiB")
        elif has_exited and not readable:
            self.is_running = False

    def end(self, why: str = "") -> None:
        self._cut_short, self.is_running = self._cut_short or why, False
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def reply(self) -> Reply:
        return Reply(
            host=self._host,
            status=self._process.wait(),
            output=bytes(self._output),
            errors=bytes(self._errors),
            cut_short=self._cut_short,
        )
