"""Turn this process into the job, leaving no trace of Python in it.

Even `gpuwrap docker ps` loads this module, so it imports only what a bare interpreter has loaded.
"""

import _signal  # `signal` would load `enum`, which costs half as much again as Python's start.
import errno
import os
import sys

from gpuwrap.console import quoted
from gpuwrap.errors import NotExecutable, NotFound

SHIM_MARK = b"#!/bin/sh\n# A gpuwrap shim."
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
"""What services get, and what a shell searches when PATH is not set."""

TYPE_CHECKING = False  # `typing` is too slow to load.
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import NoReturn


def prepare() -> None:
    """Make this process behave like a plain program until it execs."""
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    # Where the caller closed a standard stream, none of our files may take its number. The
    # placeholders close on exec, so the job finds the stream closed too.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def collect_less_often() -> None:
    """A launch's imports leave next to no garbage, yet would set off many searches for it."""
    import gc

    gc.set_threshold(50_000)


def original_environment() -> dict[str, str]:
    """The environment as the caller gave it. `os.environ` has Python's coerced LC_CTYPE in it."""
    with open("/proc/self/environ", "rb") as file:
        return parse_environment(file.read())


def parse_environment(block: bytes) -> dict[str, str]:
    entries = [entry.partition("=") for entry in os.fsdecode(block).split("\0")]
    # Of two entries with one name, getenv() finds the first.
    environment: dict[str, str] = {}
    for name, equals, value in entries:
        if name and equals:
            environment.setdefault(name, value)
    return environment


def own_python(module: str) -> list[str]:
    """The command that runs a module's `main`, with none of the caller's Python settings."""
    code = (
        "import sys; sys.path[:] = sys.argv.pop(1).split(':');"
        f" from {module} import main; sys.exit(main())"
    )
    return [sys.executable, "-I", "-S", "-c", code, ":".join(import_path())]


def import_path() -> list[str]:
    """The standard library, then gpuwrap's own folder, then the folders of installed packages.

    Any other folder is a project's, whose docker/ or json.py must not pass for the real one.
    """
    if sys.flags.isolated and sys.flags.no_site:  # `own_python` has started this interpreter.
        return sys.path
    library = os.path.dirname(os.__file__)
    folders = list(map(os.path.abspath, sys.path))
    standard = [library, *(each for each in folders if each.endswith("/lib-dynload"))]
    home = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    installed = [each for each in folders if each.endswith(("/site-packages", "/dist-packages"))]
    # Spack and Nix list a folder for each package in PYTHONPATH, but so may a job for its own.
    installed.sort(key=lambda each: not each.startswith(f"{sys.prefix}/"))
    return list(dict.fromkeys([*standard, home, *installed]))


def locate(program: str, environment: dict[str, str]) -> str | None:
    """The file that a shell would try to run for `program`, if there were no shims."""
    if "/" in program and not is_shim(program):
        return program if os.path.exists(program) else None
    files = [path for path in _on_path(os.path.basename(program), environment) if not is_shim(path)]
    return next((path for path in files if os.access(path, os.X_OK)), files[0] if files else None)


def has_shim(name: str, environment: dict[str, str]) -> bool:
    """Whether what a shell would run for `name` is a shim."""
    runnable = (path for path in _on_path(name, environment) if os.access(path, os.X_OK))
    return is_shim(next(runnable, ""))


def _on_path(name: str, environment: dict[str, str]) -> list[str]:
    folders = environment.get("PATH", os.defpath).split(":")
    paths = [f"{(folder or '.').removesuffix('/')}/{name}" for folder in folders]
    # Most are absent, which `access` finds without the cost of an exception.
    return [path for path in paths if os.access(path, os.F_OK) and os.path.isfile(path)]


def past_shims(path: str, environment: dict[str, str], names: "Iterable[str]") -> dict[str, str]:
    """If `path` is a script, put the shims of these names last on PATH: it may call one by name."""
    if "PATH" not in environment or not is_script(path):
        return environment
    folders = environment["PATH"].split(":")
    folders.sort(key=lambda folder: any(is_shim(f"{folder}/{name}") for name in names))
    return environment | {"PATH": ":".join(folders)}


def is_shim(path: str) -> bool:
    return head(path).startswith(SHIM_MARK)


def is_script(path: str) -> bool:
    return head(path)[:4] not in (b"", b"\x7fELF")


def head(path: str) -> bytes:
    """The start of a program's file, or nothing if that cannot be read."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


def require(program: str, environment: dict[str, str]) -> str:
    """Like `locate`, but fail as a shell does if the file cannot be run."""
    path = locate(program, environment)
    if path is None:
        raise NotFound(f"{quoted(program)}: command not found")
    if os.path.isdir(path) or not os.access(path, os.X_OK):
        raise NotExecutable(f"{quoted(path)} is not an executable file")
    return path


def execute(path: str, words: list[str], environment: dict[str, str]) -> "NoReturn":
    # Python ignores these two at start-up, without keeping what the caller had chosen.
    ignored_by_python = _signal.SIGPIPE, _signal.SIGXFSZ
    for number in ignored_by_python:
        _signal.signal(number, _signal.SIG_DFL)
    try:
        try:
            os.execve(path, words, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC or b"\0" in head(path)[:80].partition(b"\n")[0]:
                raise
            os.execve("/bin/sh", ["sh", "--", path, *words[1:]], environment)  # It has no #! line.
    except OSError as error:
        for number in ignored_by_python:
            _signal.signal(number, _signal.SIG_IGN)
        if error.errno == errno.ENOENT:
            cause = "it or its interpreter does not exist"
            raise NotFound(f"cannot run {quoted(path)}: {cause}") from None
        raise NotExecutable(f"cannot run {quoted(path)}: {error.strerror}") from None
