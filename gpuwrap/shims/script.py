"""The text of a shim, and how it is saved. When it is called, it runs `cli/shimmed.py`.

A shim stores NAME=VALUE words, which the code calls `stored`. Later releases must read them:

    GPUWRAP_*        the options that it was written with, and the state folder
    pool, place      the pool as UUIDs, and the host and scheduler's job where that pool applies
    source, remedy   for messages: where the pool came from, and how to widen it
    pool_option      set if the pool was given with --pool, and not by a visibility variable
    notices          under `pipeline`: the file whose lines appear on the engine's terminal
    borrows          under `exec`: containers use the cards of the job that starts them
    real             the program's path, for callers whose PATH lacks it
    lent             set if the shim itself added LD_LIBRARY_PATH, which the job must not inherit
"""

import os
import shlex
import sys

import gpuwrap
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import schedulers
from gpuwrap.gpus.pool import Pool
from gpuwrap.ledger import folder
from gpuwrap.runtimes import RUNTIMES, is_served
from gpuwrap.system import children, programs

HOST_SHIM = "gpuwrap-exec"
"""The shim that runs its arguments on the host, as `gpuwrap exec` does."""

# Engines clear the environment, or fill it with another Python's settings. So a shim stores its
# import path, and its LD_LIBRARY_PATH for callers that have none.
_SCRIPT = """{mark} To change it, run `gpuwrap shim` again.
if ! [ -x {python} ] || ! [ -f {entry} ]; then
    printf '%s\\n' {gone} 'Run `gpuwrap shim` again, or delete this file:' "$0" >&2
    exit 125
fi
lent=
if [ -n {libraries} ] && [ -z "${{LD_LIBRARY_PATH+set}}" ]; then
    export LD_LIBRARY_PATH={libraries}
    lent=1
fi
exec {python} -I -S -c {start} \\
    {imports} "lent=$lent" \\
    {stored} \\
    -- {program} "$@"
"""
_START = (
    "import sys; sys.path[:] = sys.argv.pop(1).split(':');"
    " from gpuwrap.cli.shimmed import main; sys.exit(main())"
)


def installed_runtimes(environment: dict[str, str]) -> list[str]:
    return [name for name in RUNTIMES if is_served(name, environment)]


def values_to_store(
    options: dict[str, str], allowed: Pool | None, environment: dict[str, str]
) -> dict[str, str]:
    stored = {name: text for name, text in options.items() if name != "GPUWRAP_POOL"}
    stored["place"] = place(environment)
    if allowed:
        stored["pool"] = ",".join(card.uuid for card in allowed.devices if card.uuid)
        stored |= {"source": allowed.source, "remedy": allowed.remedy}
    # A state folder from a config file is not stored: each node's own config must choose it.
    if folder.chosen(environment)[1] == "GPUWRAP_STATE_DIR":
        stored["GPUWRAP_STATE_DIR"] = folder.locate(environment)
    return stored


def place(environment: dict[str, str]) -> str:
    """This host's name, and the scheduler's job if there is one."""
    return f"{os.uname().nodename} {schedulers.job(environment)}".strip()


def check_for_path(target: str) -> None:
    if ":" in target:
        raise Refusal(f"{quoted(target)} cannot be on PATH, because it has a colon")


def save(target: str, files: dict[str, str]) -> str:
    """Write executable files into the folder `target`, and return that folder."""
    check_for_path(target)
    for name, text in files.items():
        path = os.path.join(target, name)
        draft = f"{path}.{folder.new_id()}"  # A running pipeline may call the shim at any moment.
        try:
            os.makedirs(target, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777), "wb") as file:
                file.write(os.fsencode(text))
            os.rename(draft, path)
        except OSError as error:
            raise Refusal(f"cannot write {quoted(path)}: {error.strerror}") from None
        finally:
            if os.path.exists(draft):
                os.unlink(draft)
        if not os.access(path, os.X_OK):  # A shell would skip it, and run tasks with no lease.
            raise Refusal(f"{quoted(path)} cannot be run", "Use a file system that is not noexec.")
    return target


def texts(names: list[str], stored: dict[str, str], environment: dict[str, str]) -> dict[str, str]:
    """The text of each shim, by its name."""
    return {n: _text("exec" if n == HOST_SHIM else n, stored, environment) for n in names}


def _text(program: str, stored: dict[str, str], environment: dict[str, str]) -> str:
    if real := programs.locate(program, environment):
        stored = {**stored, "real": os.path.abspath(real)}
    package = os.path.dirname(os.path.abspath(gpuwrap.__file__))
    words = {
        "python": sys.executable,
        "entry": os.path.join(package, "cli", "shimmed.py"),
        "gone": f"gpuwrap: this shim's gpuwrap is no longer at {package}, run by {sys.executable}",
        "libraries": environment.get("LD_LIBRARY_PATH", ""),
        "start": _START,
        "imports": ":".join(children.import_path()),
        "program": program,
    }
    return _SCRIPT.format(
        mark=programs.SHIM_MARK.decode(),
        stored=" \\\n    ".join(shlex.quote(f"{name}={text}") for name, text in stored.items()),
        **{name: shlex.quote(word) for name, word in words.items()},
    )
