"""A launch with no GPU flag, under a vendor's runtime or hook that reads the container's variables.

If that runtime is the default, an image's own NVIDIA_VISIBLE_DEVICES=all gets it every card.
"""

from collections.abc import Callable

from gpuwrap.console import quoted
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA
from gpuwrap.runtimes import env_files, gpu_flags
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.launch import Implicit
from gpuwrap.runtimes.oci.config import Config, read_spec
from gpuwrap.runtimes.oci.inspection import variables_of


def is_ruled_out(config: Config, environment: dict[str, str], image: Inspection | None) -> bool:
    """Whether no runtime at all would add a card to a container of this image.

    That holds for most CPU containers, and a daemon shows an image far sooner than its runtimes.
    """
    return image is not None and not any(
        request(config, environment, vendor.name, lambda: image) for vendor in vendors.every()
    )


def request(
    config: Config, environment: dict[str, str], vendor: str, image: Callable[[], Inspection | None]
) -> Implicit | None:
    """The cards that this vendor's runtime would add, if any. `image` is called only if needed."""
    name = vendors.get(vendor).toolkit_list
    if not (vendor and name):
        return None
    spec = read_spec(config)
    names = name, "CUDA_VERSION", "NVIDIA_REQUIRE_CUDA"
    variables = {**env_files.apply({}, config.env_files, names, environment), **config.variables}
    if name not in variables:
        for path in config.env_files:
            if env_files.read(path, names) is None:
                return Implicit(f"its runtime adds the GPUs that {quoted(path)} may name", spec)
        variables = variables_of(image() or {}) | variables
    # NVIDIA's runtime gives every card to an old CUDA image that names none.
    is_old = "CUDA_VERSION" in variables and "NVIDIA_REQUIRE_CUDA" not in variables
    listed = variables.get(name, "all" if is_old and vendor == NVIDIA else "")
    if gpu_flags.is_no_card(listed):
        return None
    only_driver = spec.only_driver and vendor == NVIDIA  # No other runtime has capabilities.
    return Implicit(
        cause=f"its runtime adds GPUs for {name}={quoted(listed)}",
        spec=spec._replace(vendor=vendor, only_driver=only_driver),
    )
