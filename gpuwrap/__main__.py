"""The `gpuwrap` command."""

import os
import sys

from gpuwrap import cli
from gpuwrap.system import programs


def main() -> int:
    """Start afresh if a job's Python settings have reached this interpreter."""
    has_settings = any(name.startswith("PYTHON") for name in os.environ)
    # `python -m` also puts the working folder ahead of the standard library.
    if (has_settings or __name__ == "__main__") and not sys.flags.isolated:
        words = [*programs.own_python(cli.__name__), *sys.argv[1:]]
        programs.execute(sys.executable, words, programs.original_environment())
    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
