"""What can cancel one call's wait."""

from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.launch.context import Context


def cancellation_for(context: Context, name: str, cidfile: str = "") -> Cancellation:
    """The end of the task's shell, engine or API client does, and so does a `stop` of `name`."""
    task = context.task
    return Cancellation(
        name, task.parents, task.cancel_file, cidfile=cidfile, caller=context.hang_up
    )
