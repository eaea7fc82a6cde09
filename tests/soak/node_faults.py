"""Faults that affect the whole node."""

import errno
import math
import random
import shutil
import signal
import time
from contextlib import contextmanager, suppress


class NodeFaults:
    def __init__(self, node, tally, seed):
        self._node, self._tally = node, tally
        self._rng = random.Random(seed)
        self._spans = []
        self._to_come = []

    def inject_next(self, deletes_leases):
        """Inject every kind in a random order before any repeats, so that a short run has all."""
        if deletes_leases:
            self._delete_folder()
        if not self._to_come:
            self._to_come = [
                self._fill_disk,
                self._hang_driver,
                self._damage_queue,
                self._delete_lock,
            ]
            if self._node.docker:
                self._to_come += [self._restart_daemon, self._hang_daemon]
            self._rng.shuffle(self._to_come)
        self._to_come.pop()()

    def since(self, moment):
        """The names of the faults that have been in force at any time since `moment`."""
        return {span["name"] for span in self._spans if span["end"] >= moment}

    @contextmanager
    def during(self, name):
        self._spans.append(span := {"name": name, "end": math.inf})
        yield
        span["end"] = time.monotonic()

    def _fill_disk(self):
        filler = self._node.disk / "filler"
        with self.during("full disk"), open(filler, "wb", buffering=0) as file:
            filler.unlink()
            for _ in range(self._rng.randint(20, 80)):  # Each release makes room again.
                try:
                    while file.write(bytes(1 << 16)):
                        pass
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                time.sleep(0.01)
        self._tally.count("faults", "disk full")

    def _hang_driver(self):
        self._node.driver_is_stuck.touch()
        time.sleep(self._rng.uniform(0.5, 2))
        self._node.driver_is_stuck.unlink()
        self._tally.count("faults", "driver hung")

    def _hang_daemon(self):
        """Stop the daemon, sometimes for longer than the 10 seconds that gpuwrap waits for it."""
        with self.during("daemon hung"):
            self._node.docker.send(signal.SIGSTOP)
            time.sleep(self._rng.choice([1, 2, 3, 12]))
            self._node.docker.send(signal.SIGCONT)
        self._tally.count("faults", "Docker daemon hung")

    def _restart_daemon(self):
        with self.during("daemon restart"):
            self._node.docker.stop()
            self._node.docker.start()
            self._node.start_box()
        self._tally.count("faults", "Docker daemon restarted")

    def _damage_queue(self):
        with self.during("queue damaged"):
            self._damage_waiters()

    def _damage_waiters(self):
        for path in sorted([*self._node.state.glob("*.wait"), *self._node.state.glob("*.bell")]):
            how = self._rng.choice(["deleted", "truncated", "corrupted", None])
            with suppress(FileNotFoundError):
                if how == "deleted":
                    path.unlink()
                elif how and path.suffix == ".wait":
                    with open(path, "r+b") as file:
                        file.truncate(60) if how == "truncated" else file.write(b"\xff\0" * 20)
                else:
                    continue
                self._tally.count("records", f"waiters' {how}")

    def _delete_folder(self):
        """Delete the state folder at once, or a file at a time as `rm -r` does."""
        folder = self._node.state
        with self.during("folder deleted"), suppress(FileNotFoundError):
            if self._rng.random() < 0.5:
                folder = folder.rename(folder.with_name(f"old-{self._rng.random()}"))
            shutil.rmtree(folder, ignore_errors=True)
            self._tally.count("records", "state folder deleted")

    def _delete_lock(self):
        for _ in range(20):
            with suppress(FileNotFoundError):
                (self._node.state / "lock").unlink()
                self._tally.count("records", "lock deleted")
            time.sleep(self._rng.uniform(0, 0.05))
