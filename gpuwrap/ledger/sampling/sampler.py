"""The sampler's process. It reads one card for as long as a lease on that card has a keeper.

Nobody waits for it. If it fails, or the driver hangs, it ends, and a keeper starts another, which
continues from the card's file.
"""

import math
import os
import signal
import time
from contextlib import suppress
from functools import partial

from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe, vendors
from gpuwrap.gpus.device import Device, Node
from gpuwrap.gpus.meter import Meter, Reading
from gpuwrap.ledger import estimates, fifo, files, measurements
from gpuwrap.ledger.card_cache import CardCache
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.measurements import LONGEST_GAP, CardFile, Usage
from gpuwrap.ledger.records import Lease
from gpuwrap.ledger.sampling import portions, survey, totals
from gpuwrap.ledger.sampling.leases import Leases
from gpuwrap.ledger.sampling.owners import Owners
from gpuwrap.placement.estimate import Estimate
from gpuwrap.settings import intervals
from gpuwrap.settings.request import WHOLE
from gpuwrap.system import watch

# The pause between samples is this part of the youngest job's age, within the intervals' bounds.
_PART_OF_AGE = 1 / 3
# A driver that takes longer than this for our own card is not asked about the others.
_QUICK_SECONDS = 0.5


def run(state: str, uuid: str, own_fifo: int) -> None:
    """Sample a card. `own_fifo` is the owner's end of its sampler's FIFO."""
    node = _node_with(state, uuid)
    card = next((card for card in node.devices if card.uuid == uuid), None)
    with Folder(state, create=False) as folder:
        sampler = _Sampler(Ledger(folder), node, card or Device(uuid), own_fifo)
        if card:
            sampler.run()
        elif not node.vendors:  # With no driver, the card is a stand-in.
            sampler.resign()
        else:  # A card that has failed may not even tell its UUID.
            faults = (each.fault for each in node.devices if not each.uuid)
            sampler.note_fault(next(faults, "the driver no longer shows it"))


def _node_with(state: str, uuid: str) -> Node:
    """The cards as the launch has just saved them. Only if they are not saved is a driver asked."""
    cache = CardCache(state, dict(os.environ))
    node = cache.load()
    is_saved = node and any(card.uuid == uuid for card in node.devices)
    return node if node and is_saved else cache.check(None, ())


