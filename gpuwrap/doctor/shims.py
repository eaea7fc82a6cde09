"""Doctor's checks of lasting shims: do shells, sudo, cron and a bare `nextflow run` find them?"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuwrap.doctor import access
from gpuwrap.doctor.access import READ, RUN
from gpuwrap.finding import Finding, error, ok, warning
from gpuwrap.runtimes import RUNTIMES
from gpuwrap.shims import script
from gpuwrap.shims.script import FOR_ALL_USERS
from gpuwrap.system import programs

CONFIG_NAME = "gpuwrap.config"
_CRON_PATH = "/usr/bin:/bin"
_SECURE_PATH = r"""(?m)^\s*Defaults\s[^#\n]*\bsecure_path\s*=\s*"?([^"\s,]+)"""
_PATH_LINE = r"""(?m)^\s*PATH\s*=\s*["']?([^"'\s]+)"""
_INCLUDE = rf"""(?m)^\s*includeConfig[\s(]*["'](.*/{re.escape(CONFIG_NAME)})["']"""


def find(environment: dict[str, str]) -> str:
    """The first folder on PATH with lasting shims, else the one for all users if it has any."""
    for folder in *environment.get("PATH", "").split(":"), FOR_ALL_USERS:
        # The shims of `exec` have no config beside them.
        if _shims_in(folder) and os.path.exists(os.path.join(folder, CONFIG_NAME)):
            return os.path.abspath(folder)
    return ""


def check(folder: str, environment: dict[str, str]) -> Iterator[Finding]:
    names, again = _shims_in(folder), f"gpuwrap shim {shlex.quote(folder)}"
    for name in script.installed_runtimes(environment):
        if name not in names:
            yield warning(f"{name} has no shim in {folder}, so its launches hold no lease", again)
    files = {path for name in names for path in script.needed_files(os.path.join(folder, name))}
    if gone := sorted(path for path in files if not os.path.exists(path)):
        yield error(f"the shims in {folder} refuse every launch, since {gone[0]} is gone", again)
    yield _on_path("this shell", environment.get("PATH", ""), folder, "in your shell's profile")
    if folder != FOR_ALL_USERS:
        return
    if os.geteuid() == 0:
        yield from _for_users(folder, files)
        if secure_path := _last_match(_SECURE_PATH, "/etc/sudoers", *_drop_ins("/etc/sudoers.d")):
            yield _on_path("sudo", secure_path, folder, "in secure_path, with visudo")
    if crontab := _own_crontab(environment):
        # Debian's and Ubuntu's cron take a PATH from /etc/environment, through PAM.
        default = _last_match(_PATH_LINE, "/etc/environment") or _CRON_PATH
        path = [default, *re.findall(_PATH_LINE, crontab)][-1]
        yield _on_path("your crontab", path, folder, "in a PATH= line, with crontab -e")


def nextflow(folder: str, environment: dict[str, str]) -> Iterator[Finding]:
    """Check the line that serves a bare `nextflow run`. `folder` has the shims, or is empty."""
    home = environment.get("NXF_HOME") or os.path.join(environment.get("HOME", "/"), ".nextflow")
    own = os.path.join(home, "config")
    line = f"includeConfig '{os.path.join(folder or FOR_ALL_USERS, CONFIG_NAME)}'"
    if not (included := _last_match(_INCLUDE, own)):
        if folder and programs.locate("nextflow", environment):
            yield warning(
                "a bare `nextflow run` does not tell gpuwrap what each task asks for",
                f"Add this line to {own}: {line}",
            )
    elif "$" in included or os.path.isfile(os.path.join(home, included)):  # `$` is for Groovy.
        yield ok(f"{own} includes {included}, which serves a bare `nextflow run`")
    else:
        yield warning(
            f"{own} includes {included}, which does not exist, so Nextflow cannot start",
            f"Remove that line, or run: gpuwrap shim {shlex.quote(os.path.dirname(included))}",
        )


def _shims_in(folder: str) -> list[str]:
    return [name for name in RUNTIMES if programs.is_shim(os.path.join(folder, name))]


def _on_path(whose: str, path: str, folder: str, where: str) -> Finding:
    """Whether a caller with this PATH runs a shim for each runtime that it finds."""
    names = _shims_in(folder)
    for name in names:
        if (found := shutil.which(name, path=path)) and not programs.is_shim(found):
            return warning(
                f"{whose} runs {found} and not its shim, so such launches hold no lease",
                f"Put {folder} before {os.path.dirname(found)} {where}.",
            )
    if not any(programs.has_shim(name, {"PATH": path}) for name in names):
        return warning(f"{whose} does not find the shims", f"Put {folder} first {where}.")
    return ok(f"{whose} finds the shims in {folder}: {', '.join(names)}")


def _for_users(folder: str, needed: set[str]) -> Iterator[Finding]:
    needs = {os.path.join(folder, name): READ | RUN for name in _shims_in(folder)}
    needs |= dict.fromkeys([os.path.join(folder, CONFIG_NAME), *sorted(needed)], READ)
    for path, need in needs.items():
        if remedy := access.remedy(path, need):
            yield error(
                f"ordinary users cannot use {path}, so the shims do not serve them",
                f"Install gpuwrap with its install.sh, and write the shims again. Or: {remedy}",
            )
            return


def _own_crontab(environment: dict[str, str]) -> str:
    if not (program := programs.locate("crontab", environment)):
        return ""
    listed = subprocess.run(
        [program, "-l"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=False
    )
    return os.fsdecode(listed.stdout)


def _drop_ins(folder: str) -> list[str]:
    """The files that sudo reads there, in its order."""
    return sorted(str(each) for each in Path(folder).glob("*[!~]") if "." not in each.name)


def _last_match(pattern: str, *paths: str) -> str:
    found = [""]
    for path in paths:
        with suppress(OSError):
            found += re.findall(pattern, Path(path).read_text("utf-8-sig", "replace"))
    return found[-1]
