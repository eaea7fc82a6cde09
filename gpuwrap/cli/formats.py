"""Which form of a report a command was asked for."""

from gpuwrap import flags
from gpuwrap.cli import settings
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal


def chosen(call: Call, *switches: str) -> str:
    """The one of these switches that is on, if any is."""
    given = [name for name in switches if flags.values(call.options, name)]
    on = [name for name in given if settings.is_true(flags.last(call.options, name), f"--{name}")]
    if len(on) > 1:
        raise Refusal(f"--{on[0]} and --{on[1]} exclude each other", "Give one of them.")
    return on[0] if on else ""
