"""`exec` in Docker and Podman: a command in a running container, on some of that one's cards."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes import Command, limits, pass_env
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import CARDS_LABEL, LABEL, Container, labelled_cards
from gpuwrap.runtimes.launch import Box, Invocation, Launch
from gpuwrap.runtimes.oci import exposure, grammars, request
from gpuwrap.runtimes.oci.launch import OciLaunch
from gpuwrap.runtimes.oci.tracker import OciTracker, name_of
from gpuwrap.system import processes


class ExecLaunch(Launch):
    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.options, self.tail = command.scan(grammars.EXEC, command.rest)
        self.payload = flags.operands(self.tail)
        self.only_help = flags.switched_on(self.options, "help")
        if not self.payload[1:] or flags.values(self.options, "latest", "cidfile"):
            raise Refusal(f"`{command.name}` needs a container's name, and then a command")
        self.joins = self.payload[0]
        self.is_attached = not flags.switched_on(self.options, "detach")
        self.needs_terminal = all(
            flags.switched_on(self.options, n) for n in ("interactive", "tty")
        )
        self.variables = request.variables(command, self.options)

    @abstractmethod
    def tracker(self) -> OciTracker: ...

    @abstractmethod
    def launch_of(self, found: Inspection) -> OciLaunch:
        """What bears on GPUs in the `run` that made this container."""

    def box(self) -> Box:
        found, launch = self._found, self.launch_of(self._found)
        is_exposed = any(exposure.by_option(launch.options, each) for each in vendors.possible())
        if LABEL in labels(found) and not self.tracker().inherits_label(found):
            own = tuple(labelled_cards(labels(found).get(CARDS_LABEL, "")))
            # If gpuwrap could not hide the other cards from it, it has told it its own by UUID.
            masks = (entry.partition("=") for entry in found["Config"]["Env"])
            is_exposed |= any(
                own[:1] == (text.split(",")[0],) and name in _MASKS for name, _, text in masks
            )
            return Box(name_of(found), own, is_exposed, labels(found)[LABEL])
        asked = launch.spec
        if asked.request:  # Of `--gpus 2`, Docker makes the first two cards.
            names = asked.request.named or tuple(map(str, range(asked.request.size or 0)))
            return Box(name_of(found), names, is_exposed)
        if asked.nodes and not asked.for_all:
            return Box(name_of(found), asked.nodes.names, is_exposed)
        has_all = asked.has_gpu_flag or is_exposed
        return Box(name_of(found), None if has_all else (), is_exposed)

    def check(self) -> None:
        self.tracker().check()
        self.tracker().commands(self._found)  # Without this list, the command cannot be followed.

    def container(self) -> Container:
        """The id is kept, so that no other container can take the name during a wait."""
        runtime, place, found = self.command.runtime.name, self.tracker().place, self._found
        return Container(
            runtime,
            place,
            id=found["Id"],
            name=name_of(found),
            not_before=processes.ticks_since_boot(),
            is_attached=self.is_attached,
            is_entered=True,
        )

    def warnings(self, grant: GrantedCards) -> Iterator[str]:
        for name in _MASKS & self.variables.keys():
            yield f"{name}={quoted(self.variables[name])} gives way to the GPUs that it is granted"

    def rewrite(self, grant: GrantedCards, patterns: tuple[str, ...]) -> Invocation:
        environment, files = self.command.environment, flags.values(self.options, "env-file")
        variables = grant.masking(same_view=True) | grant.variables()
        variables |= limits.for_share(grant.share, environment, self.variables, files)
        passed = pass_env.passed(environment, patterns, [*self.variables, *variables], files)
        entries = [*passed, *(f"{name}={value}" for name, value in variables.items())]
        added = [word for entry in entries for word in ("-e", entry)]
        tail = [*self.tail[: -len(self.payload)], self._found["Id"], *self.payload[1:]]
        return Invocation([*self.command.words[: -len(self.tail)], *added, *tail], {})

    @cached_property
    def _found(self) -> Inspection:
        found = self.command.client(self.options).inspect("container", self.joins)
        if not (found and found[0]["State"]["Running"]):
            raise Refusal(f"no container named {quoted(self.joins)} is running", "Start it first.")
        return found[0]


_MASKS = {name for vendor in vendors.every() for name in vendor.lists}
