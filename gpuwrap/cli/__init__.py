"""The command line, which parses and prints. Each command's module is loaded only when it runs."""

import sys

from gpuwrap import console, passthrough
from gpuwrap.errors import Refusal
from gpuwrap.system import programs


def main() -> int:
    try:
        programs.prepare()
        arguments, environment = sys.argv[1:], programs.original_environment()
        passthrough.run_if_plain(arguments, environment, serves_exec=True)
        programs.collect_less_often()
        from gpuwrap.cli import dispatch

        dispatch.run(arguments, environment)
    except (Refusal, OSError, MemoryError) as error:
        status = console.fail(error)
        console.exit_if_cancelled(error)
        return status
    return 0
