"""Whether the CDI specifications name each card by its UUID, as gpuwrap will ask for it."""

import os
import re
import tomllib
from contextlib import suppress
from glob import escape, glob

from gpuwrap.checks.finding import Finding, error, ok
from gpuwrap.devices.model import Device
from gpuwrap.reports import wording
from gpuwrap.runtimes.gpu_flags import CDI_KIND

_USUAL_FOLDERS = ["/etc/cdi", "/var/run/cdi"]
# Two keys are all that is needed, and JSON and YAML spell them nearly alike.
_FIELD = r"""\b{}["']?\s*:\s*["']?([\w./:-]+)"""


def names(cards: list[Device], folders: list[str]) -> Finding:
    known: set[str] = set()
    for path in (path for folder in folders for path in _files(folder, "json", "yaml")):
        with suppress(OSError), open(path, errors="replace") as file:
            content = file.read()
            if CDI_KIND in re.findall(_FIELD.format("kind"), content):
                known.update(re.findall(_FIELD.format("name"), content))
    remedy = (
        "With NVIDIA's Container Toolkit 1.15 or newer, as root:"
        f" nvidia-ctk cdi generate --output={folders[0]}/nvidia.yaml"
    )
    if not known:
        return error(f"no CDI specification for {CDI_KIND} in {' or '.join(folders)}", remedy)
    if missing := [card.label for card in cards if card.uuid not in known]:
        return error(f"CDI has no name by UUID for GPU {wording.runs(missing)}", remedy)
    return ok("CDI names every GPU of the pool")


def podman_folders(environment: dict[str, str]) -> list[str]:
    """`podman info` does not tell them, so read containers.conf in Podman's order."""
    home = environment.get("XDG_CONFIG_HOME") or f"{environment.get('HOME', '')}/.config"
    paths = ["/usr/share/containers/containers.conf"]
    for main in "/etc/containers/containers.conf", f"{home}/containers/containers.conf":
        paths += [main, *_files(f"{main}.d", "conf")]
    if only := environment.get("CONTAINERS_CONF"):
        paths = [only]

    folders = _USUAL_FOLDERS
    for path in [*paths, environment.get("CONTAINERS_CONF_OVERRIDE", "")]:
        with suppress(OSError, ValueError, KeyError, TypeError), open(path, "rb") as file:
            listed = tomllib.load(file)["engine"]["cdi_spec_dirs"]
            kept = folders if {"append": True} in listed else []
            folders = [*kept, *(each for each in listed if isinstance(each, str))] or folders
    return folders


def _files(folder: str, *endings: str) -> list[str]:
    paths = [path for ending in endings for path in glob(f"{escape(folder)}/*.{ending}")]
    return sorted(filter(os.path.isfile, paths))
