"""One test's own node: its cards, its state folder and its processes."""

import fcntl
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from rig import driver
from rig.loads import Load
from rig.processes import PATIENCE, Running, eventually, kill, state, stop

GPUWRAP = str(Path(sys.executable).with_name("gpuwrap"))
KEEPER = "gpuwrap-keeper"
SAMPLER = "gpuwrap-sampler"
STANDBY = "gpuwrap-standby"
"""A helper process of the first release in test_upgrade.py."""
HOLD = ["sh", "-c", 'echo "$GPUWRAP_GRANTED"; read line; exit 0']
"""A job that prints its cards, then runs until its input ends."""
SHOW = ["sh", "-c", 'echo "$GPUWRAP_GRANTED"']


def job_files(state_folder):
    """The names in a state folder, apart from the files that outlast every job."""
    names = os.listdir(state_folder) if state_folder.exists() else []
    lasting = r"lock|history.*|(ties|estimates|standings)\.json|.*\.(cards|trial|use|sampler)"
    return [name for name in names if not re.fullmatch(lasting, name)]


def set_constants(machine, module, **values):
    """Have the machine's later calls use these values for constants of one of gpuwrap's modules.

    A name that the module lacks is an error, or a test would go on passing after a rename.
    """
    lines = [f"import gpuwrap.cli, {module}"]
    for name, value in values.items():
        assert hasattr(import_module(module), name), f"{module} has no {name}"
        lines.append(f"{module}.{name} = {value!r}")
    lines.append("raise SystemExit(gpuwrap.cli.main())")
    machine.program = [sys.executable, "-c", "; ".join(lines)]


def set_intervals(machine, **seconds):
    set_constants(machine, "gpuwrap.settings.intervals", **seconds)


class Machine:
    def __init__(self, folder, library):
        self.folder = folder
        self.state = folder / "state"
        self.program = [GPUWRAP]
        self.prefix = []
        """A command put before the program, such as `unshare`. It always runs as root."""
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "GPUWRAP_STATE_DIR": str(self.state),
        }
        self._library = library
        self._started = []

    def cards(self, cards, library=None, **facts):
        """Install the stand-in driver, with a number of healthy cards or a list of cards."""
        cards = list(map(driver.card, range(cards))) if isinstance(cards, int) else cards
        folder = self.folder / ("other-driver" if library else "driver")
        driver.install(library or self._library(), folder, cards, **facts)
        self.environment["LD_LIBRARY_PATH"] = str(folder)

    @property
    def load(self):
        """Jobs that really use the stand-in's cards. See `rig.loads`."""
        return Load(self.folder / "driver")

    def command(self, words, env=None, **options):
        """Run any command on this node to its end. A variable given as None is unset."""
        options = {"text": True, "cwd": self.folder, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        words = [word if isinstance(word, bytes) else str(word) for word in words]
        return subprocess.run(
            words, env=self._env(env), capture_output=True, timeout=PATIENCE, check=False, **options
        )

    def spawn(self, words, env=None, **options):
        self._started.append(Running(words, env=self._env(env), cwd=self.folder, **options))
        return self._started[-1]

    def run(self, *words, **options):
        """Run `gpuwrap WORDS` to its end. `start` runs it in the background."""
        return self.command([*self._gpuwrap(options), *words], **options)

    def start(self, *words, **options):
        return self.spawn([*self._gpuwrap(options), *words], **options)

    def output(self, *words, **options):
        result = self.run(*words, **options)
        assert result.returncode == 0, result.stderr or result.stdout
        return result.stdout.strip()

    def variables(self, *words, **options):
        """The environment of `gpuwrap WORDS env`."""
        lines = self.output(*words, "env", **options).splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    def refusal(self, *words, status=125, **options):
        """The one message with which gpuwrap refuses a command."""
        result = self.run(*words, **options)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert result.stderr.startswith("gpuwrap: "), result.stderr
        assert "\ngpuwrap: " not in result.stderr and "Traceback" not in result.stderr
        return result.stderr

    def hold(self, *options, **more):
        """Start a job on the host, and return once it has its cards."""
        holder = self.start(*options, "exec", *HOLD, **more)
        holder.granted = holder.line()
        return holder

    def queue(self, *options, **more):
        """Start a job on the host, and return once it is in the queue."""
        return self.start(*options, "exec", *HOLD, **more).queued()

    def is_free(self, *options, **more):
        result = self.run("--no-wait", *options, "exec", "true", **more)
        assert result.returncode in (0, 75), result.stderr
        return result.returncode == 0

    def status(self, **options):
        return json.loads(self.output("status", "--json", **options))

    def waiters(self, **options):
        """The launches that `status` shows as waiting, in the queue's order."""
        return self.status(**options)["queue"]

    def still_waits(self, *launches):
        """Whether `status` shows each launch in the queue, and not as about to get its cards."""
        blocked = {each["pid"] for each in self.waiters() if each["cause"] != "starting"}
        return all(launch.pid in blocked for launch in launches)

    def leases(self):
        found = {}
        for path in self.state.glob("*.lease"):
            with suppress(FileNotFoundError):
                found[path] = json.loads(path.read_text())
        return found

    def edit_lease(self, change):
        ((path, lease),) = self.leases().items()
        change(lease)
        path.write_text(json.dumps(lease))

    def is_clean(self):
        return not job_files(self.state)

    def processes(self):
        """The name of each living process on this node, by its PID."""
        variable = f"GPUWRAP_STATE_DIR={self.state}\0".encode()
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if variable in (process / "environ").read_bytes():
                    found[int(process.name)] = (process / "comm").read_text().removesuffix("\n")
        return {pid: name for pid, name in found.items() if state(pid) != "Z"}

    def keepers(self, name=KEEPER):
        """The keepers, or the helpers of another name, that this test's calls have left."""
        return [pid for pid, found in self.processes().items() if found == name]

    def keeper(self):
        return eventually(lambda: len(found := self.keepers()) == 1 and found[0])

    def stop(self, pid):
        """Stop a launch or a keeper, but not while it has the lock: that would hold up the node."""
        with self.locked():
            stop(pid)

    @contextmanager
    def locked(self):
        with (self.state / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def close(self):
        for process in self._started:
            process.end()
        for name in KEEPER, STANDBY, SAMPLER:  # A keeper could start another sampler.
            for helper in self.keepers(name):
                with suppress(ProcessLookupError):
                    kill(helper)

    def _gpuwrap(self, options):
        if not self.prefix or "user" not in options:
            return [*self.prefix, *self.program]
        ids = f"--reuid={options.pop('user')}", f"--regid={options.pop('group')}"
        return [*self.prefix, "setpriv", *ids, "--clear-groups", *self.program]

    def _env(self, changes):
        merged = {**self.environment, **(changes or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}
