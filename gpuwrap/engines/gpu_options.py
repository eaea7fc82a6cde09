"""Whether an engine's containers would have GPUs, judged before any of them is started."""

import re

from gpuwrap import runtimes
from gpuwrap.gpus import vendors
from gpuwrap.system import programs

_VENDORS = vendors.every()
_RUNTIMES = "|".join(vendor.name.lower() for vendor in _VENDORS)
_CARDS = [f"/dev/{v.node_pattern}" for v in _VENDORS if v.may_be_present() and not v.control_nodes]
_NODES = "|".join([*_CARDS, *(node for v in _VENDORS for node in v.control_nodes)])
_TOOLKIT_LISTS = "|".join(vendor.toolkit_list for vendor in _VENDORS if vendor.toolkit_list)
GPU_FLAG = re.compile(
    rf"--(gpus|nv|nvccli|rocm)\b|\.com/gpu=|--runtime[= ]+\W?({_RUNTIMES})|{_NODES}"
    rf"|({_TOOLKIT_LISTS})(?!=\W?(void|none))"
)
GPU_OPTION = re.compile(
    GPU_FLAG.pattern
    + r"|GPUWRAP_(GPUS(?!=0(?![.\d]))|MEMORY|MODEL|COMPUTE_CAPABILITY|CUDA_VERSION)"
)
"""Also finds gpuwrap's own variables. Nextflow's hook uses it, so Java must accept it."""


def runtime_adds_gpus(environment: dict[str, str]) -> bool:
    """Whether a variable or the site's config gives Apptainer's containers GPUs with no flag."""
    for name in "apptainer", "singularity":
        if any(map(environment.get, runtimes.get(name).gpu_variables)):
            return True
        if programs.locate(name, environment):
            plain = runtimes.read([name, "run"], environment)
            return plain.runtime.may_add_gpus(plain)
    return False
