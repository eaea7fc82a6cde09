"""The variables that select AMD's cards.

ROCm has two layers. ROCr's list selects first, for every program. From what is left, HIP selects by
its own list or else CUDA's, and OpenCL by GPU_DEVICE_ORDINAL. Frameworks accept only some of that:

- verl refuses ROCr's list beside HIP's or CUDA's, and Ray refuses it alone;
- Ray changes HIP's list for each worker, and vLLM and verl refuse a CUDA list that then differs.

So a job gets one layer. That is HIP's where other cards are hidden, or where the job has HIP's list
anyway. Otherwise it is ROCr's, since only that keeps every program off cards that are just masked.
"""

from collections.abc import Collection, Mapping

from gpuwrap.gpus import visibility
from gpuwrap.gpus.device import CUDA_LIST, NVIDIA, Node
from gpuwrap.gpus.visibility import Listed, from_variable

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", CUDA_LIST
OPENCL = "GPU_DEVICE_ORDINAL"
_SECOND_LAYER = HIP, OPENCL, CUDA


def select(names: list[str], needed: Collection[str], *, masks: bool) -> dict[str, str]:
    """`needed` are the lists that the job will have in any case, and that must be right."""
    listed = ",".join(names)
    if ROCR in needed or (masks and HIP not in needed and CUDA not in needed):
        everything = ",".join(map(str, range(len(names))))
        return {ROCR: listed} | {name: everything for name in _SECOND_LAYER if name in needed}
    # HIP's list does not reach OpenCL or OpenMP.
    others = {OPENCL: listed, "OMP_DEFAULT_DEVICE": names[0]} if masks else {}
    return {HIP: listed} | others | {name: listed for name in _SECOND_LAYER if name in needed}


def allowed(node: Node, environment: dict[str, str]) -> Listed | None:
    """Apply both layers of the caller's lists. Beside NVIDIA's cards, CUDA's list is for those."""
    rocr = environment.get(ROCR)
    first = None if rocr is None else from_variable(node, ROCR, rocr)
    candidates = [HIP] if NVIDIA in node.vendors else [HIP, CUDA]
    if not (present := [name for name in candidates if name in environment]):
        return first
    name = next((name for name in present if environment[name].strip()), present[0])
    if rocr is not None and visibility.entries(rocr) == visibility.entries(environment[name]):
        return first  # Slurm copies one list to every vendor's variable. It is meant to apply once.
    if not first:
        return from_variable(node, name, environment[name])
    second = from_variable(node._replace(devices=first.devices), name, environment[name])
    return second._replace(source=f"{second.source} of {first.source}", cut=first.cut or second.cut)


def obeyed(lists: Mapping[str, tuple[str, ...]]) -> list[str]:
    """The same rules, for a container's lists."""
    second = HIP if lists.get(HIP) or CUDA not in lists else CUDA
    is_for_nvidia = second == CUDA and not lists[second] and lists.get(ROCR)
    return [ROCR] if is_for_nvidia or lists.get(second) == lists.get(ROCR) else [ROCR, second]
