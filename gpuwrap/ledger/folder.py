"""The state folder. Other users write here too, so nothing in it is taken on trust."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import TypeVar

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal, Unavailable, as_refusal, is_shortage
from gpuwrap.ledger import files
from gpuwrap.ledger.files import LOCK, Kind
from gpuwrap.ledger.lease_locks import LeaseLocks
from gpuwrap.settings import config
from gpuwrap.system import mounts

DEFAULT_PATH = "/var/tmp/gpuwrap"
SPARED = stat.S_ISVTX
"""systemd-tmpfiles deletes no file that has this in its mode, however old."""
LARGEST_RECORD = 1 << 20
LARGEST_LEDGER = 32 << 20
MOST_ENTRIES = 50_000
LONGEST_QUEUE = 5000
_MOST_RETRIES = 10

T = TypeVar("T")


class Overfull(Unavailable):
    def __init__(self, path: str, excess: str) -> None:
        super().__init__(
            f"the state folder {path} holds more than {excess}",
            "Delete what gpuwrap did not put there. `ls -l` shows whose it is.",
        )


class Vanished(Unavailable):
    """The state folder or a file in it was deleted while in use. Another try makes it anew."""


def despite_deletion(step: Callable[[], T]) -> T:
    """Take a step that changes the ledger, and take it again if it meets a deletion."""
    for _ in range(_MOST_RETRIES):
        with suppress(Vanished):
            return step()
    return step()


def locate(environment: dict[str, str]) -> str:
    """The state folder's path. There is no fallback: two folders would give a card two owners."""
    path, origin = chosen(environment)
    if not os.path.isabs(path) or "\0" in path:
        raise Refusal(
            f"{origin}: {quoted(path)} is not an absolute path",
            "Every caller must find the same folder, wherever it starts.",
        )
    path = os.path.normpath(path)
    if origin != "GPUWRAP_STATE_DIR" and mounts.is_private(path, environment):
        raise Refusal(
            f"the state folder {path} is private to this service or job, so its GPUs could be"
            " given out twice",
            f"Have state_dir in {config.SYSTEM} name a folder that every job sees, such as"
            " /var/lib/gpuwrap.\n"
            f"If nobody else can use these GPUs, set GPUWRAP_STATE_DIR={path} instead.",
        )
    return path


def chosen(environment: dict[str, str]) -> tuple[str, str]:
    """The state folder's path as it was given, and the setting that gave it."""
    if path := environment.get("GPUWRAP_STATE_DIR", "").strip():
        return path, "GPUWRAP_STATE_DIR"
    if (configured := config.state_dir()) is not None:
        return configured.strip(), config.origin("state_dir", config.SYSTEM)
    return DEFAULT_PATH, "default"


