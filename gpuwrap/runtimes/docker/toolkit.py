"""How NVIDIA's container toolkit is set up for a Docker daemon."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.gpus.device import CDI_KIND, Device
from gpuwrap.gpus.vendors.nvidia.kernel import is_jetson
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.oci import cdi, route
from gpuwrap.runtimes.oci.route import Route, Way
from gpuwrap.system.programs import SYSTEM_PATH, locate

HOOK = "nvidia-container-runtime-hook"
_CONFIG = "nvidia-container-runtime/config.toml"
_SNAP = "/var/snap/docker"


class Toolkit(NamedTuple):
    mode: str = ""
    """`cdi` or `csv`, the modes in which the hook refuses to serve --gpus. Otherwise empty."""
    folders: Sequence[str] = cdi.FOLDERS
    kind: str = CDI_KIND

    def by_variable(self, cards: Sequence[Device]) -> Route:
        """The route through NVIDIA's runtime, which reads NVIDIA_VISIBLE_DEVICES."""
        if self.mode == "cdi":
            return route.by_cdi_name(Way.VARIABLE, cards, self.folders, self.kind)
        if self.mode == "csv":  # It takes no UUID.
            return Route(Way.VARIABLE, [cdi.ALL], adds_others=True)
        return route.by_uuid(Way.VARIABLE, cards)


def read(daemon: Daemon, cards: Sequence[Device]) -> Toolkit:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        with open(_config_file(daemon), encoding="utf-8") as file:
            text = file.read()
        if re.search(r"""mode\s*=\s*["'](cdi|csv)""", text):  # The parser is slow to load.
            import tomllib

            runtime = tomllib.loads(text)["nvidia-container-runtime"]
            settings = runtime.get("modes", {}).get("cdi", {})
            if runtime["mode"] in ("cdi", "csv"):
                folders = list(map(str, settings.get("spec-dirs", cdi.FOLDERS)))
                return Toolkit(runtime["mode"], folders, settings.get("default-kind", CDI_KIND))
    return Toolkit("csv" if is_jetson(cards) else "")


def hook(daemon: Daemon) -> str | None:
    """Find NVIDIA's hook on the daemon's PATH, if that can be read, or else on the usual one."""
    own = daemon.environment().get("PATH")
    return locate(HOOK, {"PATH": f"{own}:{SYSTEM_PATH}" if own else SYSTEM_PATH})


def _config_file(daemon: Daemon) -> str:
    environment = daemon.environment()
    if path := environment.get("NVIDIA_CTK_CONFIG_FILE_PATH"):
        return path
    with suppress(Unreachable):
        if os.path.isdir(_SNAP) and daemon.info.get("DockerRootDir", "").startswith(_SNAP):
            return f"{_SNAP}/current/etc/{_CONFIG}"
    return f"{environment.get('XDG_CONFIG_HOME') or '/etc'}/{_CONFIG}"
