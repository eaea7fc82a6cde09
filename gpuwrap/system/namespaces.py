"""Tell whether a process lives that runs in a PID namespace below ours."""

from gpuwrap.system import processes
from gpuwrap.system.processes import Life, Process

# The kernel gives this number to the first namespace, which sees every process of every other.
_INITIAL = "pid:[4026531836]"


def life(process: Process, uid: int) -> Life:
    """Like `Process.life`, but search the namespaces below ours too. It reads all of /proc."""
    if process.in_view:
        return process.life()
    theirs, ours = process.view.split(), processes.view().split()
    if len(theirs) < 2 or theirs[0] != ours[0] or theirs[1] == ours[1]:
        return Life.UNSEEN
    if not processes.proc_is_ours() or not processes.sees_processes_of(uid):
        return Life.UNSEEN

    namespace, same_clock = theirs[1], theirs[2:] == ours[2:]
    is_below = ours[1] == _INITIAL
    for pid in processes.pids():
        home = processes.namespace(pid, "pid")
        is_below |= home == namespace
        may_be_it = home in (namespace, "") and inner_pid(pid) == process.pid
        if may_be_it and (found := processes.stat(pid)) and found.life.alive:
            if not same_clock:  # A time namespace shifts start times.
                return Life.UNSEEN
            if found.start == process.start:
                return found.life
    return Life.DEAD if is_below else Life.UNSEEN


def inner_pid(pid: int) -> int | None:
    """The PID by which a process in a namespace below ours knows itself."""
    listed = processes.read(pid, "status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return int(listed[-1]) if len(listed) > 1 else None
