"""The command line. Each command's module is loaded only when it runs, to keep start-up short."""

import sys

from gpuwrap import __version__, console, flags, runtimes
from gpuwrap.cli import options
from gpuwrap.errors import Refusal
from gpuwrap.runtimes.verbs import Action
from gpuwrap.system import handover


def main() -> int:
    handover.prepare()
    try:
        _dispatch(sys.argv[1:], handover.original_environment())
    except Refusal as refusal:
        console.say(*refusal.lines)
        return refusal.status
    except OSError as error:  # The machine is out of processes, descriptors or memory.
        console.say(f"cannot go on: {error}")
        return Refusal.status
    return 0


def _dispatch(arguments: list[str], environment: dict[str, str]) -> None:
    given, rest = options.GRAMMAR.scan(arguments, "gpuwrap")
    words = flags.operands(rest)
    if flags.values(given, "help") or words in (["exec", "--help"], ["status", "--help"]):
        from gpuwrap.cli import usage

        console.report(usage.text())
    elif flags.values(given, "version"):
        console.report(f"gpuwrap {__version__}")
    elif not words:
        raise Refusal("no command given", "For example: gpuwrap docker run ... See gpuwrap --help.")
    elif words[0] == "status":
        from gpuwrap.cli import status

        status.run(given, words[1:], environment)
    else:
        command = runtimes.read(words, environment)
        # Options are checked, and a dry run is honoured, even where they have no other effect.
        if command.action == Action.PASS and not given and not environment.get("GPUWRAP_DRY_RUN"):
            raise handover.become(handover.require(words[0], environment), words, environment)
        from gpuwrap.cli import wrap

        wrap.run(given, command)
