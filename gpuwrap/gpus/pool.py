"""The pool: the cards that the parent process allows."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import mps, schedulers, vendors, visibility
from gpuwrap.gpus.device import NVIDIA, Device, Node
from gpuwrap.settings.values import PoolChoice


class Pool(NamedTuple):
    devices: tuple[Device, ...]
    source: str
    """Completes "The pool is ..."."""
    remedy: str = "Widen it, or name other GPUs with --pool."
    cut: str = ""
    """Why the parent's list ends early, if it has an invalid entry."""
    sharing_job: str = ""
    """The scheduler's job that has these cards, if the scheduler may give them to others too."""
    renumbered: tuple[tuple[str, str], ...] = ()
    """Each card's index on the whole node and here, where a device cgroup makes them differ."""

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

    def as_seen_here(self, names: Iterable[str]) -> list[str]:
        """Convert indices to this caller's numbering, if they can only be the whole node's."""
        names, table = list(names), dict(self.renumbered)
        is_nodes = set(names) <= table.keys() and not set(names) <= set(table.values())
        return [table[name] for name in names] if is_nodes else names

    def as_in(self, before: Node, node: Node) -> "Pool":
        """The same cards, with the facts from a newer reading of the node."""
        devices = (new for old in self.devices for new in _successors(old, before, node))
        return self._replace(devices=tuple(dict.fromkeys(devices)))

    def inside(self, lease: str, uuids: tuple[str, ...]) -> "Pool":
        """The part of the pool that an enclosing lease holds."""
        return self._replace(
            devices=tuple(device for device in self.devices if device.uuid in uuids),
            source=f"what the enclosing lease {lease} holds of {self.source}",
            remedy="Ask for more in the outer gpuwrap call.",
        )


def _successors(old: Device, before: Node, node: Node) -> list[Device]:
    """Find a card in a newer reading: by UUID, or by number if it has failed and hides its UUID."""
    if old.uuid and (same := [each for each in node.devices if each.uuid == old.uuid]):
        return same
    if old.number is None:  # A list has given the start of its UUID.
        return [d for d in visibility.select([old.uuid], node).devices if not d.fault] or [old]
    counts = {len({d.number for d in each.of(old.vendor).devices}) for each in (before, node)}
    here = [d for d in node.of(old.vendor).devices if d.number == old.number and len(counts) == 1]
    if here and not old.uuid:
        return here
    if here and here[0].is_broken:
        return [old._replace(fault=here[0].fault, is_broken=True, is_lost=here[0].is_lost)]
    return [old._replace(fault=old.fault or "the driver no longer shows it")]


def is_restricted(environment: dict[str, str]) -> bool:
    """Whether the parent says anything about the pool."""
    is_listed = any(vendor.is_restricted(environment) for vendor in vendors.every())
    return is_listed or bool(schedulers.job(environment))


def resolve(node: Node, environment: dict[str, str], choice: PoolChoice | None) -> Pool:
    if choice and choice.from_config and is_restricted(environment):
        choice = None
    pool = _chosen(node, choice) if choice else _allowed(node, environment)
    if job := schedulers.sharing_job(environment):
        is_given = set(pool.devices) <= set(_allowed(node, environment).devices)
        # A card in exclusive mode takes one process at a time, which can be MPS's server.
        can_share = mps.is_in_use(environment) or all(each.shareable for each in pool.devices)
        pool = pool._replace(sharing_job=job if is_given and can_share else "")
    indices, labels = schedulers.slurm_indices(environment), [each.label for each in node.devices]
    if len(indices) == len(labels) and indices != labels and all(map(str.isdigit, labels)):
        seen = f"This Slurm job sees the node's GPU {','.join(indices)} as {','.join(labels)}."
        by_slurm = tuple(zip(indices, labels, strict=True))
        pool = pool._replace(remedy=f"{seen} {pool.remedy}", renumbered=by_slurm)
    return pool


