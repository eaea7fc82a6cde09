"""NVIDIA's real container toolkit and real NVML, which .ci/toolkit and .ci/nvml provide."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from rig import driver, require
from rig.runtimes import script

HOOK, RUNTIME = "nvidia-container-runtime-hook", "nvidia-container-runtime"
HOOK_REFUSAL = "invoking the NVIDIA Container Runtime Hook directly"
CONFIG = "nvidia-container-runtime/config.toml"
SPEC = "/var/run/cdi/nvidia.yaml"
"""Where the toolkit's own service keeps a specification."""
LIBRARIES = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"

# The hook leaves the work to nvidia-container-cli, a C program that Debian lacks. This stand-in
# makes the nodes of the cards that the hook has named.
_CLI = """
set -e
for word; do
    case $word in --device=*) names=${word#*=} ;; --pid=*) pid=${word#*=} ;; esac
    root=$word
done
make='mkdir -p "${0%/*}"; [ -e "$0" ] || mknod "$0" c 1 3'
for name in $(echo "$names" | tr , ' '); do
    nodes=$(grep "^$name " /etc/nvidia-nodes) || { echo "$name: unknown device" >&2; exit 1; }
    for node in ${nodes#* }; do
        nsenter -t "$pid" -m sh -c "$make" "$root$node"
    done
done
"""


def find(name):
    """A file of NVIDIA's. Each is a folder below PATH, so that no other test finds it."""
    paths = [Path(folder, name) for folder in os.get_exec_path()]
    found = [path for path in paths if path.is_file()]
    require(found, f"NVIDIA's {name} is absent; see .ci/{Path(name).parent}")
    return found[0]


class Toolkit:
    """The toolkit and the stand-in driver, in the usual places of a namespace's own /usr."""

    def __init__(self, namespace):
        self._namespace = namespace

    def install(self, *programs):
        for name in "nvidia-ctk", "nvidia-cdi-hook", *programs:
            self._path("/usr/bin", name).symlink_to(find(f"toolkit/{name}"))
        if HOOK in programs:
            script(self._path("/usr/bin/nvidia-container-cli"), _CLI)

    def install_driver(self, library, cards, version=driver.VERSION):
        """Install the driver's library under its version, with these cards."""
        folder, versioned = self._path(LIBRARIES), f"libnvidia-ml.so.{version}"
        for name in versioned, driver.LIBRARY:
            (folder / name).unlink(missing_ok=True)
        shutil.copy(library, folder / versioned)
        (folder / driver.LIBRARY).symlink_to(versioned)
        driver.install(library, folder, cards, driver=version)
        lines = [f"{name} {' '.join(nodes)}\n" for name, nodes in _nodes_by_name(cards).items()]
        self._path("/etc/nvidia-nodes").write_text("".join(lines))

    def configure(self, *settings):
        """Write the default config file, with these settings, each as SECTION.KEY=VALUE."""
        self._path("/etc", CONFIG).unlink(missing_ok=True)
        changes = [f"--set={each}" for each in settings]
        self._run("config", *changes, f"--output=/etc/{CONFIG}")

    def generate(self, *options, path=SPEC):
        self._run("cdi", "generate", *options, f"--output={path}")

    def _run(self, *words):
        command = [*self._namespace.enter, "/usr/bin/nvidia-ctk", *words]
        environment = {"PATH": "/usr/sbin:/usr/bin"}
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr

    def _path(self, *parts):
        return self._namespace.root / Path(*parts).relative_to("/")


def slice_nodes(index, slot):
    """A slice's nodes, by the numbers of `Namespace.add_mig_nodes`."""
    capabilities = [f"/dev/nvidia-caps/nvidia-cap{number + 9 * slot}" for number in (12, 13)]
    return [driver.node(index), *capabilities]


def _nodes_by_name(cards):
    nodes = {}
    for index, card in enumerate(cards):
        nodes[card["uuid"]] = nodes[str(index)] = [f"/dev/nvidia{card['minor']}"]
        for slot, part in card.get("slices", {}).items():
            nodes[part["uuid"]] = nodes[f"{index}:{slot}"] = slice_nodes(index, slot)
    return nodes | {"all": [f"/dev/nvidia{card['minor']}" for card in cards]}


def write_spec(path, entries):
    """Write a specification that nvidia-ctk would not. `entries` maps CDI names to nodes."""
    devices = [
        {
            "name": name,
            "containerEdits": {"deviceNodes": [{"path": node} for node in nodes]},
        }
        for name, nodes in entries.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        spec = {"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": devices}
        path.write_text(json.dumps(spec))
        return
    lines = ["---", "cdiVersion: 0.6.0", "containerEdits:", "  env:"]
    lines += ["  - NVIDIA_VISIBLE_DEVICES=void", "devices:"]
    for name, nodes in entries.items():
        lines += ["- containerEdits:", "    deviceNodes:", *(f"    - path: {n}" for n in nodes)]
        lines += [f'  name: "{name}"' if name[0].isdigit() else f"  name: {name}"]
    path.write_text("\n".join([*lines, "kind: nvidia.com/gpu", ""]))
