"""`docker compose down`, `stop`, `kill` and `rm`, which also cancel an `up` that still waits."""

import os
from contextlib import suppress

from gpuwrap.acquire import cancel
from gpuwrap.compose.line import Line
from gpuwrap.compose.project import Project, daemon_of
from gpuwrap.launch.context import Context
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.errors import Remote


def cancel_waiting(command: Command, context: Context) -> None:
    """Cancel this user's waiters for the project, or for the services that the line names."""
    with cancel.only_warning(), suppress(Remote):
        state = folder.locate(context.sources.environment)
        if not any(waiter.caller.uid == os.geteuid() for waiter in read_snapshot(state).queue):
            return  # Spare the question to Compose.
        line = Line(command)
        if line.ends_containers:
            project = Project(line, daemon_of(command))
            cancel.cancel(state, [project.stop_name(each) for each in line.services or [""]])
