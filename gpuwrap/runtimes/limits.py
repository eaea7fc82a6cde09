"""Memory limits for a share, in the variables that frameworks read them from."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from gpuwrap.runtimes import env_files
from gpuwrap.runtimes.table import ENV_PREFIXES
from gpuwrap.settings.request import WHOLE, Share, show_share

RECORD = "GPUWRAP_LIMITS"
"""The limits that gpuwrap has set, so that a nested call can tell them from the user's."""
# PyTorch before 2.10 ignores the key under this name. Under its older names, it raises an error.
_TORCH, _TORCH_KEY = "PYTORCH_ALLOC_CONF", "per_process_memory_fraction"
# What PyTorch's settings are made of. Anything else is left as it is, since a shell may read it.
_TORCH_SETTINGS = r"[\w :,.>\[\]+-]*"
_NONE: Mapping[str, str] = MappingProxyType({})


def for_share(
    share: Share,
    environment: dict[str, str],
    own: Mapping[str, str] = _NONE,
    files: Sequence[str] = (),
    image: Mapping[str, str] = _NONE,
) -> dict[str, str]:
    """The variables to set, for each framework to which the user has given no limit.

    The user gives one in the `environment`, by the command's `own` options or in its env `files`.
    Of the variables of the `image`, only PyTorch's other settings are kept.
    """
    callers = _without_inherited(environment)
    has_outer_limit = _TORCH in callers and callers[_TORCH] != environment[_TORCH]
    if share >= WHOLE and not has_outer_limit:
        return {}
    settings = _torch_settings(callers, own, files, image)
    if share >= WHOLE:
        return {_TORCH: settings} if settings else {}

    usable = share * 9 // 10  # A process's CUDA context comes on top of what a framework counts.
    frameworks = _by_framework(usable)
    names = {name for variables in frameworks for name in variables}
    given = {name for prefix in ("", *ENV_PREFIXES) for name in names if prefix + name in callers}
    given.update(own, env_files.set_by_any(files, names))

    limits: dict[str, str] = {}
    for variables in frameworks:
        if given.isdisjoint(variables):
            limits |= variables
    if settings is not None:
        limits[_TORCH] = f"{_TORCH_KEY}:{show_share(usable)}"
    limits[RECORD] = ",".join(f"{name}={value}" for name, value in limits.items())
    if settings:
        limits[_TORCH] = f"{settings},{limits[_TORCH]}"
    return limits


def inherited(environment: dict[str, str]) -> list[str]:
    """The variables that an outer call has set for its share, and that nobody has changed."""
    ours = [name for name in ("GPUWRAP_SHARE", RECORD) if name in environment]
    return ours + [n for n, value in _recorded(environment).items() if environment.get(n) == value]


def _recorded(environment: Mapping[str, str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in environment.get(RECORD, "").split(","))
    return {name: value for name, _, value in pairs if name}


def _without_inherited(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables as the user gave them, before an outer call added its limits."""
    recorded = _recorded(environment)
    found = {name: value for name, value in environment.items() if recorded.get(name) != value}
    if _TORCH in found and _TORCH in recorded:
        entries = found[_TORCH].split(",")
        found[_TORCH] = ",".join(each for each in entries if each != recorded[_TORCH])
    return found


def _torch_settings(
    callers: Mapping[str, str],
    own: Mapping[str, str],
    files: Sequence[str],
    image: Mapping[str, str],
) -> str | None:
    """The settings to which PyTorch's limit is added. None if its variable is to be left alone."""
    if any(env_files.read(path, [_TORCH]) is None for path in files) and _TORCH not in own:
        return None
    # An image may have a limit for a whole card, and a container that of its own share.
    settings = re.sub(rf"(^|,) *{_TORCH_KEY} *:[^,]*", "", image.get(_TORCH, ""))
    settings = callers.get(_TORCH, settings)
    if _TORCH in (in_files := env_files.apply({}, files, [_TORCH], callers)):
        settings = env_files.bare(in_files[_TORCH])
    settings = own.get(_TORCH, settings)
    if _TORCH_KEY in settings or not re.fullmatch(_TORCH_SETTINGS, settings):
        return None
    return settings.strip(" ,")


def _by_framework(usable: Share) -> list[dict[str, str]]:
    percent = f"{show_share(usable * 100)}%"
    return [
        # Every JAX reads the first name. Newer ones also read the second, which images such as
        # AlphaFold 3's set, and raise an error unless one of the two is empty.
        {"XLA_PYTHON_CLIENT_MEM_FRACTION": show_share(usable), "XLA_CLIENT_MEM_FRACTION": ""},
        {"CUPY_GPU_MEMORY_LIMIT": percent},
        # Not a limit, but without it TensorFlow takes nearly the whole card at its start.
        {"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
        {"JULIA_CUDA_HARD_MEMORY_LIMIT": percent},
    ]
