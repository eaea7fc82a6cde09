"""The node under test. It is made inside the soak's own PID and mount namespaces."""

import ctypes
import os
import shutil
import subprocess
import uuid as uuids
from contextlib import contextmanager, suppress

from rig import driver, public, runtimes
from rig.processes import Running, eventually

from soak import programs
from soak.forker import Forker
from soak.plan import CARDS, IN_DOCKER_GROUP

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
        for uuid in UUIDS:
            (self.shared / uuid).touch()
            (self.shared / uuid).chmod(0o666)
        library, cards = driver.build(self._new("build")), list(map(driver.card, range(CARDS)))
        facts = {"stuck_while": self.driver_is_stuck, "cost": card_milliseconds * 1000 or None}
        driver.install(library, folder / "driver", cards, **facts)

        main = f"{sabotage}\nimport sys, gpuwrap.cli; sys.exit(gpuwrap.cli.main())"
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
        self.forker = Forker(public.PYTHON, self.environment, self.work, sabotage)

    def start_box(self):
        """Start the container that `docker exec` enters. It has every card, and no lease."""
        if self._has_box:
            self.docker("rm", "-f", BOX)
            launch = self.docker.launch("-d", f"--name={BOX}", "--gpus=all", "-v", self.mount)
            self.docker(*launch[1:], "sleep", "999999")

    def start(
        self, words, uid=0, *, variables=(), in_inner_namespace=False, traced=False, **options
    ):
        """Start `gpuwrap WORDS`."""
        words, environment = [*self.gpuwrap, *words], self._variables(uid, variables)
        if uid:
            groups = f"--groups={self._docker_group if uid == IN_DOCKER_GROUP else uid}"
            words = ["setpriv", f"--reuid={uid}", f"--regid={uid}", groups, *words]
        if in_inner_namespace:
            words = ["nsenter", f"--target={self._inner_pid}", "--mount", *words]
        if traced:
            words = [*programs.WAIT_FOR_TRACER, *words]
        with _children_in(self._inner_pid if in_inner_namespace else "self"):
            return Running(words, env=environment, cwd=self.work, **options)

    def fork(self, words, uid, variables, stderr):
        """Like `start`, without the cost of Python's start and gpuwrap's imports."""
        return self.forker.start(words, uid, self._variables(uid, variables), stderr)

    def ask(self, *words, **options):
        """Run `gpuwrap WORDS`, and return its stdout and stderr together."""
        return self.start(words, stderr=subprocess.STDOUT, **options).communicate()[0].decode()

    def launch(self, runtime):
        """The words of a launch up to its command, and where that finds the `shared` folder."""
        name, *flags = runtime.split()
        if name == "exec":
            return [*flags, "exec"], self.shared
        if flags == ["exec"]:
            return ["docker", "exec", BOX], INSIDE
        if flags == ["API"]:  # By its path, the client goes past the shims to the private socket.
            _, *line = self.docker.launch("--rm", "--gpus=all", "-v", self.mount)
            return ["pipeline", "env", shutil.which("docker"), *line], INSIDE
        if flags == ["--restart"]:
            return self.docker.launch("-d", "--restart=on-failure:1", "-v", self.mount), INSIDE
        if name == "apptainer":
            return self.apptainer.launch("--nv", "--no-home", "--pwd=/", "-B", self.mount), INSIDE
        return self.oci_runtimes[name].launch("--rm", *flags, "-v", self.mount), INSIDE

    def change_boot_id(self):
        self._boot_id.write_text(f"{uuids.uuid4()}\n")
        for volatile in "podman/tmp", "podman/run":  # Podman insists that a reboot empties these.
            shutil.rmtree(self.folder / volatile, ignore_errors=True)

    def close(self):
        for runtime in self.oci_runtimes.values():
            runtime.clear()
        if self.docker:
            self.docker.stop()

    def _variables(self, uid, more):
        return self.environment | ({"HOME": str(self.disk)} if uid else {}) | dict(more)

    def _new(self, name):
        (self.folder / name).mkdir()
        return self.folder / name


def find_waiter(state, name):
    """The id of the waiter that has this `--name`, or None."""
    with suppress(FileNotFoundError):  # The whole folder may go.
        for record in state.glob("*.wait"):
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
