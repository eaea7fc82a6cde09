"""The node under test. It is made inside the soak's own PID and mount namespaces."""

import ctypes
import os
import shutil
import subprocess
import uuid as uuids
from contextlib import contextmanager, suppress

from rig import driver, loads, public, runtimes
from rig.processes import Running, eventually

from soak import programs
from soak.forker import Forker
from soak.plan import CARDS, IN_DOCKER_GROUP, OTHER_USERS

UUIDS = [driver.uuid(index) for index in range(CARDS)]
INSIDE, BOX = "/shared", "box"
BOOT_ID = "/proc/sys/kernel/random/boot_id"


class Node:
    def __init__(self, folder, kinds, sabotage="", card_milliseconds=0):
        """`sabotage` is Python code that each call of gpuwrap runs first, to break a safeguard."""
        self.folder = folder
        self.disk, self.shared = self._new("disk"), self._new("shared")
        self.mount = f"{self.shared}:{INSIDE}"
        self.work = self._new("work")
        self.work.chmod(0o1777)
        self._homes = self._new("homes")
        for uid in IN_DOCKER_GROUP, *OTHER_USERS:
            os.chown(self._new(f"homes/{uid}"), uid, uid)
        self.state = self.disk / "state"
        self.driver_is_stuck = folder / "stuck"
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", self.disk], check=True)
        self._inner_pid = _start_inner_namespace()
        self._boot_id = folder / "boot_id"
        shutil.copy(BOOT_ID, self._boot_id)
        for inside in [], ["nsenter", f"--target={self._inner_pid}", "--mount", "--pid"]:
            subprocess.run([*inside, "mount", "--bind", self._boot_id, BOOT_ID], check=True)

        self.tracer = programs.build("tracer", folder)
        programs.build("workload", self.shared)
        library, cards = driver.build(self._new("build")), list(map(driver.card, range(CARDS)))
        facts = {"stuck_while": self.driver_is_stuck, "cost": card_milliseconds * 1000 or None}
        driver.install(library, folder / "driver", cards, **facts)
        (self.shared / "loads").hardlink_to(loads.Load(folder / "driver").folder / "loads")

        main = f"{sabotage}\nimport sys, gpuwrap.cli; sys.exit(gpuwrap.cli.main())"
        self.gpuwrap = [public.PYTHON, *(["-c", main] if sabotage else ["-m", "gpuwrap"])]
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(public.copy_packages(self._new("packages"))),
            "LD_LIBRARY_PATH": str(folder / "driver"),
            "GPUWRAP_STATE_DIR": str(self.state),
            "DOCKER_HOST": f"unix://{folder}/absent",  # Until the soak has started its own.
        }

        names, root = {kind.split()[0] for kind in kinds}, runtimes.make_root(self._new("root"))
        self.oci_runtimes = {
            runtime.name: runtime(self._new(runtime.name), root)
            for runtime in (runtimes.Docker, runtimes.Podman)
            if runtime.name in names
        }
        self.docker = self.oci_runtimes.get("docker")
        self.apptainer = runtimes.Apptainer("apptainer", root) if "apptainer" in names else None
        self._docker_group = self.docker.socket.stat().st_gid if self.docker else 0
        for runtime in self.oci_runtimes.values():
            self.environment |= runtime.environment
        self._has_box = "docker exec" in kinds
        self.start_box()
        self.shims = folder / "shims"
        if any(kind.endswith("shim") for kind in kinds):
            self.ask("shim", self.shims)
        self.forker = Forker(public.PYTHON, self.environment, self.work, sabotage)

    def start_box(self):
        """Start the container that `docker exec` enters. It has every card, and no lease."""
        if self._has_box:
            self.docker("rm", "-f", BOX)
            launch = self.docker.launch("-d", f"--name={BOX}", "--gpus=all", "-v", self.mount)
            self.docker(*launch[1:], "sleep", "999999")

    def start(
        self,
        words,
        uid=0,
        *,
        program=None,
        variables=(),
        in_inner_namespace=False,
        traced=False,
        **options,
    ):
        """Start `gpuwrap WORDS`, or `PROGRAM WORDS`."""
        words, environment = [*(program or self.gpuwrap), *words], self._variables(uid, variables)
        if uid:
            groups = f"--groups={self._group(uid)}"
            words = ["setpriv", f"--reuid={uid}", f"--regid={uid}", groups, *words]
        if in_inner_namespace:
            words = ["nsenter", f"--target={self._inner_pid}", "--mount", *words]
        if traced:
            words = [*programs.WAIT_FOR_TRACER, *words]
        with _children_in(self._inner_pid if in_inner_namespace else "self"):
            return Running(words, env=environment, cwd=self.work, **options)

    def fork(self, words, uid, variables, stderr):
        """Like `start`, without the cost of Python's start and gpuwrap's imports."""
        return self.forker.start(
            words, uid, self._group(uid), self._variables(uid, variables), stderr
        )

    def ask(self, *words, **options):
        """Run `gpuwrap WORDS`, and return its stdout and stderr together."""
        return self.start(words, stderr=subprocess.STDOUT, **options).communicate()[0].decode()

    def log(self, number):
        """The log of a detached job."""
        return self.work / f"{number}.log"

    def change_boot_id(self):
        self._boot_id.write_text(f"{uuids.uuid4()}\n")
        for volatile in "podman/tmp", "podman/run":  # Podman insists that a reboot empties these.
            shutil.rmtree(self.folder / volatile, ignore_errors=True)

    def close(self):
        for runtime in self.oci_runtimes.values():
            runtime.clear()
        if self.docker:
            self.docker.stop()

    def _group(self, uid):
        return self._docker_group if uid == IN_DOCKER_GROUP else uid

    def _variables(self, uid, more):
        return (
            self.environment | ({"HOME": str(self._homes / str(uid))} if uid else {}) | dict(more)
        )

    def _new(self, name):
        (self.folder / name).mkdir()
        return self.folder / name


def find_job(state, name, kinds=("wait", "lease")):
    """The id of the waiter or lease that has this `--name`, or None."""
    with suppress(FileNotFoundError):  # The whole folder may go.
        for record in (each for kind in kinds for each in state.glob(f"*.{kind}")):
            with suppress(FileNotFoundError):
                if name.encode() in record.read_bytes():
                    return record.stem
    return None


def _start_inner_namespace():
    """Start a PID namespace inside the soak's, with its own /proc. Return the PID of its init."""
    init = ["sh", "-c", "echo ready; sleep infinity; exit"]
    unshare = Running(["unshare", "--pid", "--fork", "--mount-proc", *init])
    unshare.line()
    found = ["pgrep", "--parent", str(unshare.pid)]
    return int(eventually(lambda: subprocess.run(found, capture_output=True, check=False).stdout))


@contextmanager
def _children_in(pid):
    """Start this thread's children in the PID namespace of `pid`.

    `nsenter --pid` would fork, and the soak's signals would then reach nsenter and not the job.
    """

    def enter(entry):
        with open(f"/proc/{entry}/ns/pid") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    enter(pid)
    try:
        yield
    finally:
        enter("self")
