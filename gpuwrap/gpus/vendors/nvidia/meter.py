"""Read one NVIDIA card or MIG slice, in an NVML session that touches no other card."""

import time
from contextlib import suppress
from typing import Any

import pynvml

from gpuwrap.errors import Unavailable
from gpuwrap.gpus.device import Device
from gpuwrap.gpus.meter import Meter, Reading
from gpuwrap.gpus.vendors.nvidia import nvml
from gpuwrap.gpus.vendors.nvidia.nvml import ask
from gpuwrap.settings.units import MIB

# Each list of processes is slow. If the first explains all but this much memory, it will do.
_UNEXPLAINED_MEMORY = 64 * MIB


class NvmlMeter(Meter):
    def __init__(self, card: Device) -> None:
        self._card = card
        self._handle: Any = None
        self._has_own_memory = True
        self._newest_sample = time.time_ns() // 1000 - 10**6
        """The time of the newest sample of a process that has been read, in microseconds."""
        self._energy: tuple[int, float] | None = None
        """The card's counter in millijoules, and when it was read."""
        pynvml.nvmlInit()

    def read(self) -> Reading:
        try:
            if not self._handle:
                self._attach()
            return self._read()
        except pynvml.NVMLError as error:
            if error.value not in (*nvml.CARD_FAILED, pynvml.NVML_ERROR_UNKNOWN):
                raise
            return Reading(fault=str(error))

    def close(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _attach(self) -> None:
        """Go by the card's index: a search by UUID would wake the cards before it too."""
        card = self._card
        handle = pynvml.nvmlDeviceGetHandleByIndex(card.number)
        if card.slot is not None:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, card.slot)
        if pynvml.nvmlDeviceGetUUID(handle) != card.uuid:
            raise Unavailable(f"GPU {card.label} is no longer {card.uuid}")
        self._has_own_memory = not nvml.is_system_memory(handle)
        self._handle = handle

    def _read(self) -> Reading:
        memory = nvml.memory_of(self._handle)
        used = memory.used if memory and memory.total and self._has_own_memory else None
        reading = Reading(processes=self._processes(used), memory=used)
        if not self._card.parent:  # A slice has no utilisation, and its power is the whole card's.
            rates = ask(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
            reading = reading._replace(
                utilization=rates.gpu if rates else None,
                weights=self._weights() if reading.processes else {},
                watts=self._watts(),
            )
        # A PID namespace hides other people's processes, but not what they use.
        is_in_use = reading.utilization or (used or 0) > nvml.IDLE_MEMORY
        if reading.processes == {} and is_in_use and not self._card.has_display:
            return reading._replace(processes={0: None})
        return reading

    def _processes(self, used: int | None) -> dict[int, int | None] | None:
        listed = nvml.processes("Compute", self._handle)
        if listed is None:
            return None
        for kind in "MPSCompute", "Graphics":
            if used is None or used - sum(filter(None, listed.values())) > _UNEXPLAINED_MEMORY:
                listed |= nvml.processes(kind, self._handle) or {}
        return listed

    def _weights(self) -> dict[int, int]:
        """The driver answers "not found" if no process has computed since the last call."""
        weights: dict[int, int] = {}
        samples = ask(pynvml.nvmlDeviceGetProcessUtilization, self._handle, self._newest_sample)
        for sample in samples or ():
            self._newest_sample = max(self._newest_sample, sample.timeStamp)
            if 0 < sample.smUtil <= 100:
                weights[sample.pid] = weights.get(sample.pid, 0) + sample.smUtil
        return weights

    def _watts(self) -> float | None:
        """The mean since the last call where the card counts its energy, or else the power now."""
        counter = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        before, now = self._energy, time.monotonic()
        self._energy = None if counter is None else (counter, now)
        if before and counter is not None and counter > before[0]:
            return float(counter - before[0]) / (now - before[1]) / 1000
        milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage, self._handle)
        return milliwatts / 1000 if milliwatts else None
