"""A launch with no GPU flag, under a vendor's runtime or hook that reads the container's variables.

If that runtime is the default, an image's own NVIDIA_VISIBLE_DEVICES=all gets it every card.
"""

from collections.abc import Callable

from gpuwrap import console, flags
from gpuwrap.console import quoted
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA
from gpuwrap.runtimes import env_files, gpu_flags
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.oci.launch import OciLaunch


def _pulled(job: OciLaunch) -> Inspection | None:
    """The image is pulled now if the launch would pull it."""
    client, image, policy = job.command.client(), job.payload[0], flags.last(job.options, "pull")
    found = [] if policy == "always" else client.inspect("image", image)
    if not found and policy != "never":
        console.say(f"pulling {quoted(image)}, to see whether it uses GPUs")
        platform = [f"--platform={each}" for each in flags.values(job.options, "platform")]
        client.ask("pull", "--quiet", *platform, "--", image, seconds=None)
        found = client.inspect("image", image)
    return found[0] if found else None


def cause(
    job: OciLaunch, vendor: str, image: Callable[[OciLaunch], Inspection | None] = _pulled
) -> str:
    """Why that vendor's runtime would add cards, if it would. Then `job.spec` is updated too."""
    if not vendor or not (name := vendors.get(vendor).toolkit_list):
        return ""
    names = name, "CUDA_VERSION", "NVIDIA_REQUIRE_CUDA"
    files = flags.values(job.options, "env-file")
    variables = env_files.apply({}, files, names, job.command.environment) | job.variables
    if name not in variables:
        if unread := [path for path in files if env_files.read(path, names) is None]:
            return f"its runtime adds the GPUs that {quoted(unread[0])} may name"
        entries = ((image(job) or {}).get("Config") or {}).get("Env") or []
        variables = dict(entry.partition("=")[::2] for entry in entries) | variables
    # NVIDIA's runtime gives every card to an old CUDA image that names none.
    is_old = "CUDA_VERSION" in variables and "NVIDIA_REQUIRE_CUDA" not in variables
    listed = variables.get(name, "all" if is_old and vendor == NVIDIA else "")
    if gpu_flags.is_no_card(listed):
        return ""
    only_driver = job.spec.only_driver and vendor == NVIDIA  # No other runtime has capabilities.
    job.spec = job.spec._replace(vendor=vendor, only_driver=only_driver)
    return f"its runtime adds GPUs for {name}={quoted(listed)}"
