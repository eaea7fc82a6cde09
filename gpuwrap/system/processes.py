"""What the kernel proves about a process."""

import os
import pwd
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Annotated, NamedTuple
from zlib import crc32

from gpuwrap.errors import Refusal

# In `Stat.flags`: the kernel's PF_EXITING, PF_FORKNOEXEC and PF_KTHREAD.
EXITING, FORKED_WITHOUT_EXEC, KERNEL_THREAD = 0x4, 0x40, 0x200000


class Life(Enum):
    RUNNING = auto()
    STOPPED = auto()
    DEAD = auto()
    UNSEEN = auto()

    @property
    def alive(self) -> bool:
        return self in (Life.RUNNING, Life.STOPPED)


class Stat(NamedTuple):
    name: str
    life: Life
    start: int
    parent: int
    flags: int
    session: int

    @classmethod
    def parse(cls, line: bytes) -> "Stat":
        """Read a line of /proc/PID/stat."""
        head, _, tail = line.rpartition(b") ")
        fields = tail.split()
        state, threads, start = fields[0], int(fields[17]), int(fields[19])
        # A main thread that has exited shows as a zombie while the other threads work on.
        if state in b"ZX" and threads <= 1:
            life = Life.DEAD
        else:
            life = Life.STOPPED if state == b"T" else Life.RUNNING
        name = os.fsdecode(head.partition(b"(")[2])
        parent, session, flags = int(fields[1]), int(fields[3]), int(fields[6])
        return cls(name, life, start, parent, flags, session)


class Process(NamedTuple):
    """A process's identity. The start time tells it from a later one with the same PID."""

    pid: Annotated[int, range(1, 2**31)]
    start: int
    view: str

    @classmethod
    def current(cls) -> "Process":
        return cls(os.getpid(), Stat.parse(read("self", "stat")).start, view())

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        found = stat(pid) if proc_is_ours() else None
        return cls(pid, found.start, view()) if found and found.life.alive else None

    @property
    def in_view(self) -> bool:
        return self.view == view() and proc_is_ours()

    def life(self) -> Life:
        if not self.in_view:
            return Life.UNSEEN
        if found := stat(self.pid):
            return found.life if found.start == self.start else Life.DEAD
        try:
            os.getpgid(self.pid)  # `hidepid` hides a process from /proc, but not from this call.
        except ProcessLookupError:
            return Life.DEAD
        except PermissionError:
            pass
        return Life.UNSEEN


class Boot(NamedTuple):
    """One run of one machine's kernel."""

    host: str
    id: str
    machine: str = ""
    """A checksum of the machine id, which outlasts a change of name. Clones may share it."""

    @property
    def is_current(self) -> bool:
        return self.id == this_boot().id

    @property
    def is_over(self) -> bool:
        return self.host == this_boot().host and not self.is_current


@cache
def this_boot() -> Boot:
    if not (boot := read("sys", "kernel/random/boot_id").decode().strip()):
        # Every lease would seem to date from before a reboot, and so to have ended.
        raise Refusal(
            "cannot read /proc/sys/kernel/random/boot_id, and so cannot tell which jobs still run",
            "Make /proc/sys readable here. In a systemd unit, remove ProcSubset=pid.",
        )
    return Boot(host=os.uname().nodename, id=boot, machine=_machine())


def _machine() -> str:
    for path in "/etc/machine-id", "/var/lib/dbus/machine-id":
        with suppress(OSError), open(path, "rb") as file:
            machine_id = file.read(64).strip()
            if len(machine_id) == 32:  # Until the first boot is over, it is empty or a word.
                return f"{crc32(machine_id):08x}"
    return ""


@cache
def view() -> str:
    """The boot and namespaces that give PIDs and start times their meaning for this process."""
    links = [f"/proc/self/ns/{kind}" for kind in ("pid", "time")]
    return " ".join([this_boot().id, *map(os.readlink, filter(os.path.exists, links))])


@cache
def proc_is_ours() -> bool:
    """False where /proc belongs to another PID namespace, and so tells nothing about our PIDs."""
    return os.readlink("/proc/self") == str(os.getpid())


def read(entry: int | str, name: str) -> bytes:
    """A file in /proc, or nothing if its process is gone or hidden."""
    try:
        with open(f"/proc/{entry}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat(pid: int) -> Stat | None:
    line = read(pid, "stat")
    return Stat.parse(line) if line else None


def pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


def ancestry(pid: int) -> list[int]:
    """This PID, its parent's, and so on, as far as /proc shows them."""
    chain = [pid]
    while (found := stat(chain[-1])) and found.parent:
        chain.append(found.parent)
    return chain


def namespace(pid: int, kind: str) -> str:
    """Empty where we may not look, as at another user's process."""
    try:
        return os.readlink(f"/proc/{pid}/ns/{kind}")
    except OSError:
        return ""


def ticks_since_boot() -> int:
    """The present, on the clock of `Process.start`."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // (10**9 // os.sysconf("SC_CLK_TCK"))


def available_memory() -> float:
    """The part of the machine's memory that new processes can have. 1 if /proc does not say."""
    sizes = dict(line.split()[:2] for line in read(".", "meminfo").splitlines())
    total, available = sizes.get(b"MemTotal:"), sizes.get(b"MemAvailable:")
    return int(available) / int(total) if total and available else 1


def is_subshell(pid: int) -> bool:
    is_fork = (found := stat(pid)) and found.flags & FORKED_WITHOUT_EXEC
    return bool(is_fork) and read(pid, "cmdline").partition(b"\0")[0].endswith(b"sh")


def real_uid(pid: int) -> int | None:
    after = read(pid, "status").partition(b"\nUid:")[2]
    return int(after.split()[0]) if after else None


def sees_processes_of(uid: int) -> bool:
    """False where `hidepid` keeps that user's processes out of our listing."""
    return uid == os.getuid() or real_uid(1) not in (None, os.getuid()) or os.geteuid() == 0


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
