"""Nextflow: `start` loads the Groovy in hook/, which describes each task in its work folder.

A shim then finds that folder (`tasks`) and turns the description into a request (`request`).
Every call of a shim loads this file, so those modules are imported only when they are needed.
"""

from gpuwrap.launch.task import Task
from gpuwrap.runtimes import Command


def task(command: Command) -> Task | None:
    """The Nextflow task that a command launches, if any."""
    # A task's command ends in `WORK/.command.sh` or `WORK/.command.run nxf_trace`.
    if not any("/.command." in word for word in command.words[-2:]):
        return None
    from gpuwrap.engines.nextflow.tasks import recognise

    return recognise(command)
