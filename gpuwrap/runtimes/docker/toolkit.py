"""How NVIDIA's container toolkit is set up for a Docker daemon."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.gpus.device import CDI_KIND, NVIDIA_LIST, Device
from gpuwrap.gpus.vendors.nvidia.kernel import is_jetson
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.oci import cdi, route
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.route import Route, Way
from gpuwrap.system.programs import SYSTEM_PATH, locate

HOOK = "nvidia-container-runtime-hook"
_CONFIG = "nvidia-container-runtime/config.toml"
_SNAP = "/var/snap/docker"
# From this version, a daemon that finds this program looks the names of --gpus up in CDI first.
_CDI_COMES_FIRST, _CDI_HOOK = (29, 2), "nvidia-cdi-hook"
_MODES_WITHOUT_HOOK = "cdi", "csv", "jit-cdi"
_WHEN_UNPRIVILEGED = "accept-nvidia-visible-devices-envvar-when-unprivileged"
_UNUSUAL_SETTING = r"""mode\s*=\s*["'](cdi|csv|jit-cdi)|(?m:^\s*accept-nvidia-visible-devices)"""
# In any mode, NVIDIA's runtime attaches a name of this kind without a specification.
_GENERATED_KIND = f"runtime.{CDI_KIND}"


class Toolkit(NamedTuple):
    mode: str = ""
    """One of the modes in which the hook refuses to serve --gpus. Otherwise empty."""
    folders: Sequence[str] = cdi.FOLDERS
    kind: str = CDI_KIND
    reads_mounts: bool = False
    needs_privilege: bool = False
    """Whether it reads NVIDIA_VISIBLE_DEVICES only in a privileged container."""

    def by_variable(self, config: Config, cards: Sequence[Device]) -> Route:
        """The route through NVIDIA's runtime, which reads NVIDIA_VISIBLE_DEVICES."""
        if self.mode == "csv":  # It takes no UUID.
            return Route(Way.VARIABLE, [cdi.ALL], adds_others=True)
        if f"{_GENERATED_KIND}=" in config.variables.get(NVIDIA_LIST, ""):
            return Route(Way.VARIABLE, [f"{_GENERATED_KIND}={card.uuid}" for card in cards])
        if self.mode == "cdi":
            return route.by_cdi_name(Way.VARIABLE, cards, self.folders, self.kind)
        return route.by_uuid(Way.VARIABLE, cards)

    def why_variable_is_ignored(self, config: Config) -> str:
        """Why it would not attach the cards in NVIDIA_VISIBLE_DEVICES, which --gpus sets too.

        Empty if it would, or if it would attach every card.
        """
        stronger = config.toolkit_annotations or (
            config.toolkit_mounts if self.reads_mounts else []
        )
        if any(re.search(rf"[/=]{cdi.ALL}\b", each) for each in stronger):
            return ""
        if stronger:
            return f"it obeys {quoted(stronger[0])} instead"
        if self.needs_privilege and not (config.is_privileged or config.is_administrator):
            return f"its config file has {_WHEN_UNPRIVILEGED} = false"
        return ""


def read(daemon: Daemon, cards: Sequence[Device]) -> Toolkit:
    found = Toolkit()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        with open(_config_file(daemon), encoding="utf-8") as file:
            text = file.read()
        if re.search(_UNUSUAL_SETTING, text):  # The parser is slow to load.
            found = _parse(text)
    return found._replace(mode="csv") if not found.mode and is_jetson(cards) else found


def gets_wrong_node(daemon: Daemon, cards: Sequence[Device]) -> bool:
    """Whether --gpus would attach another card, from a CDI specification that is out of date."""
    if not tries_cdi_first(daemon):
        return False
    return bool(cdi.outdated(cards, cdi.read(daemon.info.get("CDISpecDirs") or (), CDI_KIND)))


def tries_cdi_first(daemon: Daemon) -> bool:
    """Whether the daemon looks the names of --gpus up in its CDI specifications."""
    if not hook(daemon, _CDI_HOOK):
        return False
    version = re.findall("[0-9]+", daemon.info.get("ServerVersion") or "")[:2]
    return not version or tuple(map(int, version)) >= _CDI_COMES_FIRST


def hook(daemon: Daemon, name: str = HOOK) -> str | None:
    """Find NVIDIA's hook on the daemon's PATH, if that can be read, or else on the usual one."""
    own = daemon.environment().get("PATH")
    return locate(name, {"PATH": f"{own}:{SYSTEM_PATH}" if own else SYSTEM_PATH})


def _parse(text: str) -> Toolkit:
    import tomllib

    settings = tomllib.loads(text)
    runtime = settings.get("nvidia-container-runtime", {})
    for_cdi = runtime.get("modes", {}).get("cdi", {})
    return Toolkit(
        mode=runtime["mode"] if runtime.get("mode") in _MODES_WITHOUT_HOOK else "",
        folders=list(map(str, for_cdi.get("spec-dirs", cdi.FOLDERS))),
        kind=for_cdi.get("default-kind", CDI_KIND),
        reads_mounts=settings.get("accept-nvidia-visible-devices-as-volume-mounts") is True,
        needs_privilege=settings.get(_WHEN_UNPRIVILEGED) is False,
    )


def _config_file(daemon: Daemon) -> str:
    environment = daemon.environment()
    if path := environment.get("NVIDIA_CTK_CONFIG_FILE_PATH"):
        return path
    with suppress(Unreachable):
        if os.path.isdir(_SNAP) and daemon.info.get("DockerRootDir", "").startswith(_SNAP):
            return f"{_SNAP}/current/etc/{_CONFIG}"
    return f"{environment.get('XDG_CONFIG_HOME') or '/etc'}/{_CONFIG}"
