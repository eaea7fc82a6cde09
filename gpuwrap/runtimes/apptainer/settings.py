"""The config file of Apptainer or Singularity. A shim reads it for each launch with no GPU flag."""

import re
from functools import cache

from gpuwrap.runtimes.client import QUICK_SECONDS
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.runtime import Command

# Both prefixes are set: Apptainer prints a notice for the old one alone, and Singularity does not
# know the new one.
PRODUCTS = "APPTAINER", "SINGULARITY"


@cache
def read(command: Command) -> dict[str, str] | None:
    """None if the file cannot be found or read."""
    try:
        # Versions differ in the variables that choose the file, so the debug output has to tell.
        printed = command.client().log("--debug", "version", seconds=QUICK_SECONDS)
        found = re.search("Parsing configuration file (.+)", printed)
        with open(found[1] if found else "", errors="replace") as file:
            lines = [line.partition("=") for line in file]
    except (OSError, Unreachable):
        return None
    # If a setting is repeated, the runtime takes the first.
    return {key.strip(): value.strip() for key, _, value in reversed(lines)}


def always_used(command: Command) -> list[str]:
    """Which of `nv` and `rocm` the config file turns on for every launch."""
    if (site := read(command)) is None:
        raise Unreachable(f"`{command.path} --debug version` names no config file that can be read")
    return [flag for flag in ("nv", "rocm") if site.get(f"always use {flag}") == "yes"]
