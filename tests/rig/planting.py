"""Put hostile files in a test's own state folder, and check that gpuwrap follows none of them."""

import json
import os
import select
import socket
import sys
from itertools import count
from pathlib import Path

from gpuwrap.ledger import records
from gpuwrap.runtimes.container import Container
from gpuwrap.system.processes import Process
from rig import runtimes
from rig.processes import eventually, state

LAUNCH = "--no-wait", "exec", "/bin/echo", "ran"
STOP = "docker", "stop", "job"
REPORTS = [
    ("status",),
    ("status", "--json"),
    ("status", "--prometheus"),
    ("history",),
    ("history", "--csv"),
    ("doctor",),
]
CHANGES = [
    LAUNCH,
    ("--timeout=0.2", "-n", "all", "exec", "/bin/true"),
    ("--no-wait", "reserve", "--for=1h"),
    ("release",),
    ("drain", "0"),
    ("resume", "0"),
    STOP,
]

_BYSTANDER = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(flush=True)
sys.stdin.read()
"""


class UntrustedFolder:
    """A state folder for hostile records, and things outside it that gpuwrap must not touch.

    Those things are files, a FIFO, a socket, a program and a process (the bystander).
    """

    def __init__(self, machine):
        self.machine = machine
        self.outside = outside = machine.folder / "outside"
        self._keys = count(0xA << 60)
        self._open = []
        self.lease, self.waiter = self._samples()

        (outside / "folder").mkdir(parents=True)
        (outside / "file").write_text("precious")
        os.mkfifo(outside / "fifo")
        self._fifo = self.keep_open(outside / "fifo")
        self._socket = listen(outside / "socket")
        self.program = runtimes.script(outside / "program", f": > {outside}/ran")
        self._bystander = machine.spawn([sys.executable, "-c", _BYSTANDER])
        self._bystander.line()
        self._before = self._stat_outside()

        # The only runtime on PATH prints its arguments, and has no daemon.
        runtimes.script(machine.folder / "bin/docker", 'echo docker "$@"')
        machine.environment["PATH"] = str(machine.folder / "bin")
        machine.environment["DOCKER_HOST"] = f"unix://{machine.folder}/no-daemon"

    def path(self, kind):
        """A new name for a record of this kind."""
        return self.machine.state / f"{next(self._keys):x}.{kind}"

    def record(self, kind, fields):
        """Write a record. A waiter also gets the open FIFO that shows it to be alive."""
        path = self.path(kind)
        path.write_text(json.dumps(fields))
        if kind == "wait":
            os.mkfifo(path.with_suffix(".bell"))
            self.keep_open(path.with_suffix(".bell"))
        return path

    def keep_open(self, fifo):
        """Keep a FIFO open for reading, as a live waiter or keeper does."""
        self._open.append(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))
        return self._open[-1]

    def live(self, sample):
        """The fields of a sample record, as if the bystander had written it."""
        process = Process.find(self._bystander.pid)
        return fields_of(sample._replace(caller=sample.caller._replace(process=process)))

    def abandoned(self, runtime, place):
        """The fields of a lease that only its runtime could judge."""
        return fields_of(self.lease._replace(container=Container(runtime, str(place), False)))

    def survives(self, *commands, **options):
        """Run each command, check that it did no harm, and return the results by command."""
        results = {}
        for words in commands:
            result = results[words] = self.machine.run(*words, **options)
            said = result.stdout + result.stderr
            failures = (1,) if words[0] == "doctor" else (75, 125)
            assert "Traceback" not in said, (words, said[-2000:])
            assert result.returncode in (0, *failures), (words, result.returncode, said[-2000:])
            assert result.stderr[:9] in ("", "gpuwrap: "), (words, said[-2000:])
            assert "".join(said.splitlines()).isprintable(), (words, ascii(said[:2000]))
            if "--json" in words and result.stdout:
                json.loads(result.stdout)
        assert self._stat_outside() == self._before
        assert not select.select([self._fifo, self._socket], [], [], 0)[0]
        assert state(self._bystander.pid) == "S" and not _pending_signals(self._bystander.pid)
        return results

    def close(self):
        self._socket.close()
        for descriptor in self._open:
            os.close(descriptor)

    def _samples(self):
        """A real lease and a real waiter, whose processes have ended."""
        machine = self.machine
        holder, waiter = machine.hold("-n", "2"), machine.queue("-n", "3")
        (lease,), (wait,) = machine.state.glob("*.lease"), machine.state.glob("*.wait")
        samples = (
            records.decode_lease(lease.read_bytes(), lease.stem, 0),
            records.decode_waiter(wait.read_bytes(), wait.stem, 0),
        )
        waiter.end()
        holder.finish()
        eventually(lambda: machine.is_clean() and not machine.keepers())
        self.line = json.loads((machine.state / "history.jsonl").read_text().splitlines()[-1])
        (machine.state / "history.jsonl").unlink()
        return samples

    def _stat_outside(self):
        return {
            path: (found.st_mode, found.st_uid, found.st_size, found.st_mtime_ns)
            for path in self.outside.rglob("*")
            if (found := path.lstat())
        }


def fields_of(record):
    return json.loads(records.encode(record))


def listen(path):
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(path))
    server.listen()
    return server


def _pending_signals(pid):
    masks = Path(f"/proc/{pid}/status").read_text().partition("ShdPnd:")[2]
    return int(masks.split()[0], 16)
