"""The node under test. It is made inside the soak's own PID and mount namespaces."""

import ctypes
import os
import shutil
import subprocess
import uuid as uuids
from contextlib import contextmanager

from rig import driver, public, runtimes
from rig.processes import Running, eventually

from soak import programs
from soak.plan import CARDS, IN_DOCKER_GROUP

UUIDS = [driver.uuid(index) for index in range(CARDS)]
BOOT_ID = "/proc/sys/kernel/random/boot_id"


class Node:
    def __init__(self, folder, kinds, sabotage=""):
        """`sabotage` is Python that each call of gpuwrap runs first."""
        self.folder = folder
        self.disk, self.shared = self._new("disk"), self._new("shared")
        self.state = self.disk / "state"
        self.driver_is_stuck = folder / "stuck"
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", self.disk], check=True)
        self._guest = _start_guest()
        self._boot_id = folder / "boot_id"
        shutil.copy(BOOT_ID, self._boot_id)
        for inside in [], ["nsenter", f"--target={self._guest}", "--mount", "--pid"]:
            subprocess.run([*inside, "mount", "--bind", self._boot_id, BOOT_ID], check=True)

        self.stepper = programs.build("stepper", folder)
        programs.build("witness", self.shared)
        for uuid in UUIDS:
            (self.shared / uuid).touch()
            (self.shared / uuid).chmod(0o666)
        library, cards = driver.build(self._new("build")), list(map(driver.card, range(CARDS)))
        driver.install(library, folder / "driver", cards, stuck_while=self.driver_is_stuck)

        main = f"{sabotage}\nimport runpy; runpy.run_module('gpuwrap', run_name='__main__')"
        self.gpuwrap = [public.PYTHON, *(["-c", main] if sabotage else ["-m", "gpuwrap"])]
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(public.copy_packages(self._new("packages"))),
            "LD_LIBRARY_PATH": str(folder / "driver"),
            "GPUWRAP_STATE_DIR": str(self.state),
        }

        names, root = {kind.split()[0] for kind in kinds}, runtimes.make_root(self._new("root"))
        self.engines = {
            engine.name: engine(self._new(engine.name), root)
            for engine in (runtimes.Docker, runtimes.Podman)
            if engine.name in names
        }
        self.docker = self.engines.get("docker")
        self.apptainer = runtimes.Apptainer("apptainer", root) if "apptainer" in names else None
        self._docker_group = self.docker.socket.stat().st_gid if self.docker else 0
        for engine in self.engines.values():
            self.environment |= engine.environment

    def start(self, words, uid=0, *, variables=(), is_guest=False, gated=False, **options):
        """Start `gpuwrap WORDS`."""
        words, environment = [*self.gpuwrap, *words], self.environment | dict(variables)
        if uid:
            groups = f"--groups={self._docker_group if uid == IN_DOCKER_GROUP else uid}"
            words = ["setpriv", f"--reuid={uid}", f"--regid={uid}", groups, *words]
            environment["HOME"] = str(self.disk)
        if is_guest:
            words = ["nsenter", f"--target={self._guest}", "--mount", *words]
        if gated:
            words = [*programs.GATE, *words]
        with _children_in(self._guest if is_guest else "self"):
            return Running(words, env=environment, cwd="/", **options)

    def ask(self, *words):
        """Run `gpuwrap WORDS` as root, and return all that it says."""
        return self.start(words, stderr=subprocess.STDOUT).communicate()[0].decode()

    def change_boot_id(self):
        self._boot_id.write_text(f"{uuids.uuid4()}\n")
        for volatile in "podman/tmp", "podman/run":  # Podman insists that a reboot empties these.
            shutil.rmtree(self.folder / volatile, ignore_errors=True)

    def close(self):
        for engine in self.engines.values():
            engine.clear()
        if self.docker:
            self.docker.stop()

    def _new(self, name):
        (self.folder / name).mkdir()
        return self.folder / name


def _start_guest():
    """The PID of a process in a PID namespace below ours, with a /proc of its own."""
    init = ["sh", "-c", "echo ready; sleep infinity; exit"]
    unshare = Running(["unshare", "--pid", "--fork", "--mount-proc", *init])
    unshare.line()
    found = ["pgrep", "--parent", str(unshare.pid)]
    return int(eventually(lambda: subprocess.run(found, capture_output=True, check=False).stdout))


@contextmanager
def _children_in(pid):
    """Choose the PID namespace of this thread's children, so that no wrapper stands between."""

    def enter(entry):
        with open(f"/proc/{entry}/ns/pid") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    enter(pid)
    try:
        yield
    finally:
        enter("self")
