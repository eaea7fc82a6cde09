"""Find an instance of Apptainer or Singularity, which has a name but neither an id nor labels."""

import os
import re

from gpuwrap.runtimes.client import documents
from gpuwrap.runtimes.container import Container, ContainerStatus, Phase, Tracker
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.system import processes
from gpuwrap.system.processes import Process


class Instances(Tracker):
    def __init__(self, path: str, environment: dict[str, str]) -> None:
        self._path = os.path.abspath(path)
        self._environment = environment

    def find(self, lease: str, container: Container) -> ContainerStatus | None:
        if (pid := self.pids().get(container.name)) is None:
            return None
        process = Process.find(pid)
        if process and not _is_of(lease, container, process):
            return None  # The name was taken, and so this lease's start has failed.
        return ContainerStatus(container._replace(process=process), Phase.ACTIVE)

    def find_among(
        self, name: str, containers: dict[str, Container]
    ) -> tuple[str, Container] | None:
        """Which of these, by lease id, is the instance that this runtime knows by that name.

        Apptainer and Singularity each have their own names, and so has each configuration folder.
        """
        if (pid := self.pids().get(name)) and (process := Process.find(pid)):
            for lease, container in containers.items():
                if container.process in (None, process) and _is_of(lease, container, process):
                    return lease, container._replace(process=process)
        return None

    def pids(self) -> dict[str, int]:
        """The first process of each of this user's instances, by name."""
        try:
            # spython's `Client.instances` runs whichever `singularity` is on PATH, which may be
            # a shim or the other product, and reports a failure as an empty list.
            # spython has no timeout. A listing reads only this user's files, so it hangs only where
            # the launch itself would. While it holds up a keeper, others judge the lease by /proc.
            from spython.utils import run_command

            words = [self._path, "instance", "list", "--json"]
            answer = run_command(words, quiet=True, environ=self._environment)
            printed = (value for value, _ in documents(answer["message"][0]))
            (listed,) = (each["instances"] for each in printed if "instances" in each)
            return {each["instance"]: int(each["pid"]) for each in listed or []}
        except (ImportError, OSError, ValueError, LookupError, TypeError) as error:
            raise Unreachable("the runtime does not list its instances") from error


def expected(name: str) -> Container:
    """The instance that this process is about to start."""
    return Container("apptainer", "", name=name, not_before=processes.ticks_since_boot())


def _is_of(lease: str, container: Container, process: Process) -> bool:
    """Whether a process of an instance with the right name comes from this lease's start."""
    variables = _variables(process.pid)
    # Two starts can race for one name. A setuid starter hides its variables, so time decides.
    is_anothers = b"GPUWRAP_LEASE" in variables and lease.encode() not in variables
    return process.start >= container.not_before and not is_anothers


def has_processes(lease: str, uid: int, container: Container) -> bool:
    """Whether the kernel shows the lease's instance, or anything that may yet start it."""
    title = b"[%s]" % os.fsencode(container.name)  # As in `Apptainer instance: ada [db]`.
    for pid in processes.pids():
        process = Process.find(pid)
        if not process or process.start < container.not_before or pid == os.getpid():
            continue
        first = processes.read(pid, "cmdline").partition(b"\0")[0]
        if b"instance: " in first and first.endswith(title):
            if processes.real_uid(pid) in (uid, 0) and _is_of(lease, container, process):
                return True
        elif re.search(rb'GPUWRAP_LEASE(=|":")' + lease.encode(), _variables(pid)):
            return True
    return False


def _variables(pid: int) -> bytes:
    """The starter has the job's variables inside its configuration, which it cuts into pieces."""
    return re.sub(rb"\0ENGINE_CONFIG[0-9]+=", b"", processes.read(pid, "environ"))
