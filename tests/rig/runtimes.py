"""Private instances of the real runtimes, each in a temporary folder of its own."""

import json
import os
import re
import shutil
import stat
import subprocess
import tarfile

from rig import driver, require
from rig.processes import PATIENCE, eventually, is_root

IMAGE = "localhost/gpuwrap-test"
CARDS = 4


def make_root(folder):
    """The smallest root folder that all three runtimes accept."""
    busybox = shutil.which("busybox")
    static = busybox and subprocess.run(["ldd", busybox], capture_output=True, check=False)
    require(static and static.returncode != 0, "the test image needs a static busybox")
    for name in "bin", "dev", "etc", "proc", "shared", "sys", "tmp", "usr/bin", "var/tmp":
        (folder / name).mkdir(parents=True)
    shutil.copy(busybox, folder / "bin/busybox")
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {
        "busybox"
    }:
        (folder / "bin" / applet).symlink_to("busybox")
    (folder / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    (folder / "etc/group").write_text("root:x:0:\n")
    return folder


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class OciRuntime:
    """Docker or Podman."""

    image = IMAGE
    _prefix = ()

    def __call__(self, *words, check=True):
        """Use the runtime directly, without gpuwrap."""
        result = subprocess.run(
            [*self._prefix, self.name, *map(str, words)],
            env={"PATH": os.environ["PATH"], **self.environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout.strip()

    def launch(self, *options):
        """The words of a launch, up to and including the image."""
        return [self.name, "run", "--network=none", *options, self.image]

    def gpu_launch(self, shared):
        return self.launch("--rm", "-i", "--gpus", "all", "-v", f"{shared}:/shared")

    def inspect(self, name):
        return json.loads(self("container", "inspect", name))[0]

    def is_running(self, name):
        return self.inspect(name)["State"]["Running"]

    def containers(self):
        return self("ps", "--all", "--quiet").split()

    def clear(self):
        if containers := self.containers():
            at_once = ["--time=0", "--depend"] if self.name == "podman" else []
            self("rm", "--force", *at_once, *containers, check=False)

    def _import(self, root, folder):
        with tarfile.open(folder / "image.tar", "w") as archive:
            archive.add(root, ".")
        # CUDA's images set the first, and some careless images set the second.
        settings = "ENV NVIDIA_VISIBLE_DEVICES=all", "ENV CUDA_VISIBLE_DEVICES=7"
        self("import", *(f"--change={each}" for each in settings), folder / "image.tar", IMAGE)


class Docker(OciRuntime):
    """The first Docker on PATH, which must be a current one. `.ci/docker` installs that."""

    name = "docker"
    _data = None

    def __init__(self, folder, root):
        path = self._search_path()
        require(is_root(), "a private Docker daemon needs root")
        self.socket = folder / "sock"
        self.environment = {"DOCKER_HOST": f"unix://{self.socket}"}
        self._folder = folder
        self._path = f"{folder}/bin:{path}"
        settings = {**self._add_stand_ins(folder), **self._settings(folder)}
        (folder / "daemon.json").write_text(json.dumps(settings))
        self.start()
        self._import(root, folder)

    def _search_path(self):
        path = os.environ["PATH"] + ":/usr/sbin:/sbin"
        current = all(_major_version(name, path) >= 28 for name in ("docker", "dockerd"))
        require(current, "Docker 28 or newer is not first on PATH; see .ci/docker")
        return path

    def _add_stand_ins(self, folder):
        """Add a hook and a runtime that attach nothing, and return the daemon's settings for them.

        They serve any cards that a test describes. `rig.hosts` has daemons with the real toolkit.
        """
        # With a hook of this name the daemon accepts --gpus, and sets NVIDIA_VISIBLE_DEVICES.
        script(folder / "bin/nvidia-container-runtime-hook", "cat >/dev/null")
        return {"runtimes": {"nvidia": {"path": shutil.which("runc", path=self._path)}}}

    def _settings(self, folder):
        _write_cdi_spec(folder)
        return {"cdi-spec-dirs": [str(folder / "cdi")], "features": {"cdi": True}}

    def _dockerd(self):
        return ["dockerd"]

    def start(self):
        folder = self._folder
        options = {
            "host": self.environment["DOCKER_HOST"],
            "data-root": self._data or folder / "data",
            "exec-root": folder / "exec",
            "pidfile": folder / "pid",
            "config-file": folder / "daemon.json",
            "bridge": "none",
            **dict.fromkeys(["iptables", "ip6tables", "ip-forward", "ip-masq"], "false"),
        }
        with open(folder / "log", "a") as log:
            self._daemon = subprocess.Popen(
                [*self._dockerd(), *(f"--{name}={value}" for name, value in options.items())],
                env={"PATH": self._path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        eventually(lambda: self._daemon.poll() is not None or self("ps", check=False))
        log = (folder / "log").read_text()
        require(self._daemon.poll() is None, f"dockerd does not start here: {log[-300:]}")

    def send(self, number):
        self._daemon.send_signal(number)

    def stop(self):
        self._daemon.terminate()
        self._daemon.wait(PATIENCE)


class OldDocker(Docker):
    """Debian 12's own client and daemon, which have no CDI."""

    PATH = "/usr/sbin:/usr/bin"

    def _search_path(self):
        old = all(_major_version(name, self.PATH) == 20 for name in ("docker", "dockerd"))
        require(old, f"Docker 20.10 is not in {self.PATH}")
        return self.PATH

    def _settings(self, folder):
        self.environment["PATH"] = self.PATH
        return {}


class DockerWithOwnRun(Docker):
    """A daemon for which /var/run/docker.sock is its own socket, and never the machine's.

    Compose's `use_api_socket` has the daemon mount that path, whatever DOCKER_HOST says.
    """

    def _dockerd(self):
        set_up = 'mount -t tmpfs none /var/run && ln -s "$0" /var/run/docker.sock && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", set_up, self.socket, "dockerd"]


def _major_version(name, path):
    """The program's major version, or 0 if it is absent."""
    if not (program := shutil.which(name, path=path)):
        return 0
    return int(re.search("[0-9]+", subprocess.check_output([program, "--version"], text=True))[0])


class Podman(OciRuntime):
    name = "podman"

    def __init__(self, folder, root):
        version = _major_version("podman", os.environ["PATH"])
        require(version >= 5, "Podman 5, which takes a private CDI folder, is absent")
        require(is_root(), "Podman's stand-in device nodes need root")
        self.environment = {
            "HOME": str(folder),
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
        }
        files = {
            "containers.conf": f"""
                [containers]
                netns = "none"
                default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
                [engine]
                runtime = "runc"
                cgroup_manager = "cgroupfs"
                events_logger = "file"
                lock_type = "file"
                tmp_dir = "{folder}/tmp"
                cdi_spec_dirs = {json.dumps(self._cdi_folders(folder))}
            """,
            "storage.conf": f"""
                [storage]
                driver = "vfs"
                runroot = "{folder}/run"
                graphroot = "{folder}/graph"
            """,
            ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        self._import(root, folder)

    def _cdi_folders(self, folder):
        _write_cdi_spec(folder)
        return [str(folder / "cdi")]


def _write_cdi_spec(folder):
    """Give each card a copy of the null device, so that a container can list the cards it has."""
    devices = []
    for card in map(driver.card, range(CARDS)):
        node = folder / f"nvidia{card['minor']}"
        os.mknod(node, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        edits = {"deviceNodes": [{"path": f"/dev/{node.name}", "hostPath": str(node)}]}
        devices.append({"name": card["uuid"], "containerEdits": edits})
    spec = {"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": devices}
    (folder / "cdi").mkdir()
    (folder / "cdi/nvidia.json").write_text(json.dumps(spec))


class Apptainer:
    """Apptainer or Singularity, running a plain folder."""

    def __init__(self, name, root):
        require(shutil.which(name), f"{name} is absent")
        self.name = name
        self.image = str(root)
        self.environment = {}
        trial = subprocess.run([*self.launch(), "true"], capture_output=True, check=False)
        require(trial.returncode == 0, f"{name} cannot run a container here: {trial.stderr}")

    def launch(self, *options, verb="exec"):
        return [self.name, "--silent", verb, "--userns", *options, self.image]

    def gpu_launch(self, shared):
        return self.launch("--nv", "-B", f"{shared}:/shared")
