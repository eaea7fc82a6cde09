"""Where a shim script enters gpuwrap, with the arguments `NAME=VALUE... -- PROGRAM ARGS...`.

Shims outlast releases, so that form and this module's name must stay.
"""

import sys

from gpuwrap import console, passthrough
from gpuwrap.errors import Refusal
from gpuwrap.system import programs


def main() -> int:
    programs.prepare()
    split = sys.argv.index("--")
    values, words = sys.argv[1:split], sys.argv[split + 1 :]
    environment = programs.original_environment()
    if "lent=1" in values:  # The shim has set LD_LIBRARY_PATH only for this Python.
        del environment["LD_LIBRARY_PATH"]
    try:
        passthrough.run_if_plain(words, environment, serves_exec="borrows=1" in values)
        programs.collect_less_often()
        from gpuwrap.shims import stored
        from gpuwrap.wrap import shimmed

        shimmed.run(stored.parse(values), words, environment)
    except (Refusal, OSError, MemoryError) as error:
        status = console.fail(error)
        console.exit_if_cancelled(error)
        return status
