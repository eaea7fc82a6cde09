"""Cancel a launch that still waits.

Engines cancel a task by stopping its container, or by ending its shell. A waiter has no container
yet and gets no signal, so it listens on a FIFO named after its container, and watches the shell.
It also leaves when its ssh connection drops.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from gpuwrap.acquire import arrivals
from gpuwrap.acquire.cidfile import Placeholder
from gpuwrap.console import Console, quoted, say
from gpuwrap.errors import Cancelled, Refusal
from gpuwrap.ledger import fifo, files
from gpuwrap.ledger.files import File
from gpuwrap.ledger.folder import Folder, despite_deletion
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Lease
from gpuwrap.system.processes import Process
from gpuwrap.system.watch import Watch, wait_for_events

if TYPE_CHECKING:
    from gpuwrap.acquire.connection import Connection

# How long `stop` waits for a launch that it has caught between its grant and its container's start.
_START_SECONDS = 30
_START_PAUSE = 0.02


class _NameFifo(NamedTuple):
    ledger: Ledger
    job_id: str
    name: str
    descriptor: int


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
        self.names = self._with_placeholder([name, *aliases])
        """Every name by which `stop` may cancel the launch."""
        self._parents = [(found := Process.find(pid)) and Watch.on(found) for pid in parents]
        self._fifos: list[_NameFifo] = []
        self._listener: tuple[Ledger, str, float, Console] | None = None
        """The arguments of the last `listen`."""
        self._connection = _connection_without_terminal()
        self._has_waited = False

    def __enter__(self) -> "Cancellation":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._placeholder:
            self._placeholder.remove()
        # After a grant the FIFOs stay, closed by exec, and their names lead `stop` to the lease.
        if failure:
            for each in self._fifos:
                each.ledger.remove_name_fifo(each.job_id, each.name)

    def listen(self, ledger: Ledger, job_id: str, deadline: float, console: Console) -> None:
        """Make a FIFO for each name, through which `cancel` reaches the job with this id."""
        self._listener = ledger, job_id, deadline, console
        despite_deletion(lambda: self._make_fifos(ledger, job_id, deadline, console))

    def _make_fifos(self, ledger: Ledger, job_id: str, deadline: float, console: Console) -> None:
        made = {each.name for each in self._fifos if each.job_id == job_id}
        if new := [name for name in self.names if name not in made]:
            with ledger.change(deadline, console.note) as change:
                for name in new:
                    descriptor = change.add_name_fifo(job_id, name)
                    self._fifos.append(_NameFifo(ledger, job_id, name, descriptor))

    def rename(self, names: Iterable[str]) -> None:
        """Go by these names from now on. Call this outside any transaction.

        Raises `Cancelled` if the launch was cancelled under an old name.
        """
        self.names = self._with_placeholder(names)
        if self._listener:
            self.listen(*self._listener)
        dropped = [each for each in self._fifos if each.name not in self.names]
        for each in dropped:
            each.ledger.remove_name_fifo(each.job_id, each.name)
        self._check_fifos()
        for each in dropped:
            self._fifos.remove(each)
            os.close(each.descriptor)

    def announce(self) -> None:
        """Once the launch has to wait, give its --cidfile a name by which to cancel it."""
        self._has_waited = True
        if self._placeholder:
            self._placeholder.write()

    @property
    def descriptors(self) -> list[int]:
        """These become readable when there is something for `check` to find."""
        over_ssh = self._connection.descriptors if self._connection else []
        pidfds = [watch.pidfd for watch in self._parents if watch and watch.pidfd is not None]
        return [*pidfds, *self._callers, *over_ssh, *(each.descriptor for each in self._fifos)]

    def check(self) -> None:
        if self.cancel_file and os.path.exists(self.cancel_file):
            raise Cancelled("the pipeline was interrupted, so this task will not run")
        self._check_fifos()
        if not all(watch and not watch.ended() for watch in self._parents):
            raise Cancelled("the task's shell ended while it waited, so it will not run")
        if self._callers and wait_for_events(self._callers, 0):
            raise Cancelled("the program no longer waits")
        if self._has_waited and self._connection and self._connection.has_dropped():
            raise Cancelled(
                "the ssh connection dropped while this launch waited, so it will not run",
                "To outlive a connection, use --detach.",
            )

    def _check_fifos(self) -> None:
        if self._fifos and wait_for_events([each.descriptor for each in self._fifos], 0):
            who = quoted(self.name) if self.name else "this launch"
            raise Cancelled(f"{who} was stopped while it waited, and will not run")

    def _with_placeholder(self, names: Iterable[str]) -> list[str]:
        in_cidfile = self._placeholder.name if self._placeholder else ""
        return list(dict.fromkeys(filter(None, [*names, in_cidfile])))


def _connection_without_terminal() -> "Connection | None":
    if "SSH_CONNECTION" not in os.environ or "SSH_TTY" in os.environ:
        return None
    from gpuwrap.acquire.connection import Connection

    return Connection()


@contextmanager
def only_warning() -> Iterator[None]:
    """Report a failure to cancel, and go on: nothing may keep a container from being stopped."""
    try:
        yield
    except (Refusal, OSError) as trouble:
        cause = trouble.fault if isinstance(trouble, Refusal) else trouble
        say(f"no waiting launch was cancelled: {cause}")


def cancel(path: str, names: list[str], *, await_arrivals: bool = True) -> dict[str, str]:
    """Cancel this user's waiters that go by these names.

    Returns each name that belonged to a launch. A launch that had its cards already is left to
    start, and its name maps to its container's id. A cancelled one's maps to "".
    With `await_arrivals`, /proc is first searched for launches too new to listen for this.
    """
    if await_arrivals:
        arrivals.await_listening(names)
    if not os.path.isdir(path):
        return {}
    with Folder(path, create=False) as folder, folder.explained():
        return _cancel(Ledger(folder), {files.name_digest(name): name for name in names})


def _cancel(ledger: Ledger, by_digest: dict[str, str]) -> dict[str, str]:
    folder, found = ledger.folder, {}
    deadline = time.monotonic() + _START_SECONDS
    ends = {file: fifo.open_writer(folder, file.name) for file in _own_fifos(folder, by_digest)}
    for file in ends:  # Cancel all before waiting, or the next could start as one leaves.
        fifo.wake(folder, file.name)
    for file, end in ends.items():
        if end is not None:
            wait_for_events([end], deadline - time.monotonic())
            os.close(end)
            found[by_digest[file.digest]] = ""
    # List again: a `start` makes new FIFOs with its containers' leases.
    for file in _own_fifos(folder, by_digest):
        while _is_starting(ledger.find(file.id)) and time.monotonic() < deadline:
            time.sleep(_START_PAUSE)
        lease = ledger.find(file.id)
        if lease and lease.container:
            found[by_digest[file.digest]] = lease.container.id
    return found


def _own_fifos(folder: Folder, digests: Iterable[str]) -> list[File]:
    """This user's FIFOs for these names. Another's must not keep a container from being stopped."""
    named = (file for file in files.parse(folder.names()) if file.digest in digests)
    statuses = {file: folder.status(file.name) for file in named}
    return [file for file, status in statuses.items() if status and status.st_uid == os.geteuid()]


def _is_starting(lease: Lease | None) -> bool:
    """Whether the lease has a client, but as yet no container for the runtime to stop."""
    if not lease or not lease.container or lease.container.process:
        return False
    return lease.caller.life().alive
