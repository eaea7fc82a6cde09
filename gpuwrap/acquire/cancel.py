"""Cancel a launch that still waits.

Engines cancel a task by stopping its container, or by ending its shell. A waiter has no container
yet and gets no signal, so it listens on a FIFO named after its container, and watches the shell.
"""

import os
import time
from collections.abc import Iterable

from gpuwrap.acquire import arrivals
from gpuwrap.acquire.cidfile import Placeholder
from gpuwrap.console import Console, quoted
from gpuwrap.errors import Cancelled
from gpuwrap.ledger import fifo
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.system.processes import Process
from gpuwrap.system.watch import Watch, wait_for_events

# How long `stop` waits for a launch that it has caught between its grant and its container's start.
_START_SECONDS = 30
_START_PAUSE = 0.02


class QueueAgain(Exception):
    """What a launch waits for has changed, so it leaves the queue and asks anew."""


class Cancellation:
    """The waiter's side. As a context manager, it removes its files when the wait is over."""

    def __init__(
        self,
        name: str = "",
        parents: Iterable[int] = (),
        cancel_file: str = "",
        *,
        aliases: Iterable[str] = (),
        cidfile: str = "",
        caller: int | None = None,
    ) -> None:
        """`caller` is a descriptor that becomes readable when whoever asked no longer waits."""
        self._callers = [] if caller is None else [caller]
        self.name = name
        self.cancel_file = cancel_file
        self._placeholder = Placeholder(cidfile) if cidfile else None
        in_cidfile = self._placeholder.name if self._placeholder else ""
        self.names = list(dict.fromkeys(filter(None, [name, *aliases, in_cidfile])))
        """Every name by which `stop` may cancel the launch."""
        self._parents = [(found := Process.find(pid)) and Watch.on(found) for pid in parents]
        self._fifos: list[tuple[Folder, str, int]] = []

    def __enter__(self) -> "Cancellation":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._placeholder:
            self._placeholder.remove()
        # After a grant the FIFOs stay, closed by exec, and their names lead `stop` to the lease.
        for folder, name, _descriptor in self._fifos if failure else ():
            folder.remove(name)

    def listen(self, ledger: Ledger, key: str, deadline: float, console: Console) -> None:
        with ledger.locked(deadline, console.note):
            for name in (key + _suffix(each) for each in self.names):
                self._fifos.append((ledger.folder, name, fifo.create(ledger.folder, name)))

    def announce(self) -> None:
        """Once the launch has to wait, give its --cidfile a name by which to cancel it."""
        if self._placeholder:
            self._placeholder.write()

    @property
    def descriptors(self) -> list[int]:
        """These become readable when there is something for `check` to find."""
        pidfds = [watch.pidfd for watch in self._parents if watch and watch.pidfd is not None]
        return [*pidfds, *self._callers, *(descriptor for _, _, descriptor in self._fifos)]

    def check(self) -> None:
        if self.cancel_file and os.path.exists(self.cancel_file):
            raise Cancelled("the pipeline was interrupted, so this task will not run")
        if self._fifos and wait_for_events([descriptor for _, _, descriptor in self._fifos], 0):
            who = quoted(self.name) if self.name else "this launch"
            raise Cancelled(f"{who} was stopped while it waited, and will not run")
        if not all(watch and not watch.ended() for watch in self._parents):
            raise Cancelled("the task's shell ended while it waited, so it will not run")
        if self._callers and wait_for_events(self._callers, 0):
            raise Cancelled("the program no longer waits")


def cancel(path: str, names: list[str]) -> dict[str, str]:
    """Cancel this user's waiters that go by these names.

    Returns each name that belonged to a launch. A launch that had its cards already is left to
    start, and its name maps to its container's id. A cancelled one's maps to "".
    """
    arrivals.await_listening(names)
    if not os.path.isdir(path):
        return {}
    folder = Folder(path, create=False)
    suffixes = {_suffix(name): name for name in names}

    def listed() -> list[str]:
        return [e for e in folder.names() if e[16:] in suffixes and _is_mine(folder, e)]

    found: dict[str, str] = {}
    deadline = time.monotonic() + _START_SECONDS
    with folder.explained():
        ends = {entry: fifo.open_writer(folder, entry) for entry in listed()}
        for entry in ends:  # Cancel all before waiting, or the next could start as one leaves.
            fifo.wake(folder, entry)
        for entry, end in ends.items():
            if end is not None:
                wait_for_events([end], deadline - time.monotonic())
                os.close(end)
                found[suffixes[entry[16:]]] = ""
        for entry in listed():  # List again: a `start` makes new FIFOs with its containers' leases.
            while _is_starting(folder, entry[:16]) and time.monotonic() < deadline:
                time.sleep(_START_PAUSE)
            if (lease := Ledger(folder).find(entry[:16])) and lease.container:
                found[suffixes[entry[16:]]] = lease.container.id
    return found


def _is_mine(folder: Folder, name: str) -> bool:
    """Anyone can make a FIFO of any name, which must not keep a container from being stopped."""
    found = folder.status(name)
    return found is not None and found.st_uid == os.geteuid()


def _is_starting(folder: Folder, key: str) -> bool:
    """Whether the lease has a client, but as yet no container for the runtime to stop."""
    lease = Ledger(folder).find(key)
    if not lease or not lease.container or lease.container.process:
        return False
    return lease.caller.process.life().alive


def _suffix(name: str) -> str:
    """A digest, since a command's arguments may be secret and everyone can list the folder."""
    from hashlib import sha256

    return ".name-" + sha256(os.fsencode(f"{os.geteuid()} {name.lstrip('/')}")).hexdigest()[:16]
