"""`exec` in Docker and Podman: a command in a running container, on some of that one's cards."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes import env_files, limits, pass_env
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.container import Container
from gpuwrap.runtimes.launch import Box, Invocation, Launch, Rewritten
from gpuwrap.runtimes.line import LineLaunch
from gpuwrap.runtimes.oci import grammars, run_line
from gpuwrap.runtimes.oci.config import Config, read_spec
from gpuwrap.runtimes.oci.inspection import is_monitor, name_of, ownership, variables_of
from gpuwrap.runtimes.oci.tracker import LONG_VARIABLES, OciTracker
from gpuwrap.runtimes.runtime import Command
from gpuwrap.system import processes

_MASKS = {name for vendor in vendors.every() for name in vendor.lists}


class ExecLaunch(Launch[Rewritten]):
    words: list[str]
    """The command that is to run in the container."""
    env_files: Sequence[str] = ()

    @abstractmethod
    def tracker(self) -> OciTracker: ...

    @abstractmethod
    def config_of(self, found: Inspection) -> Config:
        """What bears on GPUs in the settings of an existing container."""

    @abstractmethod
    def apply(self, passed: list[str], variables: dict[str, str]) -> Rewritten:
        """The launch with these variables added. The `passed` ones take the caller's values."""

    def rewrite(
        self, grant: GrantedCards, patterns: tuple[str, ...] = (), cdi: bool = False
    ) -> Rewritten:
        variables = grant.masking(same_view=True) | grant.variables()
        variables |= limits.for_share(
            grant.share,
            self.environment,
            self.variables,
            self.env_files,
            variables_of(self.entered),
        )
        own = [*self.variables, *variables]
        passed = pass_env.passed(self.environment, patterns, own, self.env_files)
        return self.apply(passed, variables)

    def warnings(self, grant: GrantedCards, cdi: bool = False) -> Iterator[str]:
        for name in _MASKS & self.variables.keys():
            yield f"{name}={quoted(self.variables[name])} gives way to the GPUs that it is granted"

    def box(self) -> Box:
        found = self.entered
        name, config = name_of(found), self.config_of(found)
        is_exposed = any(map(config.exposure, vendors.possible()))
        sees_all = bool(config.is_privileged)
        if owned := ownership(found, self.tracker()):
            cards = tuple(owned.cards)
            # If gpuwrap could not hide the other cards from it, its mask has its own by UUID.
            masks = [text for key, text in variables_of(found).items() if key in _MASKS]
            if any(text.split(",")[0] in cards for text in masks):
                is_exposed, sees_all = True, False
            return Box(
                name=name, cards=cards, is_exposed=is_exposed, mark=owned.mark, sees_all=sees_all
            )
        attached = _attached_cards(config, is_exposed)
        sees_all |= attached is None and read_spec(config).has_gpu_flag
        return Box(
            name=name,
            cards=attached,
            is_exposed=is_exposed,
            is_monitor=is_monitor(found),
            sees_all=sees_all,
        )

    def check(self) -> None:
        self.tracker().check()
        self.tracker().commands(self.entered)  # Without this list, the command cannot be followed.

    def container(self) -> Container:
        """The entered container, by its id, so that no other can take the name during a wait."""
        return Container(
            runtime=self.runtime,
            place=self.tracker().place,
            id=self.entered["Id"],
            name=name_of(self.entered),
            not_before=processes.ticks_since_boot(),
            is_attached=self.is_attached,
            is_entered=True,
            has_long_variables=self._has_long_variables(),
        )

    def _has_long_variables(self) -> bool:
        """Whether `ps` may cut them short. The caller's count too, as --pass-env can pass any."""
        if not all(map(os.path.isfile, self.env_files)):  # A pipe cannot be measured.
            return True
        sources = variables_of(self.entered), self.variables, self.environment
        entries = [*self.words, *(entry for each in sources for entry in run_line.pairs(each))]
        size = len(" ".join(entries).encode(errors="replace"))
        return size + sum(map(os.path.getsize, self.env_files)) > LONG_VARIABLES

    @abstractmethod
    def inspect(self, name: str) -> Inspection | None: ...

    @cached_property
    def entered(self) -> Inspection:
        found = self.inspect(self.joins)
        if not (found and found["State"]["Running"]):
            raise Refusal(f"no container named {quoted(self.joins)} is running", "Start it first.")
        return found


class ExecLine(LineLaunch, ExecLaunch[Invocation]):
    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.options, self.tail = command.scan(grammars.EXEC, command.rest)
        self.payload = flags.operands(self.tail)
        self.only_help = flags.switched_on(self.options, "help")
        if self.only_help:
            return
        if not self.payload[1:] or flags.values(self.options, "latest", "cidfile"):
            raise Refusal(f"`{command.name}` needs a container's name, and then a command")
        self.joins, *self.words = self.payload
        self.is_attached = not flags.switched_on(self.options, "detach")
        self.needs_terminal = run_line.needs_terminal(self.options)
        self.env_files = flags.values(self.options, "env-file")
        self.variables = env_files.options(self.env_files, self.environment)
        self.variables |= run_line.read_variables(self.options, self.environment)

    def apply(self, passed: list[str], variables: dict[str, str]) -> Invocation:
        added = run_line.repeated("-e", [*passed, *run_line.pairs(variables)])
        tail = [*self.tail[: -len(self.payload)], self.entered["Id"], *self.words]
        return self.invocation([*self.before_tail(), *added, *tail], {})


def _attached_cards(config: Config, is_exposed: bool) -> tuple[str, ...] | None:
    """The names of the cards of a container that gpuwrap did not make. None stands for all."""
    spec = read_spec(config)
    if spec.request:  # Of `--gpus 2`, Docker makes the first two cards.
        return spec.request.named or tuple(map(str, range(spec.request.size or 0)))
    if spec.nodes and not spec.for_all:
        return spec.nodes.names
    return None if spec.has_gpu_flag or is_exposed else ()
