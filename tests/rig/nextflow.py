"""Pipelines for launcher.groovy, which stands in for `nextflow`, and an image for their tasks."""

import os
import re
import shlex
import shutil
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

from rig import require
from rig.processes import eventually
from rig.runtimes import script

IMAGE = "localhost/gpuwrap-test-bash"

REPORT = "env > seen.draft; mv seen.draft seen"
HOLD = f"{REPORT}; until [ -e release ]; do sleep 0.1; done"


def install(folder):
    """Write a `nextflow` into the folder."""
    groovy, java = shutil.which("groovy"), shutil.which("java")
    require(groovy and java, "evaluating a Nextflow config needs Groovy")
    launcher = Path(__file__).with_name("launcher.groovy")
    home = os.environ.get("JAVA_HOME") or Path(java).resolve().parent.parent
    options = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"
    words = ["env", f"JAVA_HOME={home}", f"JAVA_OPTS={options}", groovy, str(launcher)]
    script(folder / "nextflow", f'exec {shlex.join(words)} "$@"')
    return folder


def add_bash(root, folder):
    """A copy of a root folder with the /bin/bash that Nextflow requires, and a tar of it."""
    copy = shutil.copytree(root, folder / "root", symlinks=True)
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    for path in "/bin/bash", *libraries:
        (copy / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy / path[1:])
    with tarfile.open(folder / "root.tar", "w") as archive:
        archive.add(copy, ".")
    return copy


def site_config(runtime, root):
    """Use a runtime as nf-core's profiles do, with the GPU flag on every task."""
    if runtime.name in ("docker", "podman"):
        if not runtime("images", "--quiet", IMAGE):
            runtime("import", "--change=ENV NVIDIA_VISIBLE_DEVICES=all", f"{root}.tar", IMAGE)
        image, options = IMAGE, "--network=none -u $(id -u):4321"
        options += " --gpus all" if runtime.name == "docker" else ""
    else:
        image, options = root, "--userns --nv"
    return f"""
        process.container = '{image}'
        {runtime.name}.enabled = true
        {runtime.name}.runOptions = '{options}'
    """


class Pipeline:
    """A project in the launch folder. Each process runs one task for each of its inputs."""

    def __init__(self, machine):
        self.machine = machine
        self.folder = machine.folder
        self.config = ""
        self._processes = {}

    def process(self, name, *directives, script=REPORT, tasks=1):
        self._processes[name] = "\n".join(directives), script, tasks

    @property
    def names(self):
        return list(self._processes)

    def write(self):
        """Return the words that run it."""
        text, calls = "", ""
        for name, (directives, body, tasks) in self._processes.items():
            text += f"process {name} {{\n{directives}\ninput:\nval item\n"
            text += f"script:\n'''\n{body}\n'''\n}}\n"
            calls += f"{name}(channel.of({', '.join(map(str, range(tasks)))}))\n"
        (self.folder / "main.nf").write_text(f"{text}workflow {{\n{calls}}}\n")
        (self.folder / "nextflow.config").write_text(self.config)
        return ["nextflow", "run", "main.nf"]

    def run(self, *options, status=0, **more):
        """Run it behind the prefix, and return what reached the terminal's stderr."""
        result = self.machine.run(*options, "pipeline", *self.write(), cwd=self.folder, **more)
        assert result.returncode == status, result.stderr
        return result.stderr

    def start(self, *options, **more):
        return self.machine.start(*options, "pipeline", *self.write(), **more)

    def work(self, name, index=1):
        return self.folder / "work" / f"{name}-{index}"

    def has_run(self, name, index=1):
        return (self.work(name, index) / "seen").exists()

    def seen(self, name, index=1):
        """The variables that a task had, once it has started."""
        eventually(lambda: self.has_run(name, index))
        lines = (self.work(name, index) / "seen").read_text().splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    def cards(self, name, index=1):
        return set(filter(None, self.seen(name, index)["GPUWRAP_GRANTED"].split(",")))

    def release(self, name, index=1):
        (self.work(name, index) / "release").touch()

    def processes(self, name):
        """Those that are alive in a task's work folder."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (entry / "cwd").readlink() == self.work(name):
                    found.append(int(entry.name))
        return found
