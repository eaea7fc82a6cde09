"""Which of the caller's variables follow a job into its container."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA_LIST
from gpuwrap.runtimes import env_files, limits
from gpuwrap.runtimes.table import ENV_PREFIXES

OURS = {
    *("GPUWRAP_COUNT", "GPUWRAP_GRANTED", "GPUWRAP_LEASE", "GPUWRAP_LIMITS", "GPUWRAP_SHARE"),
    *(name for vendor in vendors.every() for name in vendor.all_lists),
    NVIDIA_LIST,
}
"""The variables that gpuwrap sets for a job, in place of any value that its command gives them."""
DEFAULT = (
    *("CUBLAS_WORKSPACE_CONFIG", "CUDA_CACHE_DISABLE", "CUDA_CACHE_MAXSIZE", "CUDA_MODULE_LOADING"),
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "NCCL_*", "NVIDIA_TF32_OVERRIDE"),
    *("NVIDIA_DRIVER_CAPABILITIES", "HIP_LAUNCH_BLOCKING", "HSA_OVERRIDE_GFX_VERSION", "RCCL_*"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "TORCH_NCCL_*"),
    *("CUPY_GPU_MEMORY_LIMIT", "JULIA_CUDA_HARD_MEMORY_LIMIT", "TF_FORCE_GPU_ALLOW_GROWTH"),
    *("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_*"),
)
# These describe the host's view of the cards or gpuwrap's own call, so no pattern passes them.
_NEVER = (*OURS, "*_VISIBLE_DEVICES", "GPUWRAP_*", *(f"{prefix}*" for prefix in ENV_PREFIXES))


def passed(
    environment: dict[str, str], patterns: tuple[str, ...], own: Iterable[str], files: Iterable[str]
) -> list[str]:
    """The variables to pass, less those that the command's `own` options or env `files` set."""

    def wanted(name: str) -> bool:
        if not (name.isascii() and name.isidentifier()) or _matches(name, _NEVER):
            return False
        # NCCL_ROOT, NCCL_TOPO_FILE and their like name paths that the container does not have.
        by_default = _matches(name, DEFAULT) and "/" not in environment[name]
        return by_default or _matches(name, patterns)

    names = set(filter(wanted, environment)).difference(own, limits.inherited(environment))
    for path in set(files) if names else ():
        if (in_file := env_files.set_by(path, names)) is not None:
            names -= in_file
        else:  # It may set any of them, and only the user's own patterns justify overriding it.
            names = {name for name in names if _matches(name, patterns)}
    return sorted(names)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    # Most patterns need no regular expression, and compiling one costs more than the whole scan.
    return any(
        fnmatchcase(name, pattern)
        for pattern in patterns
        if name.startswith(pattern.partition("*")[0]) or "?" in pattern or "[" in pattern
    )
