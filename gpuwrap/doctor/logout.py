"""Whether systemd-logind kills a user's processes at logout, and with them detached jobs.

Such a job vanishes with no message and no record, so nothing else would tell its user why.
"""

import configparser
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuwrap.finding import Finding, warning
from gpuwrap.system.processes import user_name

_FOLDERS = "/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd"


def check() -> Iterator[Finding]:
    found, me = _settings(), user_name(os.geteuid())
    only, excluded = (found.get(f"kill{kind}users", "").split() for kind in ("only", "exclude"))
    is_on = found.get("killuserprocesses", "").lower() in ("1", "on", "t", "true", "y", "yes")
    # Root is spared by default, but is told, as the one who can change the setting.
    if me not in excluded and (me in only if only else is_on):
        yield warning(
            "systemd-logind kills users' processes at logout, which ends detached jobs and keepers",
            "Run loginctl enable-linger, and put `systemd-run --user --scope` before gpuwrap.\n"
            "Or, as root, set KillUserProcesses=no in /etc/systemd/logind.conf.",
        )


def _settings() -> dict[str, str]:
    """The last main file, and then the drop-ins by name. Of two with one name, the last counts."""
    main = [path for folder in _FOLDERS for path in Path(folder).glob("logind.conf")]
    extra = {p.name: p for folder in _FOLDERS for p in Path(folder).glob("logind.conf.d/*.conf")}
    config = configparser.ConfigParser(interpolation=None, strict=False)
    for path in *main[-1:], *(extra[name] for name in sorted(extra)):
        with suppress(OSError, UnicodeError, configparser.Error):
            text = path.read_text(encoding="utf-8-sig")
            # Distributions differ in the default, which the main file shows as a comment.
            if path in main and (default := re.search(r"(?m)^#(KillUserProcesses=\w+)", text)):
                config.read_string(f"[Login]\n{default[1]}")
            config.read_string(re.sub(r"(?m)^[ \t]+", "", text))
    return dict(config["Login"]) if "Login" in config else {}
