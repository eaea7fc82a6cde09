"""`docker compose up`, and the other subcommands that create or start a project's containers.

Compose takes longer to print a project than gpuwrap to load, so `serving` is imported meanwhile.
"""

from typing import NoReturn

from gpuwrap.compose.line import Line
from gpuwrap.compose.project import Project, Unreadable, daemon_of
from gpuwrap.errors import Refusal
from gpuwrap.launch.context import Context
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.errors import Remote
from gpuwrap.settings.values import Settings


def run(command: Command, context: Context) -> NoReturn:
    """As for a pipeline, gpuwrap's options are defaults for the services that ask for GPUs."""
    settings, line = context.sources.settings(), Line(command)
    if line.is_on("help"):
        command.execute(command.words, {})
    if settings.memory == "auto" and context.sources.is_typed("memory"):
        raise Refusal(
            "--memory auto learns from jobs that end, and cannot size a project's services",
            "Give a size, such as the peak that `gpuwrap history` shows.",
        )
    command.require()
    try:
        daemon = daemon_of(command)
    except Remote:  # It has another machine's cards.
        if context.is_prefix:
            raise
        command.execute(command.words, {})
    # The containers of a job under `gpuwrap exec` use that job's cards, and wait for nothing.
    project = None if context.borrows else _project(line, daemon, settings, context)
    from gpuwrap.compose import serving

    serving.run(line, project, daemon, settings, context)


def _project(line: Line, daemon: Daemon, settings: Settings, context: Context) -> Project | None:
    """None if Compose cannot show it. Most likely Compose will then fail, and say why."""
    try:
        return Project(line, daemon, meanwhile=_load)
    except Unreadable as trouble:
        if settings.dry_run:
            raise
        context.console(settings).note(
            f"cannot read the project, so each container will wait for its own GPUs: {trouble}"
        )
    return None


def _load() -> None:
    from gpuwrap.compose import serving

    serving.load()
