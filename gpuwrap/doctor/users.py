"""Doctor's checks as root: can ordinary users read the config file and use the state folder?"""

import os
import shlex
from collections.abc import Iterator

from gpuwrap.doctor import access
from gpuwrap.doctor.access import READ, RUN, WRITE
from gpuwrap.finding import Finding, error, ok
from gpuwrap.ledger import folder
from gpuwrap.ledger.files import LOCK
from gpuwrap.settings import config


def check(environment: dict[str, str]) -> Iterator[Finding]:
    found = list(_state_folder(folder.locate(environment)))
    if folder.chosen(environment)[1] == "GPUWRAP_STATE_DIR":  # It may be meant for root alone.
        found = [each.excused() for each in found]
    found += _config()
    yield from found or [ok("ordinary users can read the settings and use the state folder")]


def _config() -> Iterator[Finding]:
    if os.path.exists(config.SYSTEM) and (remedy := access.remedy(config.SYSTEM, READ)):
        yield error(f"ordinary users cannot read {config.SYSTEM}", remedy)


def _state_folder(path: str) -> Iterator[Finding]:
    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    lock = os.path.join(path, LOCK)
    if remedy := access.remedy(path, READ | WRITE | RUN) or access.remedy(lock, READ | WRITE):
        yield error(f"ordinary users cannot use the state folder {path}", remedy)
    elif access.remedy(nearest, WRITE | RUN):  # A user's launch may come before root's first.
        yield error(
            f"{path} does not exist, and ordinary users cannot make it in {nearest}",
            f"install -d -m 777 {shlex.quote(path)}",
        )