class Folder:
    def __init__(self, path: str, *, create: bool) -> None:
        self.path = path
        self.entries_listed = 0
        self.bytes_read = 0
        """The size of the records that have been read since the last listing."""
        self._lock: os.stat_result | None = None
        with self.explained():
            self.descriptor = self._open(create)
        self.lease_locks = LeaseLocks(path)

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)
        self.lease_locks.close()

    @cached_property
    def is_local(self) -> bool:
        """Whether it is certain that no other machine writes here."""
        place = mounts.place(os.path.realpath(self.path), mounts.table("self"))
        return bool(place and place.is_local)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn any failure of the file system into a refusal."""
        try:
            yield
        except OSError as error:
            if is_shortage(error):
                raise as_refusal(error) from None
            culprit = f"its {LOCK}: " if error.filename == LOCK else ""
            raise (Vanished if isinstance(error, FileNotFoundError) else Unavailable)(
                f"cannot use the state folder {self.path}: {culprit}{error.strerror}",
                "It must be a real folder, with free space, that every GPU user can write to.",
            ) from None

    def refresh(self, *, create: bool = True) -> None:
        """Follow the path again if the folder was deleted or moved away."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self.path), os.fstat(self.descriptor)):
                return
        stale, self.descriptor = self.descriptor, self._open(create)
        os.close(stale)

    def names(self) -> list[str]:
        """Begin a reading of the folder, which raises `Overfull` once it passes a limit."""
        self.bytes_read = 0
        with os.scandir(self.descriptor) as entries:
            names = [entry.name for entry in islice(entries, MOST_ENTRIES + 1)]
        if len(names) > MOST_ENTRIES:
            raise Overfull(self.path, f"{MOST_ENTRIES:,} files")
        self.entries_listed = len(names)
        return names

    def status(self, name: str) -> os.stat_result | None:
        with suppress(FileNotFoundError):
            return os.stat(name, dir_fd=self.descriptor, follow_symlinks=False)
        return None

    def open(self, name: str, flags: int) -> int:
        """Open without following a link or blocking on a FIFO."""
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        return os.open(name, flags, 0o600, dir_fd=self.descriptor)

    def read(self, name: str, *, listed: bool = True) -> tuple[bytes, os.stat_result]:
        """Read a file that only its owner can write. A `listed` one counts towards `Overfull`."""
        try:
            return self._read(name, listed)
        except OSError as error:
            if is_shortage(error):  # As an OSError it would pass for a damaged or absent record.
                raise as_refusal(error) from None
            raise

    def _read(self, name: str, listed: bool) -> tuple[bytes, os.stat_result]:
        descriptor = self.open(name, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_RECORD:
                raise ValueError(f"it is not a regular file of at most {LARGEST_RECORD >> 20} MiB")
            # Anyone can fill the lock or the history, and rename it to pass for its owner's record.
            if status.st_mode & stat.S_IWOTH:
                raise ValueError("anyone can write to it")
            self.bytes_read += status.st_size if listed else 0
            if self.bytes_read > LARGEST_LEDGER:
                raise Overfull(self.path, f"{LARGEST_LEDGER >> 20} MiB of records")
            return os.read(descriptor, status.st_size), status
        finally:
            os.close(descriptor)

    def write(self, name: str, data: bytes, owner: int = 0) -> None:
        """Replace a file in one step. The caller holds the lock. Root may name an `owner`."""
        with self._draft(data, 0o644, owner) as draft:
            self.rename(draft, name)

    def rename(self, name: str, new_name: str) -> None:
        os.rename(name, new_name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def open_lock(self) -> int:
        if (found := self.status(LOCK)) and not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file", LOCK)
        try:
            descriptor = self.open(LOCK, os.O_RDWR)
        except FileNotFoundError:
            # Linked into place, so that nobody finds it before it has its mode. If that fails,
            # another caller has made the lock, and may have swept our draft away.
            with self._draft(b"", 0o666) as draft, suppress(FileExistsError, FileNotFoundError):
                os.link(draft, LOCK, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
            descriptor = self.open(LOCK, os.O_RDWR)
        self._lock = os.fstat(descriptor)
        return descriptor

    def check_lock(self) -> None:
        """Raise if the lock that is held has been deleted, and so excludes nobody."""
        if not (self._lock and os.path.samestat(os.lstat(f"{self.path}/{LOCK}"), self._lock)):
            raise FileNotFoundError(errno.ENOENT, "it was replaced", LOCK)

    def flush(self, name: str) -> None:
        """Make a file outlast a power cut."""
        descriptor = self.open(name, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.fsync(self.descriptor)

    def protect(self, name: str) -> bool:
        """Mark a file as `SPARED`. Returns False if it lacks the mark and is another user's."""
        try:
            if not (found := self.status(name)) or not _is_exposed(found):
                return True
            handle = self.open(name, os.O_PATH)
            try:
                if _is_exposed(found := os.fstat(handle)):
                    os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(found.st_mode) | SPARED)
            finally:
                os.close(handle)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def remove(self, *names: str) -> None:
        """Remove what can be removed. Whatever stays is judged again by the next reader."""
        for name in names:
            with suppress(OSError):
                try:
                    os.unlink(name, dir_fd=self.descriptor)
                except IsADirectoryError:  # What is in it is not ours to delete.
                    self.rename(name, files.name(new_id(), Kind.STRAY))

    @contextmanager
    def _draft(self, data: bytes, mode: int, owner: int = 0) -> Iterator[str]:
        name = files.name(new_id(), Kind.DRAFT)
        try:
            with open(self.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
                if owner and os.geteuid() == 0:
                    os.fchown(file.fileno(), owner, -1)
                os.fchmod(file.fileno(), mode | SPARED)  # Whatever the umask.
                file.write(data)
            yield name
        finally:
            self.remove(name)

    def _open(self, create: bool) -> int:
        # Anyone could plant a link in /var/tmp. A path that someone chose may well be one.
        no_link = os.O_NOFOLLOW if self.path == DEFAULT_PATH else 0
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | no_link)
        except FileNotFoundError:
            if not create or os.path.islink(self.path):
                raise
            _create(self.path)
            return self._open(create)
        with suppress(OSError):  # systemd-tmpfiles does not age a folder that is locked.
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return descriptor


def new_id() -> str:
    return os.urandom(8).hex()


def _is_exposed(status: os.stat_result) -> bool:
    # With a second link it could be some file of ours that another user has put here.
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and not status.st_mode & SPARED


def _create(path: str) -> None:
    """Make the folder appear with its mode. It is not sticky: anyone may clear an ended lease."""
    umask = os.umask(0o022)  # Every user has to get through the folders above it.
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    finally:
        os.umask(umask)
    draft = f"{path}.{new_id()}"
    os.mkdir(draft)
    lock = os.path.join(draft, LOCK)
    try:
        os.chmod(draft, 0o700)
        # With the lock inside it is never empty, so another caller's rename cannot replace it.
        os.close(os.open(lock, os.O_CREAT | os.O_EXCL))
        os.chmod(lock, 0o666 | SPARED)
        os.chmod(draft, 0o777)
        os.rename(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(lock)
        os.rmdir(draft)
        if not os.path.isdir(path):
            raise


def is_private(found: os.stat_result) -> bool:
    """Whether a file is ours alone. With a second link or a wider mode, it could be any of ours."""
    is_closed = stat.S_ISREG(found.st_mode) and not found.st_mode & 0o077
    return is_closed and found.st_uid == os.geteuid() and found.st_nlink == 1
