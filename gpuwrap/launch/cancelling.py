"""What can cancel one call's wait."""

from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.launch.context import Context


def cancellation_for(context: Context, name: str, cidfile: str = "") -> Cancellation:
    """The wait is cancelled by `stop NAME`, or when its shell, engine or API client ends."""
    task = context.task
    return Cancellation(
        name, task.parents, task.cancel_file, cidfile=cidfile, caller=context.hang_up
    )
