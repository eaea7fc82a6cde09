"""Memory limits for a share, in the variables that frameworks read them from."""

from collections.abc import Iterable

from gpuwrap.runtimes import env_files
from gpuwrap.runtimes.table import ENV_PREFIXES
from gpuwrap.settings.request import WHOLE, Share, show_share

RECORD = "GPUWRAP_LIMITS"
"""The limits that gpuwrap has set, so that a nested call can tell them from the user's."""


def for_share(
    share: Share, environment: dict[str, str], own: Iterable[str] = (), files: Iterable[str] = ()
) -> dict[str, str]:
    """The variables to set, for each framework to which the user has given no limit.

    The user gives one in the `environment`, by the command's `own` options or in its env `files`.
    """
    if share >= WHOLE:
        return {}
    frameworks = _by_framework(share)
    names = {name for variables in frameworks for name in variables}
    callers = environment.keys() - inherited(environment)
    given = {name for prefix in ("", *ENV_PREFIXES) for name in names if prefix + name in callers}
    given.update(own, env_files.set_by_any(files, names))

    limits: dict[str, str] = {}
    for variables in frameworks:
        if given.isdisjoint(variables):
            limits |= variables
    return limits | {RECORD: ",".join(f"{name}={value}" for name, value in limits.items())}


def inherited(environment: dict[str, str]) -> list[str]:
    """The variables that an outer call has set for its share, and that nobody has changed."""
    share = ["GPUWRAP_SHARE"] if "GPUWRAP_SHARE" in environment else []
    if RECORD not in environment:
        return share
    pairs = (entry.partition("=") for entry in environment[RECORD].split(","))
    return [*share, RECORD, *(name for name, _, value in pairs if environment.get(name) == value)]


def _by_framework(share: Share) -> list[dict[str, str]]:
    usable = share * 9 // 10  # A process's CUDA context comes on top of what a framework counts.
    return [
        # Every JAX reads the first name. Newer ones also read the second, which images such as
        # AlphaFold 3's set, and raise an error unless one of the two is empty.
        {"XLA_PYTHON_CLIENT_MEM_FRACTION": show_share(usable), "XLA_CLIENT_MEM_FRACTION": ""},
        {"CUPY_GPU_MEMORY_LIMIT": f"{show_share(usable * 100)}%"},
        # Not a limit, but without it TensorFlow takes nearly the whole card at its start.
        {"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
    ]
