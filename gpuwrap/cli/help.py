"""`gpuwrap help [COMMAND]`."""

from gpuwrap import console, runtimes
from gpuwrap.cli import usage
from gpuwrap.cli.commands import SUBCOMMANDS, Call
from gpuwrap.runtimes import unsupported


def run(call: Call) -> None:
    topic = "".join(call.operands).strip().lower()
    if topic and topic not in (*SUBCOMMANDS, *runtimes.RUNTIMES):
        raise unsupported.refusal(topic, list(SUBCOMMANDS))
    console.report(usage.text(SUBCOMMANDS.get(topic)))
