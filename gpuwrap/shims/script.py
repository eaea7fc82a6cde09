"""The text of a shim, and how it is saved. When it is called, it runs `cli/shimmed.py`.

Its first arguments are those of `stored.Shim`, and `lent=1` if the script has set LD_LIBRARY_PATH.
"""

import os
import re
import shlex
import sys

from gpuwrap import passthrough
from gpuwrap.console import Console, quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe, vendors
from gpuwrap.gpus.pool import Pool, resolve
from gpuwrap.ledger import folder
from gpuwrap.runtimes import RUNTIMES, is_served
from gpuwrap.settings.values import Settings
from gpuwrap.shims.stored import Shim, StoredPool, host_and_job
from gpuwrap.system import programs

HOST_SHIM = "gpuwrap-exec"
"""The shim that runs its arguments on the host, as `gpuwrap exec` does."""
FOR_ALL_USERS = "/usr/local/bin"
"""Where an administrator puts shims, to make gpuwrap the machine's default."""

# Engines clear the environment, or fill it with another Python's settings. So a shim stores its
# import path, and its LD_LIBRARY_PATH for callers that have none.
_SCRIPT = """{mark} To change it, run `gpuwrap shim` again.
if ! [ -x {python} ] || ! [ -f {entry} ]; then
{pass_on}    printf '%s\\n' {gone} 'Run `gpuwrap shim` again, or delete this file:' "$0" >&2
    exit 125
fi
lent=
if [ -n {libraries} ] && [ -z "${{LD_LIBRARY_PATH+set}}" ]; then
    export LD_LIBRARY_PATH={libraries}
    lent=1
fi
exec {start} \\
    "lent=$lent" \\
    {stored} \\
    -- {program} "$@"
"""
# Without gpuwrap no line can be read, and any container may get a GPU from its image or its
# runtime's settings. So only a line that starts none is passed on. As in `passthrough`, any word
# may be the subcommand after an option or a group.
_PASS_ON = """\
    gpuwrap_words=${{1-}}
    case ${{1-}} in -*|{groups}) gpuwrap_words=$* ;; esac
    case " $gpuwrap_words " in
    {starting}) ;;
    *" exec "*) case {variables}$* in *GPUWRAP_*|*--env-file*) ;; *) {run} ;; esac ;;
    *) {run} ;;
    esac
"""
_STOPPING = {"down", "kill", "remove", "rm", "stop"}
_ENTRY = "gpuwrap.cli.shimmed"
_POOL = "GPUWRAP_POOL"


def installed_runtimes(environment: dict[str, str]) -> list[str]:
    return [name for name in RUNTIMES if is_served(name, environment)]


def for_caller(options: dict[str, str], allowed: Pool | None, environment: dict[str, str]) -> Shim:
    """A shim that has this caller's options, and its pool if that is given."""
    # A state folder from a config file is not stored: each node's own config must choose it.
    has_own_state = folder.chosen(environment)[1] == "GPUWRAP_STATE_DIR"
    pool = None
    if allowed:
        names = () if _POOL in options else (n for v in vendors.every() for n in v.all_lists)
        pool = StoredPool(
            uuids=",".join(card.uuid for card in allowed.devices if card.uuid),
            source=allowed.source,
            remedy=allowed.remedy,
            is_from_option=_POOL in options,
            lists={name: environment[name] for name in names if name in environment},
        )
    return Shim(
        options={name: text for name, text in options.items() if name != _POOL},
        state_dir=folder.locate(environment) if has_own_state else "",
        host_and_job=host_and_job(environment),
        pool=pool,
    )


def pool_to_store(settings: Settings) -> Pool | None:
    """None on a machine that has no driver and no pool, such as a login node."""
    node = probe.discover()
    allowed = resolve(node, settings.environment, settings.pool)
    for warning in allowed.warnings:
        Console(settings.verbosity).note(warning)
    return allowed if node.vendors or allowed.devices else None


def command(shim: Shim, *words: str) -> list[str]:
    """What a shim's script would run for these words."""
    return [*programs.own_python(_ENTRY), *shim.words(), "--", *words]


def as_bash_env(path: str) -> str:
    """A path as the value of BASH_ENV, which Bash expands."""
    return re.sub(r"[$`\\]", r"\\\g<0>", path)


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


def texts(names: list[str], shim: Shim, environment: dict[str, str]) -> dict[str, str]:
    """The text of each shim, by its name."""
    return {name: _text("exec" if name == HOST_SHIM else name, shim, environment) for name in names}


def needed_files(path: str) -> list[str]:
    """The Python and the module without which the shim at `path` refuses every launch."""
    test = re.search(
        rb"(?s)\nif ! \[ -x (.+?) \] \|\| ! \[ -f (.+?) \]; then\n", programs.head(path)
    )
    return shlex.split(os.fsdecode(b" ".join(test.groups()))) if test else []


def library_path(environment: dict[str, str]) -> str:
    """The folders of LD_LIBRARY_PATH that a shim stores. A relative one would be any caller's."""
    folders = environment.get("LD_LIBRARY_PATH", "").split(":")
    return ":".join(each for each in folders if os.path.isabs(each) and os.path.isdir(each))


def _pass_on(program: str, shim: Shim) -> str:
    """The lines with which a shim whose gpuwrap is gone still runs `docker ps` and its like."""
    if program not in RUNTIMES or not shim.real:
        return ""
    starting = passthrough.SERVED - _STOPPING
    if not shim.borrows and program not in passthrough.EXEC_LAUNCHES:
        starting.remove("exec")  # It gets cards only if it has a request.
    return _PASS_ON.format(
        groups="|".join(passthrough.GROUPS),
        starting="|".join(f'*" {word} "*' for word in sorted(starting)),
        variables="".join(f"${{{name}:+{name}}}" for name in passthrough.REQUEST_VARIABLES),
        run=f'exec {shlex.quote(shim.real)} "$@"',
    )


def _text(program: str, shim: Shim, environment: dict[str, str]) -> str:
    if real := programs.locate(program, environment):
        shim = shim._replace(real=os.path.abspath(real))
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    words = {
        "python": sys.executable,
        "entry": os.path.join(package, "cli", "shimmed.py"),
        "gone": f"gpuwrap: this shim's gpuwrap is no longer at {package}, run by {sys.executable}",
        "libraries": library_path(environment),
        "program": program,
    }
    return _SCRIPT.format(
        mark=programs.SHIM_MARK.decode(),
        pass_on=_pass_on(program, shim),
        start=shlex.join(programs.own_python(_ENTRY)),
        stored=" \\\n    ".join(map(shlex.quote, shim.words())),
        **{name: shlex.quote(word) for name, word in words.items()},
    )
