"""Docker. `launch` rewrites a launch, `tracker` follows its container, and `doctor` checks both."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar
from gpuwrap.runtimes import oci
from gpuwrap.runtimes.docker import nvidia_docker, settings
from gpuwrap.runtimes.menu import Action, LaunchGrammar, Menu
from gpuwrap.runtimes.runtime import Command, Runtime
from gpuwrap.system import private_socket, programs

if TYPE_CHECKING:
    from gpuwrap.finding import Finding
    from gpuwrap.gpus.device import Device
    from gpuwrap.runtimes.container import Container, Targets, Tracker
    from gpuwrap.runtimes.launch import Invocation, Launch

_SWITCHES = "D,debug h,help tls tlsverify v,version"
_VALUED = "config c,context H,host l,log-level tlscacert tlscert tlskey"
_COMPOSE = {
    **dict.fromkeys(oci.COMPOSE_STARTS, Action.COMPOSE),
    **dict.fromkeys(oci.COMPOSE_STOPS, Action.COMPOSE_STOP),
}
STANDALONE = "docker-compose"
STANDALONE_MENU = Menu(
    Grammar(f"{_SWITCHES} {oci.COMPOSE_SWITCHES}", f"{_VALUED} {oci.COMPOSE_VALUED}"), _COMPOSE
)


class Docker(Runtime):
    name = "docker"
    menu = Menu(
        LaunchGrammar(_SWITCHES, _VALUED),
        {
            **oci.CONTAINER_SUBCOMMANDS,
            "container": Menu(Grammar("h,help"), oci.CONTAINER_SUBCOMMANDS),
            "compose": Menu(Grammar(oci.COMPOSE_SWITCHES, oci.COMPOSE_VALUED), _COMPOSE),
        },
    )
    gpu_words = oci.GPU_WORDS

    def read(self, words: list[str], environment: dict[str, str]) -> Command:
        environment = private_socket.bypass(environment)  # Or a launch would be served twice.
        if os.path.basename(words[0]) == STANDALONE:
            return Command(self, words, environment).follow(STANDALONE_MENU)
        real = _podman() if _is_podman(Command(self, words, environment)) else self
        command = Command(real, words, environment).follow(real.menu)
        if os.path.basename(words[0]) == nvidia_docker.NAME and command.action == Action.LAUNCH:
            nvidia_docker.spell_out(command)
        return command

    def can_rewrite(self, name: str, path: str) -> bool:
        return name != nvidia_docker.NAME or not nvidia_docker.adds_cards(path)

    def launch(self, command: Command) -> "Launch[Invocation]":
        if command.subcommand == "exec":
            from gpuwrap.runtimes.docker.exec import DockerExec

            return DockerExec(command)
        from gpuwrap.runtimes.docker.launch import DockerRun

        return DockerRun(command)

    def targets(self, command: Command) -> "Targets":
        from gpuwrap.runtimes.docker import existing

        return existing.targets(command)

    def diagnose(self, command: Command, cards: "list[Device]", cdi: bool) -> "Iterable[Finding]":
        from gpuwrap.runtimes.docker import doctor

        return doctor.check(command, cards, cdi)

    def may_add_gpus(self, command: Command) -> bool:
        return settings.DEFAULT_RUNTIME in settings.gpu_runtimes(command)

    def tracker(self, container: "Container", uid: int, env: dict[str, str]) -> "Tracker | None":
        from gpuwrap.runtimes.docker.tracker import DockerTracker

        is_trusted = uid == os.geteuid() or container.place in settings.usual_sockets(env)
        return DockerTracker(container.place) if is_trusted else None


def _podman() -> Runtime:
    from gpuwrap.runtimes import podman  # Only a link or a script named `docker` can be Podman.

    return podman.RUNTIME


def _is_podman(unread: Command) -> bool:
    """Podman is often installed as `docker`, with a link or a script. A script has to be asked."""
    if os.path.basename(os.path.realpath(unread.path)).startswith("podman"):
        return True
    if not programs.is_script(unread.path):
        return False
    is_idle = _starts_nothing(unread, unread.runtime)
    if is_idle and _starts_nothing(unread, _podman()):
        return False
    try:
        return settings.is_podman(unread.client())
    except Refusal:
        if is_idle:
            raise
        return False  # Before a card is taken, the script will have to name its Docker daemon.


def _starts_nothing(unread: Command, runtime: Runtime) -> bool:
    """Whether the line starts no container, if it is read as one of that runtime's."""
    command = Command(runtime, unread.words, unread.environment)
    try:
        action = command.follow(runtime.menu, may_ask=False).action
        return action in (Action.COMPOSE_STOP, Action.ENTER, Action.PASS, Action.STOP)
    except Refusal:
        return False


RUNTIME = Docker()