def _allowed(node: Node, environment: dict[str, str]) -> Pool:
    listed = _listed(node, environment)
    if not (scheduler := schedulers.name(environment)):
        return listed or whole(node)
    if not listed and scheduler == "LSF" and environment.get(mps.PIPES):
        return _of_lsf_with_mps(node)
    if not listed:
        cause = "was allocated no GPU"
    elif not listed.devices and not listed.cut:
        cause = f"has {listed.source}"
    elif scheduler == "Slurm" and _is_submitters(listed, environment):
        cause = f"was allocated no GPU here, and {listed.source} is not Slurm's"
    else:
        return listed
    return Pool(
        (),
        f"empty, because this {scheduler} job {cause}",
        f"Ask {scheduler} for GPUs, or name the ones that you may use with --pool.",
    )


def _of_lsf_with_mps(node: Node) -> Pool:
    """LSF has started an MPS daemon in place of setting a list, and its cards cannot be read."""
    can_open = vendors.device_files().values()
    if len(node.devices) > 1 and can_open and all(can_open):  # No device cgroup has chosen.
        return Pool(
            (),
            "empty, because neither LSF nor its MPS daemon tells which GPUs are this job's",
            "Name them with --pool.",
        )
    return whole(node)


def _is_submitters(listed: Pool, environment: dict[str, str]) -> bool:
    """Whether a Slurm job's list may have come with it from the machine that submitted it.

    Slurm clears only CUDA's and ROCr's, only where it manages GPUs, and not for salloc's shell.
    """
    is_nested = environment.get("GPUWRAP_GRANTED")  # An outer gpuwrap may have set only one list.
    names = [
        name for each in vendors.every() for name in (each.lists if is_nested else [each.mask])
    ]
    lists = list(map(environment.get, names))
    if not any(lists):
        return True
    if any(map(environment.get, schedulers.SLURM_ALLOCATIONS)):
        return False
    # An outer gpuwrap with --pool names its cards by UUID, which no other machine has.
    named = ",".join(filter(None, [*lists, environment.get("GPUWRAP_GRANTED")]))
    return not listed.devices or any(card.uuid not in named for card in listed.devices)


def _listed(node: Node, environment: dict[str, str]) -> Pool | None:
    """A parent that lists only one vendor's cards has not allowed any other vendor's."""
    present = list(map(vendors.get, node.vendors or [NVIDIA]))
    pools = []
    for vendor in present:
        own = node.of(vendor.name)
        if listed := vendor.allowed(own, environment):
            named = Pool(devices=listed.devices, source=listed.source, cut=listed.cut)
            pools.append(named if listed.source else whole(own))
    # Slurm copies one list to every vendor's variable. It is meant for the vendor that it fits.
    masks = {environment.get(each.mask) for each in present}
    if len(masks) == 1 and None not in masks:
        pools = [pool for pool in pools if not pool.cut] or pools
    if len(pools) < 2:
        return pools[0] if pools else None
    return Pool(
        tuple(device for pool in pools for device in pool.devices),
        " and ".join(pool.source for pool in pools),
        cut=next((pool.cut for pool in pools if pool.cut), ""),
    )


def whole(node: Node) -> Pool:
    if node.vendors:
        return Pool(
            node.devices, "every GPU that this machine shows", "Ask for fewer or other GPUs."
        )
    return Pool(
        (),
        "empty, because this machine has no GPU driver",
        "To try gpuwrap without GPUs, name stand-ins: --pool 0,1.",
    )


def _chosen(node: Node, choice: PoolChoice) -> Pool:
    if choice.text.strip().lower() == "all":
        return whole(node)
    devices, cut = visibility.select(visibility.entries(choice.text), node)
    if cut:
        raise Refusal(
            f"{choice.origin}: {cut}",
            "Give all, or indices or UUIDs from `nvidia-smi -L` with commas between them: 0,2,3.",
        )
    source = choice.source or f"{choice.origin} {quoted(choice.text)}"
    return Pool(devices, source, choice.remedy or "Widen it, or ask for fewer or other GPUs.")
