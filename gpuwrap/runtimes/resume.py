"""Subcommands that start existing containers, some of which gpuwrap may once have given cards."""

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.containers.engine import Inspection, labels, name_of
from gpuwrap.containers.model import LABEL
from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option
from gpuwrap.runtimes import Command, tables
from gpuwrap.runtimes.oci import client_for

_GRAMMARS = {
    "start": tables.START,
    "restart": tables.RESTART,
    "restore": tables.RESTORE,
    "clone": tables.CLONE,
    "pod start": tables.POD_START,
    "pod restart": tables.POD_START,
    "pod clone": tables.POD_CLONE,
}
_SELECTORS = "all", "cidfile", "filter", "latest", "pod-id-file", "running"


class Resumption:
    """One such command, as its runtime reads it."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.verb = command.name.partition(" ")[2].removeprefix("container ")
        self.options, self.names = _split(command, _GRAMMARS[self.verb])
        self._client = client_for(command, self.options)

    def refuse_ours(self) -> None:
        if flags.values(self.options, "import"):
            raise Refusal(
                f"`{self.command.name} --import` may run a container on GPUs that it does not hold",
                "If it uses no GPU, run Podman without gpuwrap.",
            )
        if ours := [each for each in self._started() if self._is_ours(each)]:
            raise Refusal(
                f"`{self.command.name}` would run {quoted(name_of(ours[0]))} on the GPUs that"
                " gpuwrap once gave it, which may be another job's by then",
                "Remove the container, and launch it again with `run`.",
            )

    def _started(self) -> list[Inspection]:
        """The containers that the command may start. Of any that are missing, it will tell."""
        client, names = self._client, self.names
        if flags.switched_on(self.options, "help"):
            return []
        if self.verb.endswith("clone"):
            runs = any(flags.switched_on(self.options, name) for name in ("run", "start"))
            names = names[:1] if runs else []
        if flags.values(self.options, *_SELECTORS):
            names = client.ask("ps", "--all", "--quiet", f"--filter=label={LABEL}")[1].split()
        elif self.verb.startswith("pod "):
            pods = client.inspect("pod", *names)
            names = [each["Id"] for pod in pods for each in pod.get("Containers") or []]
        return client.inspect("container", *names)

    def _is_ours(self, found: Inspection) -> bool:
        """A label that came with the image, by `commit`, says nothing about this container."""
        mark = labels(found).get(LABEL)
        return bool(mark) and self._client.image_labels(found["Image"]).get(LABEL) != mark


def check(command: Command) -> None:
    Resumption(command).refuse_ours()


def _split(command: Command, grammar: Grammar) -> tuple[list[Option], list[str]]:
    """The options and the names, which these subcommands take in any order."""
    options: list[Option] = []
    names: list[str] = []
    rest = command.rest
    while rest and rest[0] != "--":
        found, rest = grammar.scan(rest, command.name)
        options += found
        if rest and rest[0] != "--":
            names.append(rest[0])
            rest = rest[1:]
    return options, [*names, *rest[1:]]
