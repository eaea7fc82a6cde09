"""End the work of one lease: with TERM, and with KILL once the grace is over."""

import math
import signal
import time
from collections.abc import Collection
from contextlib import closing, suppress
from threading import Thread

from gpuwrap import runtimes
from gpuwrap.jobs import ownership
from gpuwrap.jobs.ownership import ProcessTable
from gpuwrap.ledger import work
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import Phase, Tracker
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.system import namespaces
from gpuwrap.system.processes import Process
from gpuwrap.system.watch import Watch

# A client gets this long to clean up and exit by itself, once its container has ended.
_CLIENT_SECONDS = 3
# Its arguments are a signal's name, then PID:START for each process, so that no reused PID matches.
_KILL_INSIDE = """
name=$1; shift
for each; do
    read -r line <"/proc/${each%:*}/stat" || continue
    set -- ${line##*) }
    [ "${20}" = "${each#*:}" ] && kill -s "$name" "${each%:*}"
done
"""


class Termination:
    """Call `look` and then `act`, again and again until no work is left."""

    def __init__(self, lease: Lease, deadline: float, environment: dict[str, str]) -> None:
        """`deadline` is the end of the grace, on the monotonic clock."""
        self._lease, self._deadline, self._environment = lease, deadline, environment
        self.trouble = ""
        """Why the work could not be reached, the last time that it could not."""
        self._tracker: Tracker | None = None
        self._processes: set[Process] = set()
        self._container = self._entered = ""
        """The id of the container to stop, and of the one in which to signal the processes."""
        self._warned: set[Process] = set()
        """Those that have had their TERM."""
        self._out_of_reach: set[Process] = set()
        self._stops: dict[str, Thread] = {}
        self._spares_client_until = 0.0

    def look(self, lease: Lease | None, others: Collection[Lease], table: ProcessTable) -> bool:
        """Find what is proved to be the lease's work. Returns whether any of it can be ended.

        `lease` is None once it has ended. A process that has lost its parent may still be left.
        """
        self._container, self._processes = "", table.remaining(self._processes, self._lease)
        if lease:
            self._lease = lease
            self._look_at_lease(lease, others, table)
        return bool(self._container or self._processes - self._out_of_reach)

    def act(self) -> None:
        left = self._deadline - time.monotonic()
        stop = self._stops.get(self._container)
        if self._container and not (stop and stop.is_alive()):
            grace = max(math.ceil(left), 0)
            stop = Thread(target=self._stop, args=(self._container, grace), daemon=True)
            self._stops[self._container] = stop
            stop.start()
        if self._warned and left <= 0:
            self._send(signal.SIGKILL)
        # While any that was warned lives, a new process may be part of its cleaning up.
        elif self._warned.isdisjoint(self._processes):
            self._warned |= self._processes
            self._send(signal.SIGTERM)
            self._send(signal.SIGCONT)

    def _look_at_lease(self, lease: Lease, others: Collection[Lease], table: ProcessTable) -> None:
        if lease.container:
            try:
                self._look_at_container(lease, others, table)
            except Unreachable as error:
                self.trouble = error.fault
                self._processes |= table.named(lease.container.process, lease)
                self._spares_client_until = math.inf  # Its end would not end the container.
        if lease.work.covers_descendants:
            self._processes |= table.on_host(lease)
        elif time.monotonic() > self._spares_client_until:
            self._processes |= table.caller(lease)

    def _look_at_container(
        self, lease: Lease, others: Collection[Lease], table: ProcessTable
    ) -> None:
        assert lease.container
        container, is_active = lease.container, False
        if isinstance(lease.work, work.Instance):
            self._processes |= table.named(container.process, lease)
            is_active = bool(self._processes)
        else:
            runtime = runtimes.get(container.runtime)
            tracker = runtime.tracker(container, lease.caller.uid, self._environment)
            if not tracker:
                raise Unreachable(f"its {container.runtime} cannot be asked from here")
            self._tracker, seen = tracker, tracker.find(lease.id, container)
            is_active = bool(seen and seen.phase in (Phase.ACTIVE, Phase.STRANDED))
            if is_active and container.is_entered:
                self._entered = container.id
                self._processes |= table.in_container(tracker, lease)
            elif is_active and seen and ownership.has_container(lease, seen, others):
                self._container = seen.container.id
        if is_active or self._spares_client_until == math.inf:
            self._spares_client_until = time.monotonic() + _CLIENT_SECONDS

    def _stop(self, container_id: str, grace: int) -> None:
        assert self._tracker
        try:
            self._tracker.stop(container_id, grace)
        except Unreachable as error:
            self.trouble = error.fault

    def _send(self, number: signal.Signals) -> None:
        """Signal parents first, so that a shell does not go on to its next command."""
        in_order = sorted(self._processes, key=lambda process: (process.start, process.pid))
        if number == signal.SIGKILL:
            # A conmon ends with its container. Without it, Podman takes that to be running.
            in_order = [process for process in in_order if not ownership.is_conmon(process.pid)]
        denied = [process for process in in_order if not _try_sending(process, number)]
        if not denied:
            return
        self.trouble = f"you may not signal its process {denied[0].pid}"
        if self._entered and self._tracker:
            inside = [f"{namespaces.inner_pid(e.pid) or e.pid}:{e.start}" for e in denied]
            words = ["sh", "-c", _KILL_INSIDE, "sh", number.name.removeprefix("SIG"), *inside]
            with suppress(Unreachable):  # The container may have no shell.
                self._tracker.execute(self._entered, words)
                return
        self._out_of_reach.update(denied)


def _try_sending(process: Process, number: int) -> bool:
    """Signal a process if it still lives. Returns False if we may not."""
    try:
        if watch := Watch.on(process):
            with closing(watch):
                watch.send(number)
    except PermissionError:
        return False
    return True
