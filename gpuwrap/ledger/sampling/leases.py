"""The leases as a sampler knows them, and the keepers with which it lives and ends."""

import os

from gpuwrap.ledger import fifo, files
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.reader import Reader
from gpuwrap.ledger.records import Lease


class Leases:
    def __init__(self, reader: Reader, card: str) -> None:
        self._reader = reader
        self._card = card
        self._decoded: dict[str, tuple[tuple[int, int], Lease]] = {}
        """By id, each lease with its file's inode and time. It is decoded again if those change."""
        self.every: list[Lease] = []
        """Those on any card or none. Reservations are left out, since no process is theirs."""
        self.holders: list[Lease] = []
        """Those on the sampler's card."""
        self.keeper_fifos: list[int] = []
        """For each holder that has a keeper, a descriptor that is ready once the keeper is gone."""

    def refresh(self) -> None:
        folder, decoded = self._reader.folder, {}
        for lease_id in files.ids(folder.names(), Kind.LEASE):
            if not (status := folder.status(files.name(lease_id, Kind.LEASE))):
                continue
            version = status.st_ino, status.st_mtime_ns
            known = self._decoded.get(lease_id)
            if known and known[0] == version:
                decoded[lease_id] = known
            elif lease := self._reader.find(lease_id):
                decoded[lease_id] = version, lease
        self._decoded = decoded
        self.every = [lease for _, lease in decoded.values() if not lease.is_reservation]
        self.holders = [lease for lease in self.every if self._card in lease.cards]

        for descriptor in self.keeper_fifos:
            os.close(descriptor)
        opened = [fifo.open_writer(folder, lease.fifo) for lease in self.holders]
        self.keeper_fifos = [descriptor for descriptor in opened if descriptor is not None]
