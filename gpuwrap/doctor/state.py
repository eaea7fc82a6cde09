"""Doctor's checks of the state folder: can every user write to it, and do all see the same one?"""

import grp
import os
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress

from gpuwrap.errors import Refusal
from gpuwrap.finding import Finding, error, ok, refused, warning
from gpuwrap.ledger import crash, recovery, unleased
from gpuwrap.ledger.files import CRASH, LOCK
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import Ledger, open_ledger, without_folder
from gpuwrap.ledger.liveness import State
from gpuwrap.settings import config
from gpuwrap.system import mounts, processes

_MOVE = f"Set state_dir in {config.SYSTEM} to a folder on a local disk that every job can see."


def folder(path: str, environment: dict[str, str]) -> Iterator[Finding]:
    _check_membership(path)
    with open_ledger(path) as ledger:
        yield from _existing(ledger, environment) if ledger else [_missing(path)]
    yield from _mount(os.path.realpath(path))


def _check_membership(path: str) -> None:
    """If the folder is for one group on purpose, the remedy is to join the group, not a chmod."""
    if not os.path.isdir(path) or os.access(path, os.R_OK | os.W_OK | os.X_OK):
        return
    status = os.stat(path)
    if status.st_mode & 0o072 == 0o070 and status.st_gid not in (os.getegid(), *os.getgroups()):
        raise Refusal(
            f"{path} is for the group {_group(status.st_gid)}, which you are not in",
            "Ask the administrator to add you. That takes effect at your next login.",
        )


def _missing(path: str) -> Finding:
    if damage := without_folder(path).damage:
        return error(damage[0].fault, damage[0].remedy)
    parent = os.path.dirname(path)
    while not os.path.lexists(parent):
        parent = os.path.dirname(parent)
    if os.path.isdir(parent) and os.access(parent, os.W_OK | os.X_OK):
        return ok(f"{path} will be made by the first launch")
    return error(
        f"{path} does not exist, and you cannot make it in {parent}",
        f"As root: install -d -m 777 {shlex.quote(path)}",
    )


def _existing(ledger: Ledger, environment: dict[str, str]) -> Iterator[Finding]:
    path = ledger.folder.path
    yield from _permissions(ledger.folder)
    with ledger.change(deadline=0) as change:
        change.try_writing()
    yield ok(f"{path} can be locked and written to")

    snapshot = ledger.read_for_report()
    if path.startswith(("/tmp/", "/var/tmp/")) and (exposed := ledger.protect()):
        yield warning(
            f"the cleaner of temporary files may delete {os.path.join(path, exposed[0])}",
            "Have its owner or root run `gpuwrap status`, which protects it.",
        )
    for damage in snapshot.damage:
        yield refused(damage, "Delete the file.")
    for status in recovery.investigate(ledger, snapshot.statuses, environment):
        lease_id = status.lease.id
        if status.verdict.state is State.UNSURE:
            yield warning(
                f"lease {lease_id} stays held because {status.verdict.why}",
                f"If its work is over: gpuwrap release {lease_id}",
            )
        elif status.lacks_keeper:
            yield warning(
                f"lease {lease_id} has no keeper, so its release may be late",
                "The next launch releases it once its work has ended. Do not kill gpuwrap-keeper.",
            )
    for each in unleased.find(ledger, environment):
        yield warning(f"the container {each.name} runs on GPUs without a lease", each.remedy)
    if crashed := crash.describe(ledger.folder):
        yield warning(crashed, f"No GPU is lost by that. Report it, then delete {path}/{CRASH}")


def _permissions(shared: Folder) -> Iterator[Finding]:
    status, path = os.fstat(shared.descriptor), shlex.quote(shared.path)
    mode = status.st_mode
    for_all, for_group = mode & 0o007 == 0o007, mode & 0o070 == 0o070
    if not for_all and not for_group:
        yield warning(
            f"only {processes.user_name(status.st_uid)} can write to {shared.path},"
            " so other users' launches fail",
            f"chmod 777 {path}, or give it to a group with mode 2770.",
        )
    elif not for_all:
        yield ok(f"{shared.path} is for the group {_group(status.st_gid)}")
    if mode & stat.S_ISVTX:
        yield warning(
            f"{shared.path} is sticky, so nobody can clear what another user's killed job left",
            f"chmod -t {path}",
        )
    if (lock := shared.status(LOCK)) and (for_all or for_group):
        by_group = not for_all and lock.st_gid == status.st_gid and lock.st_mode & 0o060 == 0o060
        if lock.st_mode & 0o006 != 0o006 and not by_group:
            yield warning("not every user can open the lock", f"chmod 666 {path}/{LOCK}")


def _mount(path: str) -> Iterator[Finding]:
    # If PID 1 finds another folder at this path, then so do other users' jobs.
    own, of_pid_1 = (mounts.place(path, mounts.table(pid)) for pid in ("self", 1))
    if not own:
        return
    if own.is_on_a_network:
        yield warning(
            f"{path} is on a network file system ({own.kind}), whose locks and caches gpuwrap"
            " cannot rely on",
            _MOVE,
        )
    elif (of_pid_1 and of_pid_1 != own) or "/systemd-private-" in own.path:
        yield warning(
            f"{path} is private to this job or service, so others may be given the same GPUs", _MOVE
        )
    elif own.kind == "overlay":
        yield warning(
            f"{path} is in a container's own file system, so callers outside it may be given the"
            " same GPUs",
            "Mount the host's state folder there, and share its PID namespace.",
        )
    elif own.kind in ("tmpfs", "ramfs"):
        yield warning(
            f"{path} is in memory, so a reboot loses the history, drains, reservations and the"
            " leases of containers that restart",
            _MOVE,
        )


def _group(gid: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)
