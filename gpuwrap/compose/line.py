"""What a Compose command line is going to do."""

import os
import re

from gpuwrap import flags
from gpuwrap.flags import Option
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.docker import STANDALONE, STANDALONE_MENU
from gpuwrap.runtimes.menu import LaunchGrammar
from gpuwrap.runtimes.oci import COMPOSE_STOPS
from gpuwrap.runtimes.oci.start import is_ending_signal, split
from gpuwrap.system import programs

_SHARED = "build dry-run h,help no-deps quiet-build quiet-pull remove-orphans"
_RUN = LaunchGrammar(
    f"""{_SHARED}
    d,detach i,interactive no-TTY T,no-tty q,quiet rm P,service-ports t,tty use-aliases
    """,
    """
    cap-add cap-drop entrypoint e,env env-from-file l,label name p,publish pull u,user v,volume
    w,workdir
    """,
)
# For `up`, and for the subcommands that have some of its options.
_UP = LaunchGrammar(
    f"""{_SHARED}
    abort-on-container-exit abort-on-container-failure always-recreate-deps attach-dependencies
    d,detach force-recreate menu no-build no-color no-log-prefix no-recreate no-start no-up prune
    quiet V,renew-anon-volumes timestamps wait w,watch y,yes
    """,
    "attach exit-code-from no-attach pull scale t,timeout wait-timeout",
)
# For `down`, `stop` and `kill`.
_DOWN = LaunchGrammar("dry-run h,help remove-orphans v,volumes", "rmi s,signal t,timeout")
_RM = LaunchGrammar("a,all dry-run f,force h,help s,stop v,volumes")


class Line:
    def __init__(self, command: Command) -> None:
        self.command = command
        self.subcommand = command.head[-1]
        if self.subcommand == "run":
            self._options, rest = command.scan(_RUN, command.rest)
            names = flags.operands(rest)[:1]
        else:
            grammars = {"down": _DOWN, "kill": _DOWN, "rm": _RM, "stop": _DOWN}
            self._options, names = split(command, grammars.get(self.subcommand, _UP))
        scales = [each.partition("=") for each in (*flags.values(self._options, "scale"), *names)]
        self.scales = {name: int(n) for name, _, n in scales if re.fullmatch("[0-9]{1,9}", n)}
        self.services = [name.partition("=")[0] for name in names]
        """Those that it names. Compose adds what they depend on."""
        only_existing = self.subcommand in ("restart", "start", *COMPOSE_STOPS)
        self.creates = not (only_existing or self.is_on("no-up"))
        self.only_creates = self.subcommand == "create" or self.is_on("no-start")

    def is_on(self, switch: str) -> bool:
        return flags.switched_on([*self.command.options, *self._options], switch)

    @property
    def ends_containers(self) -> bool:
        """For `down` and its like. Some signals only tell a program something."""
        signal = flags.last(self._options, "signal") if self.subcommand == "kill" else ""
        return is_ending_signal(signal) and not (self.is_on("dry-run") or self.is_on("help"))

    @property
    def removes_orphans(self) -> bool:
        by_variable = self.command.environment.get("COMPOSE_REMOVE_ORPHANS", "") in flags.TRUE
        return self.creates and (self.is_on("remove-orphans") or by_variable)

    def acts_on(self, service: str) -> bool:
        """For a service that the line names, or that one of those depends on."""
        if self.is_on("no-up"):
            return False
        is_alone = self.is_on("no-deps") or self.subcommand == "restart"
        return service in self.services or not (is_alone and self.services)

    def recreates(self, service: str, *, has_changed: bool) -> bool:
        if not self.creates or self.is_on("no-recreate"):
            return False
        if service in self.services or not self.services:
            return has_changed or self.is_on("force-recreate") or self.is_on("renew-anon-volumes")
        return has_changed or self.is_on("always-recreate-deps")

    @property
    def variables(self) -> dict[str, str]:
        """Those that `run -e` gives its container."""
        known, found = self.command.environment, {}
        for name, equals, value in (e.partition("=") for e in flags.values(self._options, "env")):
            if equals or name in known:
                found[name] = value if equals else known[name]
        return found

    @property
    def files(self) -> list[str]:
        return flags.values(self.command.options, "env-file", "file")

    def through(self, address: str) -> tuple[list[str], dict[str, str | None]]:
        """The words and variables with which Compose talks to this socket, and not to its own."""
        command = self.command
        is_standalone = os.path.basename(command.words[0]) == STANDALONE
        menu = STANDALONE_MENU if is_standalone else command.runtime.menu
        leading, rest = command.scan(menu.grammar, command.words[1:])
        words = [*flags.spell(leading, without=list(filter(_chooses_daemon, leading))), *rest]
        if is_standalone and programs.is_script(command.path):  # It may run `docker compose "$@"`.
            return [command.words[0], *words], {"DOCKER_HOST": address, "DOCKER_CONTEXT": None}
        # An option is better than a variable, which the project's files could refer to.
        return [command.words[0], "--host", address, *words], {}


def _chooses_daemon(option: Option) -> bool:
    return option.name in ("context", "host")
