"""Which of NVIDIA's cards the caller's variables allow."""

from gpuwrap.console import quoted
from gpuwrap.gpus import mps, schedulers, visibility
from gpuwrap.gpus.device import CDI_KIND, CUDA_LIST, NVIDIA_LIST, Node
from gpuwrap.gpus.visibility import Listed, from_variable

_DAEMONS_LIST = f"the MPS daemon's {CUDA_LIST}"


def allowed(node: Node, environment: dict[str, str]) -> Listed | None:
    """CUDA's list decides, or else the toolkit's, or else that of an MPS daemon."""
    if (text := environment.get(CUDA_LIST)) is not None:
        return _under_mps(node, environment, text) or from_variable(node, CUDA_LIST, text)
    if not (names := toolkit_entries(environment)):
        # In a scheduler's job, a daemon that the job was not pointed to may be another job's.
        is_ours = environment.get(mps.PIPES) or not schedulers.name(environment)
        served = mps.daemons_list(environment) if is_ours else None
        return None if served is None else from_variable(node, _DAEMONS_LIST, served)
    # In a container, the toolkit's list has the host's indices, and has been applied already.
    are_indices = all(name.replace(":", "").isdigit() for name in names)
    if are_indices and len(set(names)) == len(node.devices):
        return Listed(node.devices)
    return from_variable(node, NVIDIA_LIST, environment[NVIDIA_LIST])


def toolkit_entries(environment: dict[str, str]) -> list[str]:
    """Empty for `all`, and for `void`, which a container with CDI devices has too."""
    text = environment.get(NVIDIA_LIST, "").lower()
    names = [name.removeprefix(f"{CDI_KIND}=") for name in visibility.entries(text)]
    return [] if {"all", "void"} & set(names) else names


def _under_mps(node: Node, environment: dict[str, str], text: str) -> Listed | None:
    """If there is an MPS daemon, the indices in CUDA's list count only the daemon's cards."""
    names = visibility.entries(text)
    if not (names and all(map(visibility.INDEX.fullmatch, names)) and mps.is_in_use(environment)):
        return None
    served = mps.daemons_list(environment)
    if served is None:
        # Root starts Slurm's daemon, on one card, and Slurm tells the job that this card is 0.
        own = schedulers.slurm_indices(environment)
        is_slurms = environment.get(mps.PERCENTAGE) and names == ["0"] and len(own) == 1
        served = own[0] if is_slurms else ""
    daemons = from_variable(node, _DAEMONS_LIST, served)
    # A list that does not fit the daemon's cards counts the node's, as in the daemon's shell.
    if daemons.cut or max(map(int, names)) >= len(daemons.devices):
        return None
    devices = tuple(dict.fromkeys(daemons.devices[int(name)] for name in names))
    return Listed(devices, f"{CUDA_LIST}={quoted(text)} of {daemons.source}")
