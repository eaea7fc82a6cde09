"""Prove that a process or a container belongs to a lease.

A record is only a claim: its owner can write any PID or container into it. What counts is what the
kernel shows of a process, and what a runtime says of a container.
"""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import ContainerStatus, Tracker
from gpuwrap.runtimes.oci.tracker import OciTracker
from gpuwrap.system import descendants, processes
from gpuwrap.system.processes import Process


class ProcessTable:
    """The processes that live at one moment, and whose they are."""

    def __init__(self, folder: Folder, records: dict[Process, set[int]]) -> None:
        """`records` has, for each process that a live record names, the owners of those records."""
        self._folder, self._records = folder, records
        pids = processes.pids() if processes.proc_is_ours() else ()
        stats = {pid: processes.stat(pid) for pid in pids if pid != os.getpid()}
        self._stats = {pid: stat for pid, stat in stats.items() if stat and stat.life.alive}
        self._children: dict[int, list[int]] = {}
        for pid, stat in self._stats.items():
            self._children.setdefault(stat.parent, []).append(pid)

    def on_host(self, lease: Lease) -> set[Process]:
        """A job's own process, and all that have its tag or, if it has none, its variable."""
        marked = (pid for pid in self._stats if self._is_marked(pid, lease))
        own = self.with_descendants((pid for pid in marked if _is_owners(pid, lease)), lease)
        return own | self.caller(lease)

    def caller(self, lease: Lease) -> set[Process]:
        """The process that took the lease, such as a runtime's client, with its descendants."""
        return set() if lease.caller.is_gone else self.named(lease.caller.process, lease)

    def named(self, process: Process | None, lease: Lease) -> set[Process]:
        """A process that the record names, with its descendants, if it is really the lease's."""
        if not (process and self._has(process) and _is_owners(process.pid, lease)):
            return set()
        if _mentions(process.pid, lease) or self._is_watched_by_keeper(process.pid, lease):
            return self.with_descendants([process.pid], lease)
        return set()

    def remaining(self, proved: Iterable[Process], lease: Lease) -> set[Process]:
        """Those of a lease's processes that still live, with their descendants."""
        return self.with_descendants((each.pid for each in proved if self._has(each)), lease)

    def in_container(self, tracker: Tracker, lease: Lease) -> set[Process]:
        """The processes of a command that `docker exec` has started, which have its variable."""
        assert lease.container and isinstance(tracker, OciTracker)
        found = tracker.inspect(lease.container.id)
        if not (found and found["State"]["Running"]):
            return set()
        variable = f"GPUWRAP_LEASE={lease.id}".encode()
        listed = [pid for pid, text in tracker.commands(found).items() if variable in text]
        # The daemon's PIDs may be those of another namespace than ours.
        here = [
            pid
            for pid in listed
            if descendants.has_variable(pid, lease.id)
            or found["Id"].encode() in processes.read(pid, "cgroup")
        ]
        return self.with_descendants(here, lease)

    def with_descendants(self, pids: Iterable[int], lease: Lease) -> set[Process]:
        """These processes and their descendants, but no helper, and none of another job's."""
        found: set[Process] = set()
        pending = [pid for pid in pids if pid in self._stats]
        while pending:
            process = self._process(pending.pop())
            is_helper = self._stats[process.pid].name in descendants.HELPERS
            if not (process in found or is_helper or self._is_anothers(process, lease)):
                found.add(process)
                pending += self._children.get(process.pid, ())
        return found

    def _has(self, process: Process) -> bool:
        return process.pid in self._stats and self._process(process.pid) == process

    def _process(self, pid: int) -> Process:
        return Process(pid=pid, start=self._stats[pid].start, view=processes.view())

    def _is_marked(self, pid: int, lease: Lease) -> bool:
        if descendants.has_tag(pid, lease.id):
            return True
        return lease.caller.by_variable and descendants.has_variable(pid, lease.id)

    def _is_anothers(self, process: Process, lease: Lease) -> bool:
        """Whether the process has a record of its own, by which it is ended if it is a task."""
        if process == lease.caller.process or descendants.has_tag(process.pid, lease.id):
            return False
        return lease.caller.uid in self._records.get(process, ())

    def _is_watched_by_keeper(self, pid: int, lease: Lease) -> bool:
        """Whether the lease's keeper has the process open, as it has since before any edit.

        A program that calls `gpuwrap.lease` has no other mark.
        """
        with suppress(OSError):
            wanted = [self._folder.status(lease.fifo), os.stat(f"/proc/{pid}/stat")]
            files = {(each.st_dev, each.st_ino) for each in wanted if each}
            keepers = [e for e, stat in self._stats.items() if stat.name == "gpuwrap-keeper"]
            own = (each for each in keepers if _is_owners(each, lease))
            return all(wanted) and any(files <= _open_files(each) for each in own)
        return False


def has_container(lease: Lease, seen: ContainerStatus, others: Collection[Lease]) -> bool:
    """Whether a container that its runtime has shown is this lease's, and none of the `others`.

    A container that was started again keeps the label of its first lease, which any record can
    claim. Such a claim counts only if it is the only one.
    """
    if seen.made_for == lease.id:
        return True
    rivals = [each for each in others if each.id != lease.id and each.mark == seen.made_for]
    is_disputed = any(not (each.container and each.container.is_entered) for each in rivals)
    return seen.made_for == lease.mark and not is_disputed


def is_conmon(pid: int) -> bool:
    """Whether a process is the monitor that Podman runs beside each container."""
    stat = processes.stat(pid)
    return bool(stat and stat.name == "conmon")


def _is_owners(pid: int, lease: Lease) -> bool:
    """Only root's job can start a process as any user."""
    return lease.caller.uid in (0, processes.real_uid(pid))


def _mentions(pid: int, lease: Lease) -> bool:
    """Whether a process has the lease's id on its line, as a client has, or in its variables."""
    if re.search(
        rb"(gpuwrap\.lease|GPUWRAP_LEASE)=%s\0" % lease.id.encode(), processes.read(pid, "cmdline")
    ):
        return True
    # Apptainer's starter has the variables inside its configuration, which it cuts into pieces.
    variables = re.sub(rb"\0ENGINE_CONFIG[0-9]+=", b"", processes.read(pid, "environ"))
    return bool(re.search(rb'GPUWRAP_LEASE(=|":")' + lease.id.encode(), variables))


def _open_files(pid: int) -> set[tuple[int, int]]:
    """The device and inode of each file that a process has open, if we may look."""
    found = set()
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                status = os.stat(f"/proc/{pid}/fd/{name}")
                found.add((status.st_dev, status.st_ino))
    return found
