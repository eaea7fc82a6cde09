"""`gpuwrap exec COMMAND...`: a program on the host."""

from gpuwrap import runtimes
from gpuwrap.cli.commands import Call
from gpuwrap.launch.context import Context
from gpuwrap.wrap import command


def run(call: Call) -> None:
    context = Context(call.sources, call.job, is_prefix=True)
    command.run(runtimes.on_host(call.operands, call.environment), context)
