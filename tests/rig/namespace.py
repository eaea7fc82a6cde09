"""A mount namespace with a /dev of its own, so that cards can have nodes there."""

import os
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

from rig import driver
from rig.processes import Running
from rig.runtimes import CARDS, script

_SET_UP = """
    set -e
    mount -t tmpfs -o mode=755 none "$1"
    for name in full fuse null ptmx random tty urandom zero fd stdin stdout stderr; do
        if [ -e /dev/$name ]; then cp -a /dev/$name "$1"; fi
    done
    for name in pts shm; do mkdir "$1/$name"; mount --rbind /dev/$name "$1/$name"; done
    mount --rbind "$1" /dev
    echo ready
    read line
"""


class Namespace:
    def __init__(self, folder):
        self._holder = Running(["unshare", "--mount", "sh", "-c", _SET_UP, "sh", folder])
        assert self._holder.line() == "ready"
        self.root = Path(f"/proc/{self._holder.pid}/root")
        self.enter = [shutil.which("nsenter"), f"--mount=/proc/{self._holder.pid}/ns/mnt"]

    def close(self):
        self._holder.end()

    def admit(self, machine):
        """Make the machine run gpuwrap in this namespace."""
        machine.prefix = [*self.enter, "env", "-C", machine.folder]

    def mount(self, *words):
        subprocess.run([*self.enter, "mount", *words], check=True)

    def own_system_folders(self, folder, files):
        """Give the namespace a private /etc, /usr, /run and /var, with these files in them."""
        self.mount("-t", "tmpfs", "none", folder)
        for path in "etc", "usr":
            for name in "upper", "work":
                (self.root / folder.relative_to("/") / path / name).mkdir(parents=True)
            layers = f"lowerdir=/{path},upperdir={folder}/{path}/upper,workdir={folder}/{path}/work"
            self.mount("-t", "overlay", "-o", layers, "none", f"/{path}")
        for path in "/run", "/var":
            self.mount("-t", "tmpfs", "none", path)
        (self.root / "var/run").symlink_to("../run")
        (self.root / "var/tmp").mkdir()
        for name, text in files.items():
            path = self.root / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def place_dockerd(self, folder):
        """Make the folder's private daemon start in this namespace, since it opens the devices."""
        dockerd = shutil.which("dockerd", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
        script(folder / "bin/dockerd", f'exec {shlex.join([*self.enter, str(dockerd)])} "$@"')

    def add_device(self, name, group=0, mode=0o666, numbers=(1, 3)):
        """Make a device node, by default a copy of the null device."""
        path = self.root / name.lstrip("/")
        path.parent.mkdir(exist_ok=True)
        os.mknod(path, stat.S_IFCHR, os.makedev(*numbers))
        os.chown(path, 0, group)
        path.chmod(mode)

    def add_nvidia_nodes(self):
        for name in "/dev/nvidiactl", *map(driver.node, range(CARDS)):
            self.add_device(name)

    def add_mig_nodes(self, minor):
        """Add the capability nodes of a card's GPU instances 1 and 2, and their list in /proc."""
        numbers = {"gi1": 12, "gi1/ci0": 13, "gi2": 21, "gi2/ci0": 22}
        lines = [f"gpu{minor}/{name}/access {number}\n" for name, number in numbers.items()]
        self.mount("-t", "tmpfs", "none", "/proc/driver")
        (self.root / "proc/driver/nvidia-caps").mkdir()
        (self.root / "proc/driver/nvidia-caps/mig-minors").write_text("".join(lines))
        for number in numbers.values():
            self.add_device(f"/dev/nvidia-caps/nvidia-cap{number}")
