"""The labels by which Compose tells which of its services a container belongs to."""

from collections.abc import Mapping
from typing import NamedTuple

PREFIX = "com.docker.compose."


class Replica(NamedTuple):
    """One container of a service. It stays the same replica when Compose makes it anew."""

    project: str
    service: str
    number: int
    """0 for the container of a `compose run`."""

    def __str__(self) -> str:
        return f"{self.service}-{self.number or 'run'}"

    @property
    def task(self) -> str:
        return f"{self.project}/{self.service}"

    def project_on(self, socket: str) -> str:
        """What tells its project from every other on this machine."""
        return f"{socket} {self.project}"

    def labels(self) -> dict[str, str]:
        own = {"container-number": str(self.number)} if self.number else {"oneoff": "True"}
        own |= {"project": self.project, "service": self.service}
        return {PREFIX + name: value for name, value in own.items()}


def is_hook(labels: Mapping[str, object]) -> bool:
    """Whether Compose runs this container before a service's own, with that one's variables."""
    return f"{PREFIX}hook" in labels


def of(labels: Mapping[str, object]) -> Replica | None:
    """An image that Compose built has only the project's and the service's label."""
    project, service, number, oneoff = (
        str(labels.get(PREFIX + name, ""))
        for name in ("project", "service", "container-number", "oneoff")
    )
    if oneoff == "True":
        return Replica(project, service, 0)
    return Replica(project, service, int(number)) if number.isdecimal() else None