class _Sampler:
    def __init__(self, ledger: Ledger, node: Node, card: Device, own_fifo: int) -> None:
        self._ledger = ledger
        self._folder = ledger.folder
        self._node = node
        self._card = card
        self._fifo = own_fifo
        self._leases = Leases(ledger, card.uuid)
        self._owners = Owners(card.uuid, self._leases)
        self._saved = measurements.load(self._folder, card.uuid)
        self._meter: Meter | None = None
        self._is_driver_quick = False
        self._last_sample = -math.inf
        self._last_survey = time.monotonic()

    def run(self) -> None:
        try:
            self._leases.refresh()
            while self._await_next_sample():
                signal.alarm(probe.LIMIT_SECONDS)  # Its default action ends the process.
                self._record(self._read())
                if time.monotonic() - self._last_survey > intervals.SURVEY:
                    self._survey()
                signal.alarm(0)
        finally:
            # Make way for the next sampler first, since the driver may be slow to let go.
            self.resign()
            signal.alarm(probe.LIMIT_SECONDS)
            self._close_meter()

    def note_fault(self, fault: str) -> None:
        """In place of `run`, for a card that cannot be opened. A later sampler tries again."""
        self._leases.refresh()
        self._record(Reading(fault=fault))
        self.resign()

    def resign(self) -> None:
        if self._has_fifo():
            self._folder.remove(files.sampler_fifo(self._card.uuid))
        os.close(self._fifo)

    def _await_next_sample(self) -> bool:
        """Returns False once the card has no keeper left, or this is no longer its sampler."""
        while self._leases.keeper_fifos:
            left = self._last_sample + self._pause() - time.monotonic()
            if watch.ready([self._fifo, *self._leases.keeper_fifos], left):
                fifo.receive(self._fifo)
                self._leases.refresh()
            if time.monotonic() >= self._last_sample + self._pause():
                return bool(self._leases.keeper_fifos) and self._has_fifo()
        return False

    def _pause(self) -> float:
        youngest = max((lease.since for lease in self._leases.holders), default=0)
        age = (time.time_ns() - youngest) / 10**9
        return max(min(age * _PART_OF_AGE, intervals.SAMPLE), intervals.FIRST_SAMPLE)

    def _has_fifo(self) -> bool:
        """If the FIFO was deleted, or its folder moved, a keeper starts another sampler."""
        with suppress(OSError):
            named = os.lstat(os.path.join(self._folder.path, files.sampler_fifo(self._card.uuid)))
            return os.path.samestat(named, os.fstat(self._fifo))
        return False

    def _read(self) -> Reading:
        if self._meter:
            return self._meter.read()
        vendor = vendors.get(self._card.vendor)
        vendor.load()
        began = time.monotonic()
        self._meter = vendor.meter(self._card)
        reading = self._meter.read()
        self._is_driver_quick = time.monotonic() - began < _QUICK_SECONDS
        return reading

    def _record(self, reading: Reading) -> None:
        uuid, saved = self._card.uuid, self._saved
        now, self._last_sample = time.time_ns(), time.monotonic()

        owners = self._owners.of(portions.pids_in(reading))
        holders = self._leases.holders
        divided = portions.divide(reading, uuid, holders, owners)
        usages = {key: each for key, each in saved.usages.items() if self._keeps(key, each, now)}
        for lease in holders:
            before, portion = usages.get(lease.id, Usage(sampled=lease.since)), divided[lease.id]
            usages[lease.id] = totals.add_to_usage(before, portion, lease.since, now)._replace(
                is_above_share=before.is_above_share or self._exceeds(lease, portion.memory),
                fault=before.fault or reading.fault,
            )
        card = totals.add_to_card(saved.card, reading, now)
        self._saved = CardFile(card=card, usages=usages, other_cards=saved.other_cards)
        self._save([(owner.visitor, uuid) for owner in owners.values() if owner.visitor])
        self._raise_estimates()

    def _raise_estimates(self) -> None:
        """Have `--memory auto` allow for the peak of each running job that outgrows its kind."""
        leases = [e for e in self._leases.holders if e.caller.kind and len(e.cards) == 1]
        if not leases:
            return
        known = estimates.read(self._folder)
        for lease in leases:
            kind = lease.caller.kind
            peak = measurements.joined(self._saved.usages[lease.id].parts)[0] or 0
            if known.of(kind).with_peak(peak) != known.of(kind):
                with suppress(Refusal, OSError), self._ledger.change(deadline=0) as change:
                    change.note_estimate(kind, partial(Estimate.with_peak, peak=peak))

    def _survey(self) -> None:
        self._last_survey = time.monotonic()
        cards = survey.cards_for(self._card, self._node, self._folder)
        if cards and self._is_driver_quick:
            self._close_meter()  # NVML does not survive a fork. The next sample opens it again.
            signal.alarm(0)  # The probe has a limit of its own.
            with suppress(Refusal):
                self._save(survey.visitors(cards, self._node, self._leases))

    def _exceeds(self, lease: Lease, memory: int | None) -> bool:
        share, size = lease.cards[self._card.uuid], self._card.memory
        return bool(memory and size and share < WHOLE and memory * WHOLE > size * share)

    def _keeps(self, lease_id: str, usage: Usage, now: int) -> bool:
        """A usage is kept until its lease is in the history, and a moment longer."""
        return abs(now - usage.sampled) < LONGEST_GAP or self._is_recorded(lease_id)

    def _is_recorded(self, lease_id: str) -> bool:
        return self._ledger.has(lease_id, Kind.LEASE, Kind.ENDED)

    def _save(self, visitors: list[tuple[str, str]]) -> None:
        """Write the card's file. `visitors` are leases, each with a card that it was found on."""
        noted = self._saved.other_cards
        other_cards = {key: cards for key, cards in noted.items() if self._is_recorded(key)}
        for lease_id, uuid in visitors:
            other_cards[lease_id] = tuple(sorted({*other_cards.get(lease_id, ()), uuid}))
        self._saved = self._saved._replace(other_cards=other_cards)
        # If the disk is full, or a sweep takes the draft, the next sample writes all of it again.
        with suppress(OSError):
            measurements.save(self._folder, self._card.uuid, self._saved)

    def _close_meter(self) -> None:
        if self._meter:
            self._meter.close()
            self._meter = None
