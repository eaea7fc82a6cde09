"""A cache of the node's cards, so that a launch need not ask a slow driver about every card.

The cache only suggests which cards to ask about. No card is granted until the driver has confirmed
it, and after any difference every card is read again. Each user has their own file for each view of
the node, and reads nobody else's.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from zlib import crc32

from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe, schedulers, vendors
from gpuwrap.gpus.device import Device, Node, Use
from gpuwrap.gpus.vendor import Progress
from gpuwrap.ledger import codec, files
from gpuwrap.ledger.folder import LARGEST_RECORD, Folder, is_private

_MOST_FILES = 64
_LOCK_PAUSE = 0.05
_DECODER = codec.Decoder()


class CardCache:
    def __init__(self, state: str, environment: dict[str, str], deadline: float = 0) -> None:
        """Until `deadline`, a driver that is busy answering other launches is waited for."""
        self._deadline = deadline
        self._state = state
        # In two scheduler jobs, different cards are both number 0.
        view = vendors.device_files() or schedulers.job(environment)
        self._key = ascii([os.geteuid(), view, *Device._fields, *Node._fields])
        self._name = files.card_cache(crc32(self._key.encode()))

    def load(self) -> Node | None:
        """The node as it was saved. Its `uses` are the strangers that were last seen."""
        with self._open(create=False) as file:
            return self._read(file)

    def check(
        self,
        known: Node | None,
        cards: Iterable[Device],
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Node:
        """The node as it is now. The driver is asked about `cards` alone, if all is as `known`."""
        return probe.ask(partial(self._check, known, tuple(cards)), meanwhile, self._serves_others)

    def discover(self, *, topology: bool = False, activity: bool = False) -> Node:
        """Ask about every card, and save nothing. A cache that proves wrong is deleted."""
        saved, node = self.load(), probe.discover(topology=topology, activity=activity)
        if saved and not saved.has_same_cards(node):
            self._remove(*self._times())
        return node

    def note_strangers(self, uses: dict[str, list[Use]]) -> None:
        """Save who computes on these cards without a lease, so that idle cards are tried first."""
        with self._open(create=False) as file, suppress(OSError, ValueError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if saved := self._read(file):
                merged = {card: listed for card, listed in (saved.uses | uses).items() if listed}
                self._write(file, saved._replace(uses=merged))

    def _check(self, known: Node | None, cards: tuple[Device, ...], report: Progress) -> Node:
        """This runs in the probe's child, which no Ctrl-Z stops while it has the file's lock."""

        def progress() -> None:
            report()
            with suppress(OSError):
                os.utime(f"{self._state}/{self._name}", follow_symlinks=False)

        def is_known(node: Node | None) -> bool:
            return bool(known and node and node.has_same_cards(known))

        if known and is_known(self.load()) and (node := probe.some_cards(progress, known, cards)):
            return node
        # Of many launches that come here together, one reads every card and the others wait for it.
        with self._open(create=True) as file:
            with suppress(OSError, ValueError):
                _await_lock(file, report)
            saved = self._read(file)
            if saved and not is_known(saved):
                sample = cards or saved.devices[:1]
                if node := probe.some_cards(progress, saved, sample):
                    return node
            node = probe.every_card(progress, topology=True)
            self._replace(file, saved, node)
            return node

    def _replace(self, file: int, saved: Node | None, node: Node) -> None:
        if not node.signature:
            self._remove(self._name)
            return
        self._write(file, node._replace(uses={}))
        times = self._times()
        others = sorted(times.keys() - {self._name}, key=times.__getitem__, reverse=True)
        # Other users cannot notice a change that leaves the signature alone, so drop their files.
        is_hidden = saved and saved.signature == node.signature and not saved.has_same_cards(node)
        self._remove(*others[0 if is_hidden else _MOST_FILES - 1 :])

    def _serves_others(self) -> bool:
        quiet = abs(time.time() - max(self._times().values(), default=0))
        return time.monotonic() < self._deadline and quiet < probe.LIMIT_SECONDS

    @contextmanager
    def _open(self, *, create: bool) -> Iterator[int]:
        """The descriptor of our own file. It is -1 if there can be no cache."""
        file = -1
        with suppress(OSError, Refusal), Folder(self._state, create=create) as folder:
            if create and (found := folder.status(self._name)) and not is_private(found):
                folder.remove(self._name)
            file = folder.open(self._name, os.O_RDWR | (os.O_CREAT if create else 0))
        try:
            yield file if file >= 0 and is_private(os.fstat(file)) else -1
        finally:
            if file >= 0:
                os.close(file)

    def _read(self, file: int) -> Node | None:
        """A file that is damaged, or being written, counts as none."""
        try:
            checksum, key, fields = json.loads(os.pread(file, LARGEST_RECORD, 0))
            if key != self._key or checksum != crc32(json.dumps(fields).encode()):
                return None
            return _DECODER.decode(Node, fields)._replace(activity={})
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def _write(self, file: int, node: Node) -> None:
        fields = codec.to_json(node)
        data = json.dumps([crc32(json.dumps(fields).encode()), self._key, fields]).encode()
        with suppress(OSError):
            os.ftruncate(file, os.pwrite(file, data, 0))

    def _times(self) -> dict[str, float]:
        """When the driver last answered the owner of each file."""
        with suppress(OSError, Refusal), Folder(self._state, create=False) as folder:
            names = files.card_caches(folder.names())
            return {name: found.st_mtime for name in names if (found := folder.status(name))}
        return {}

    def _remove(self, *names: str) -> None:
        with suppress(Refusal), Folder(self._state, create=False) as folder:
            folder.remove(*names)


def _await_lock(file: int, report: Progress) -> None:
    """Lock the file, or go on unlocked if the holder makes no progress and may be stuck."""
    touched, since = None, time.monotonic()
    while time.monotonic() - since < probe.LIMIT_SECONDS * 2 / 3:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(file).st_size:
                os.utime(file, (0, 0))  # Its time means "the driver answered", which it has not.
            return
        modified = os.fstat(file).st_mtime_ns
        if modified != touched:
            touched, since = modified, time.monotonic()
        time.sleep(_LOCK_PAUSE)
    report()
