"""Read one AMD card from the kernel's files. Nothing stays open."""

from gpuwrap.gpus.device import Device
from gpuwrap.gpus.meter import Meter, Reading
from gpuwrap.gpus.vendors.amd import kfd


class KfdMeter(Meter):
    def __init__(self, card: Device) -> None:
        gpus = kfd.readable_gpus()
        self._gpu = next(gpu for gpu in gpus if gpu.render_node == card.node)
        self._is_partition = sum(gpu.address == self._gpu.address for gpu in gpus) > 1

    def read(self) -> Reading:
        gpu = self._gpu
        if not kfd.is_present(gpu):
            return Reading(fault="the kernel no longer shows it")
        processes = dict(kfd.uses_of(gpu.key))
        if self._is_partition:  # The other figures are those of the whole GPU.
            return Reading(processes=processes)
        memory, utilization = kfd.activity_of(gpu)
        return Reading(
            processes=processes,
            memory=memory,
            utilization=utilization,
            weights=kfd.occupancy(gpu.key, processes) if len(processes) > 1 else {},
            watts=kfd.watts(gpu),
        )
