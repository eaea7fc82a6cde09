"""The pool: the cards that the parent process allows."""

from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.devices import visibility
from gpuwrap.devices.model import Device, Node
from gpuwrap.errors import Refusal

# Schedulers set no visibility variable for a job without GPUs, which CUDA reads as "all of them".
_JOB_VARIABLES = {
    "SLURM_JOB_ID": "Slurm",
    "PBS_JOBID": "PBS",
    "LSB_JOBID": "LSF",
    "_CONDOR_JOB_AD": "HTCondor",
    "SGE_JOB_SPOOL_DIR": "Grid Engine",
}


class PoolChoice(NamedTuple):
    """A pool given to gpuwrap itself, with the option or variable that gave it."""

    text: str
    origin: str


class Pool(NamedTuple):
    devices: tuple[Device, ...]
    source: str
    """Completes "The pool is ..."."""
    remedy: str = "Widen it, or name other GPUs with --pool."
    cut: str = ""

    @property
    def usable(self) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if not device.fault)

    @property
    def warnings(self) -> list[str]:
        skipped = [
            f"skipping GPU {each.label}: {each.fault}" for each in self.devices if each.fault
        ]
        return [self.cut, *skipped] if self.cut else skipped

    def pick(self, uuids: tuple[str, ...]) -> tuple[Device, ...]:
        by_uuid = {device.uuid: device for device in self.devices}
        return tuple(by_uuid[uuid] for uuid in uuids)

    def inside(self, lease: str, uuids: tuple[str, ...]) -> "Pool":
        """The part of the pool that an enclosing lease holds."""
        return self._replace(
            devices=tuple(device for device in self.devices if device.uuid in uuids),
            source=f"what the enclosing lease {lease} holds of {self.source}",
            remedy="Ask for more in the outer gpuwrap call.",
        )


def resolve(node: Node, environment: dict[str, str], choice: PoolChoice | None) -> Pool:
    if choice:
        return _chosen(node, choice)
    if (text := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return _inherited(node, "CUDA_VISIBLE_DEVICES", text)

    text = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    names = visibility.entries(text.lower())
    if names and not {"all", "void"} & set(names):
        # In a container the list is in the host's numbering and has been applied already.
        applied = all(map(str.isdigit, names)) and len(set(names)) == len(node.devices)
        return _whole(node) if applied else _inherited(node, "NVIDIA_VISIBLE_DEVICES", text)

    for variable, scheduler in _JOB_VARIABLES.items():
        if environment.get(variable):
            return Pool(
                (),
                f"empty, because this {scheduler} job was allocated no GPU",
                f"Ask {scheduler} for GPUs, or name the ones that you may use with --pool.",
            )
    return _whole(node)


def _whole(node: Node) -> Pool:
    if node.has_driver:
        return Pool(node.devices, "every GPU that this machine shows", "Ask for fewer.")
    return Pool(
        (),
        "empty, because this machine has no GPU driver",
        "To try gpuwrap without GPUs, name stand-ins: --pool a,b.",
    )


def _chosen(node: Node, choice: PoolChoice) -> Pool:
    if choice.text.strip().lower() == "all":
        return _whole(node)
    devices, cut = visibility.select(visibility.entries(choice.text), node)
    if cut:
        raise Refusal(
            f"{choice.origin}: {cut}",
            "Give all, or indices or UUIDs from `nvidia-smi -L` with commas between them: 0,2,3.",
        )
    return Pool(devices, f"{choice.origin} {quoted(choice.text)}", "Widen it, or ask for fewer.")


def _inherited(node: Node, variable: str, text: str) -> Pool:
    devices, cut = visibility.select(visibility.entries(text), node)
    return Pool(
        devices,
        f"{variable}={quoted(text)}",
        cut=cut and f"{variable} ends at its first invalid entry, as in CUDA: {cut}",
    )
