"""A user's private records of their detached jobs, from which `logs` and `rerun` work.

A job's line may hold secrets, so it is kept in its owner's home and never in the state folder.
No variable is kept at all.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from zlib import crc32

from gpuwrap.errors import Refusal
from gpuwrap.ledger import codec, files, ids
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.folder import is_private
from gpuwrap.system.ending import Ending
from gpuwrap.system.processes import this_boot

FORMAT = 1
KEPT_DAYS = 90

_SUFFIX = ".json"
_LOCK, _PRUNED = "lock", "pruned"
_DAY = 86400
_DECODER = codec.Decoder()


class Submission(NamedTuple):
    id: str
    options: tuple[str, ...]
    """gpuwrap's own, each as one word."""
    words: tuple[str, ...]
    """The rest of the line, from the runtime's name or gpuwrap's command on."""
    folder: str
    log: str
    """An absolute path."""
    since: int
    """Nanoseconds since the epoch."""
    name: str = ""
    ending: Ending | None = None
    """None while the job is live, and if nothing was left to see it end, as at a reboot."""
    dependency_failed: bool = False
    """Whether it was cancelled because a job that its --after names did not succeed."""
    rerun: str = ""
    """The id of the job that `rerun` has queued in its place."""

    @property
    def line(self) -> str:
        """The whole command, fit to paste into a shell."""
        import shlex  # A launch has no use for it.

        return shlex.join(["gpuwrap", *self.options, *self.words])


class Submissions:
    """The caller's records of the jobs of one state folder, on this machine."""

    def __init__(self, state: str, environment: dict[str, str]) -> None:
        self._state = state
        # Machines may share a home. A machine's id outlasts a change of its name.
        machine = this_boot().machine or this_boot().host
        checksum = crc32(os.fsencode(f"{machine} {state}"))
        self.path = f"{_state_home(environment)}/gpuwrap/jobs-{checksum:08x}"

    def find(self, job_id: str) -> Submission | None:
        """The record with this full id, if it is whole and nobody else can have written it."""
        if not ids.is_possible(job_id):
            return None
        with suppress(OSError, ValueError, RecursionError):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(self._file(job_id), flags), "rb") as file:
                fields = json.load(file) if is_private(os.fstat(file.fileno())) else None
            if isinstance(fields, dict) and fields.get("format") == FORMAT:
                found = _DECODER.decode(Submission, fields)
                return found if found.id == job_id and found.words else None
        return None

    def starting(self, *starts: str) -> list[Submission]:
        """The records whose ids begin with one of these, oldest first. "" gives them all."""
        names = []
        with suppress(OSError):
            names = [name for name in os.listdir(self.path) if name.startswith(starts)]
        found = (self.find(name.removesuffix(_SUFFIX)) for name in names)
        return sorted(filter(None, found), key=lambda each: each.since)

    def rerun_of(self, job_id: str) -> str:
        """The id of the job that has been queued in this one's place, or an empty string."""
        return found.rerun if (found := self.find(job_id)) else ""

    def last_rerun(self, job_id: str) -> str:
        """The id of a job's rerun, or of that one's rerun and so on, or else the job's own."""
        seen = {job_id}
        while (rerun := self.rerun_of(job_id)) and rerun not in seen:
            seen.add(rerun)
            job_id = rerun
        return job_id

    def save(self, submission: Submission) -> None:
        """Write or replace a record. Raises OSError if the home cannot be written."""
        self._make_folder()
        draft = os.path.join(self.path, f"{submission.id}.{os.getpid()}.draft")
        data = json.dumps({"format": FORMAT, **codec.to_json(submission)}).encode() + b"\n"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(draft, flags, 0o600), "wb") as file:
                os.fchmod(file.fileno(), 0o600)  # Whatever the umask.
                file.write(data)
            os.rename(draft, self._file(submission.id))
        finally:
            with suppress(OSError):
                os.unlink(draft)

    def remove(self, job_id: str) -> None:
        with suppress(OSError):
            os.unlink(self._file(job_id))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep any other `rerun` of this user's out."""
        try:
            self._make_folder()
            descriptor = os.open(os.path.join(self.path, _LOCK), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            raise Refusal(
                f"cannot write to {self.path}, where your jobs' lines are kept: {error.strerror}",
                "Let XDG_STATE_HOME name a folder that you can write to.",
            ) from None
        try:
            yield
        finally:
            os.close(descriptor)

    def prune(self) -> None:
        """At most once a day, remove the records of jobs that ended over `KEPT_DAYS` ago."""
        now, stamp = time.time(), os.path.join(self.path, _PRUNED)
        with suppress(OSError):
            if 0 <= now - os.stat(stamp).st_mtime < _DAY:
                return
        with suppress(OSError):
            os.close(os.open(stamp, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
            live = files.ids(os.listdir(self._state), Kind.WAITER, Kind.LEASE, Kind.PARENT_FIFO)
            for entry in list(os.scandir(self.path)):
                job_id = entry.name.partition(".")[0]
                if ids.is_possible(job_id) and job_id not in live:
                    with suppress(OSError):
                        if now - entry.stat().st_mtime > KEPT_DAYS * _DAY:
                            os.unlink(entry.path)

    def _file(self, job_id: str) -> str:
        return os.path.join(self.path, job_id + _SUFFIX)

    def _make_folder(self) -> None:
        umask = os.umask(0o077)
        try:
            os.makedirs(self.path, exist_ok=True)
        finally:
            os.umask(umask)


def _state_home(environment: dict[str, str]) -> str:
    """Where XDG's rules put a program's state. Root keeps out of the home of whoever ran `sudo`."""
    home = environment.get("HOME", "")
    for folder in environment.get("XDG_STATE_HOME", ""), home and f"{home}/.local/state":
        if os.path.isabs(folder) and (os.geteuid() != 0 or _owner(folder) == 0):
            return folder
    import pwd

    try:
        return f"{pwd.getpwuid(os.geteuid()).pw_dir}/.local/state"
    except KeyError:
        return os.devnull  # Nothing can be written below it.


def _owner(path: str) -> int:
    """The owner of a folder or, if it does not exist, of the nearest one above it."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.stat(path).st_uid
