"""`podman exec`."""

from gpuwrap.runtimes import Command
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.gpu_flags import TOOLKIT_LISTS
from gpuwrap.runtimes.oci.exec import ExecLaunch
from gpuwrap.runtimes.podman import settings
from gpuwrap.runtimes.podman.launch import PodmanLaunch
from gpuwrap.runtimes.podman.tracker import PodmanTracker


class PodmanExec(ExecLaunch):
    def tracker(self) -> PodmanTracker:
        command = self.command
        settings.require_local(command.path, command.options, command.environment)
        return PodmanTracker(command.client(self.options))

    def launch_of(self, found: Inspection) -> PodmanLaunch:
        """Podman shows CDI names only in the line that made the container, if a line did."""
        runtime, environment = self.command.runtime, self.command.environment
        host, made_by = found["HostConfig"], found["Config"].get("CreateCommand") or []
        options = [f"--device={each['PathOnHost']}" for each in host.get("Devices") or []]
        options += [f"--volume={each}" for each in host.get("Binds") or []]
        options += ["--privileged"] * bool(host.get("Privileged"))
        if {"create", "run"} & set(made_by):
            line = runtime.read([self.command.words[0], *made_by[1:]], environment)
            typed = PodmanLaunch(line).options
            options += [f"--{e.name}={e.value}" for e in typed if e.name in ("device", "gpus")]
        if settings.default_vendor(self.command):
            lists = (e for e in found["Config"]["Env"] if e.partition("=")[0] in TOOLKIT_LISTS)
            options += [f"--env={entry}" for entry in lists]
        words = [self.command.words[0], "run", *options, "IMAGE"]
        return PodmanLaunch(Command(runtime, words, environment).follow(runtime.menu))
