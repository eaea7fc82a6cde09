"""A Compose project on the private Docker daemon."""

import json

from rig.driver import uuid
from rig.runtimes import CARDS

INDICES = {uuid(index): index for index in range(CARDS)}


def reserving(**device):
    request = {"driver": "nvidia", "capabilities": ["gpu"], **device}
    return {"deploy": {"resources": {"reservations": {"devices": [request]}}}}


def asking(**options):
    return {"environment": {f"GPUWRAP_{k.upper()}": str(value) for k, value in options.items()}}


def variables(inspection):
    return dict(entry.partition("=")[::2] for entry in inspection["Config"]["Env"])


def attached(inspection):
    """The indices of the cards that the daemon was told to attach, by any route."""
    host = inspection["HostConfig"]
    requests = host["DeviceRequests"] or []
    assert not any(each["Count"] for each in requests), requests
    names = [name.rpartition("=")[2] for each in requests for name in each["DeviceIDs"]]
    if host["Runtime"] == "nvidia":
        names = variables(inspection)["NVIDIA_VISIBLE_DEVICES"].split(",")
    assert ",".join(names) == variables(inspection).get("GPUWRAP_GRANTED", "")
    return [INDICES[name] for name in names]


class Project:
    def __init__(self, machine, docker, name="lab"):
        self._machine, self._docker, self.name = machine, docker, name
        self.file = machine.folder / name / "compose.yaml"
        self.file.parent.mkdir()
        self.words = ["docker", "compose", "-f", self.file]

    def write(self, **services):
        common = {
            "image": self._docker.image,
            "network_mode": "none",
            "command": "sleep 600",
            "stop_signal": "SIGKILL",
        }
        self.file.write_text(json.dumps({"services": {n: common | s for n, s in services.items()}}))
        return self

    def up(self, *words, options=()):
        result = self._machine.run(*options, *self.words, "up", "-d", *words)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def bare(self, *words):
        """Run Compose without gpuwrap."""
        result = self._machine.command([*self.words, *words])
        assert result.returncode == 0, result.stderr

    def containers(self, *options):
        label = f"--filter=label=com.docker.compose.project={self.name}"
        ids = self._docker("ps", "-q", label, *options).split()
        found = json.loads(self._docker("inspect", *ids)) if ids else []
        return {each["Name"].removeprefix(f"/{self.name}-"): each for each in found}

    def cards(self, *options):
        return {name: attached(each) for name, each in self.containers(*options).items()}

    def ids(self):
        return {name: each["Id"] for name, each in self.containers().items()}
