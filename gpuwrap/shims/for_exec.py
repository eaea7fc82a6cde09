"""The shims that `gpuwrap exec` puts on its job's PATH, so that containers get the job's cards.

They store nothing about any one job, so a user's jobs share them. Every `exec` loads this module.
"""

import os
import shlex
import stat
from contextlib import suppress
from zlib import crc32  # `hashlib` is slow to load, and each file's content is checked anyway.

from gpuwrap.console import NORMAL, quoted
from gpuwrap.errors import Refusal
from gpuwrap.ledger.folder import SPARED
from gpuwrap.settings.values import Settings
from gpuwrap.shims import script
from gpuwrap.shims.stored import Shim
from gpuwrap.system import programs

# Podman has no socket to stand in front of, and a login shell's profile may reset PATH.
_BASH_ENV = """\
if [[ -r {own} ]]; then source {own}; fi
if shopt -q login_shell && [[ -z ${{APPTAINER_CONTAINER-}}${{SINGULARITY_CONTAINER-}} ]]; then
    PATH=${{BASH_SOURCE[0]%/*}}:$PATH
fi
"""


def shim_for(settings: Settings) -> Shim:
    """A shim with those of the job's options that say how a container is started."""
    options = {
        "GPUWRAP_CDI": "1" if settings.cdi else "",
        "GPUWRAP_MASK": "1" if settings.mask else "",
        "GPUWRAP_PASS_ENV": ",".join(settings.patterns),
        "GPUWRAP_QUIET": "1" if settings.verbosity < NORMAL else "",
    }
    state_dir = settings.environment.get("GPUWRAP_STATE_DIR", "").strip()  # The job may clear it.
    return Shim(options=options, state_dir=state_dir, borrows=True)


def install(shim: Shim, environment: dict[str, str]) -> dict[str, str]:
    """Write a shim for each installed runtime that has none yet, such as a pipeline's.

    Returns the variables with which the job finds them.
    """
    searched = {"PATH": programs.SYSTEM_PATH, **environment}
    # The machine's shims are not this user's choice, and must not make the containers take turns.
    folders = [f for f in searched["PATH"].split(":") if f.rstrip("/") != script.FOR_ALL_USERS]
    own = {"PATH": ":".join(folders)}
    names = [n for n in script.installed_runtimes(searched) if not programs.has_shim(n, own)]
    if not names:
        return {}
    texts = script.texts(names, shim, searched)
    if "podman" in names:
        own_file = shlex.quote(os.path.expandvars(environment.get("BASH_ENV", "")))
        texts["bash-env"] = _BASH_ENV.format(own=own_file)
    folder = _save(texts, environment)
    variables = {"PATH": f"{folder}:{searched['PATH']}"}
    if "bash-env" in texts:
        variables["BASH_ENV"] = script.as_bash_env(f"{folder}/bash-env")
    return variables


def _save(texts: dict[str, str], environment: dict[str, str]) -> str:
    """Write the files into a folder that is named after their content, and return that."""
    leaf = f"exec-{crc32(ascii(texts).encode()):08x}"
    faults = []
    for parents in _locations(environment):
        umask = os.umask(0o077)
        try:
            folder = os.path.join(parents[-1], leaf)
            _write([*parents, folder], texts)
            return folder
        except (Refusal, OSError) as error:
            faults.append(f"  {error}")
        finally:
            os.umask(umask)
    raise Refusal(
        "cannot write the shims that keep this job's containers to its GPUs",
        "Set XDG_CACHE_HOME to a folder of your own, from which programs may run.",
        details=tuple(faults),
    )


def _locations(environment: dict[str, str]) -> list[list[str]]:
    """Where the shims may go, best first. Each is a chain of folders that the user must own."""
    temporary = [f"/tmp/gpuwrap-{os.geteuid()}"]
    if os.path.isabs(cache := environment.get("XDG_CACHE_HOME", "")):
        return [[cache, f"{cache}/gpuwrap"], temporary]
    if os.path.isabs(home := environment.get("HOME", "")) and os.path.isdir(home):
        return [[home, f"{home}/.cache", f"{home}/.cache/gpuwrap"], temporary]
    return [temporary]


def _write(folders: list[str], texts: dict[str, str]) -> None:
    script.check_for_path(folders[-1])
    for folder in folders:
        with suppress(FileExistsError):
            os.mkdir(folder)
        # Another user who could change the folder could choose the programs that the job runs.
        link, target = os.lstat(folder), os.stat(folder)
        is_open = target.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if is_open or {link.st_uid, target.st_uid} != {os.geteuid()}:
            raise Refusal(f"other users can change {quoted(folder)}")
    for name, text in texts.items():
        if not _is_written(path := os.path.join(folders[-1], name), text):
            script.save(folders[-1], {name: text})
            with suppress(OSError):  # The sticky bit keeps /tmp cleaners off, where it can be set.
                os.chmod(path, 0o700 | SPARED)


def _is_written(path: str, text: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read() == os.fsencode(text) and os.access(path, os.X_OK)
    return False
