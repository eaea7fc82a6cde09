"""`gpuwrap exec COMMAND...`: a program on the host."""

from gpuwrap.cli import wrap
from gpuwrap.cli.commands import Call
from gpuwrap.runtimes import Command


def run(call: Call) -> None:
    wrap.run(call.given, Command(call.operands, call.environment))
