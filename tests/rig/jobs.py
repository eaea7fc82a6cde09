"""Detached jobs on a test's machine."""

import json
import os
import signal
from contextlib import suppress

from rig.processes import eventually, state

GATED = 'echo "began $0"; until [ -e "go-$0" ]; do sleep 0.05; done; exit $(cat "go-$0")'
"""A script that runs until `Jobs.finish` is called for its $0."""


class Jobs:
    def __init__(self, machine):
        self._machine = machine

    def submit(self, *words, **options):
        return self._machine.output("--detach", *words, **options)

    def script(self, text, *words, **options):
        """Submit a shell script. `words` are gpuwrap's options."""
        return self.submit(*words, "exec", "sh", "-c", text, **options)

    def gated(self, gate, *words, **options):
        return self.submit(*words, "exec", "sh", "-c", GATED, gate, **options)

    def finish(self, gate, status=0):
        draft = self._machine.folder / "draft"
        draft.write_text(str(status))
        draft.rename(self._machine.folder / f"go-{gate}")

    def log(self, job_id):
        return (self._machine.folder / f"gpuwrap-{job_id}.out").read_text()

    def has_printed(self, job_id, text="began"):
        return eventually(lambda: text in self.log(job_id))

    def pids(self, name, count=1):
        """Wait until jobs have written this many PIDs to a file, and return them."""
        path = self._machine.folder / name
        eventually(lambda: path.exists() and path.read_text().count("\n") >= count)
        return list(map(int, path.read_text().split()))

    def running(self):
        return {path.stem for path in self._machine.state.glob("*.lease")}

    def waiting(self):
        return {path.stem for path in self._machine.state.glob("*.wait")}

    def outcomes(self):
        listed = json.loads(self._machine.output("history", "--json"))["leases"]
        return {each["id"]: each["outcome"] for each in listed}

    def reboot(self):
        """End all the machine's processes at one moment, and date its records from another boot."""
        stopped = set()
        while new := self._machine.processes().keys() - stopped:
            stopped |= new
            for pid in new:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
        self.close()
        for path in [*self._machine.state.glob("*.lease"), *self._machine.state.glob("*.wait")]:
            record = json.loads(path.read_text())
            record["caller"]["boot"]["id"] = record["caller"]["process"]["view"] = "an earlier boot"
            path.write_text(json.dumps(record))

    def close(self):
        """Kill whatever the test has left running."""
        while pids := list(self._machine.processes()):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            eventually(lambda: are_gone(pids))


def are_gone(pids):
    return all(state(pid) == "Z" for pid in pids)
