"""What a task asks for, from the facts that gpuwrap.config leaves in its work folder."""

import os
import re

FACTS = ".command.gpuwrap"
RECEIPT = ".command.gpuwrap.seen"
"""Left by the shim that a task reaches."""

NO_CARD = {"GPUWRAP_GPUS": "0"}
DEFAULT = {"GPUWRAP_GPUS": ""}
"""It asks, but leaves how many to the command's flags and gpuwrap's options: by default, one."""
VISIBILITY = "(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL"
"""A pattern for the variables with which a job picks its own cards."""

_GPU_OPTIONS = re.compile(
    r"--(gpus|nv|nvccli|rocm)\b|\.com/gpu=|--runtime[= ]+\W?nvidia|/dev/kfd"
    r"|GPUWRAP_(GPUS|MEMORY|MODEL|COMPUTE_CAPABILITY|CUDA_VERSION)="
)
# Clouds and Kubernetes put these in a type, but they are no part of the card's name. Google calls
# an A100 nvidia-tesla-a100, and an H200, which names no size, nvidia-h200-141gb.
_NOT_IN_NAMES = {"com", "gpu", "gpu.shared", "mig", "tesla", "vws", "mega", "141gb"}


def read(folder: str) -> dict[str, str]:
    """Empty for a task that the config never saw."""
    try:
        with open(os.path.join(folder, FACTS), encoding="utf-8", errors="replace") as file:
            pairs = [line.partition("=") for line in file]
    except FileNotFoundError:
        return {}
    return {key: value.strip() for key, _, value in pairs}


def settings(facts: dict[str, str]) -> dict[str, str]:
    """The task's request as GPUWRAP_* variables. Empty where its command's own flags decide."""
    if count := facts.get("accelerator"):
        model = model_of(facts.get("type", ""))
        return {"GPUWRAP_GPUS": count} | ({"GPUWRAP_MODEL": model} if model else {})
    # Unlike runOptions, which a profile puts on every task, these were chosen for the process.
    if not facts or _GPU_OPTIONS.search(facts.get("container_options", "")):
        return {}
    if use_gpu := facts.get("use_gpu", "").lower():
        return NO_CARD if use_gpu in ("false", "no", "off", "0") else DEFAULT
    # Today's nf-core keeps the label without the gpu profile, and makes the directive null.
    if "process_gpu" in facts.get("labels", "").split() and facts.get("has_directive") != "true":
        # A label says only that the process can use a GPU.
        return DEFAULT | {"GPUWRAP_OPTIONAL": "1"}
    return NO_CARD


def model_of(kind: str) -> str:
    """The words of a card's name in `nvidia-tesla-v100`, `nvidia.com/mig-1g.5gb` and the like."""
    words = re.split(r"[-_/\s]+|\.(?=com/)", kind.lower())
    return " ".join(word for word in words if word and word not in _NOT_IN_NAMES)
