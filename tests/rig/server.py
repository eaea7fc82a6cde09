"""A shared server: a mount namespace with its own users and /usr/local, sudo, cron and sshd."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from rig import CHECKOUT, require
from rig.machine import GPUWRAP
from rig.namespace import Namespace
from rig.processes import Running
from rig.runtimes import script

TOOLS = Path(os.environ.get("GPUWRAP_CI_TOOLS", "/opt/gpuwrap-ci"), "server")
"""As .ci/server fills it."""
USER, UID = "alice", 61001
LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
OFFLINE = {
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": TOOLS / "wheels",
    "MAMBA_ROOT_PREFIX": TOOLS / "conda",
    "MAMBA_OFFLINE": "true",
}


class Server(Namespace):
    def __init__(self, folder):
        require(
            (TOOLS / "root").exists(), "Debian's sshd, sudo and cron are absent; see .ci/server"
        )
        for name in "dev", "layers", "root", USER:
            (folder / name).mkdir()
        super().__init__(folder / "dev")
        self.home = folder / USER
        os.chown(self.home, UID, UID)
        accounts = {"root": 0, "sshd": 61000, USER: UID}
        files = {
            "/etc/passwd": "".join(
                f"{name}:x:{uid}:{uid}::{folder / name}:/bin/bash\n"
                for name, uid in accounts.items()
            ),
            "/etc/group": "".join(f"{name}:x:{uid}:\n" for name, uid in accounts.items()),
            "/etc/shadow": "".join(f"{name}:*:1::::::\n" for name in accounts),
            "/etc/hosts": f"127.0.0.1 localhost {socket.gethostname()}\n",
            "/etc/environment": "",
            "/etc/crontab": "",
            "/etc/sudoers.d/users": f"{USER} ALL=(ALL) NOPASSWD: ALL\n",
        }
        self.own_system_folders(folder / "layers", files)
        self.mount("-t", "tmpfs", "-o", "mode=755", "none", "/usr/local")
        self.set_up(
            f"cp -a {TOOLS}/root/etc {TOOLS}/root/usr / && ldconfig -n /usr/lib/*-linux-gnu"
            " && chmod 4755 /usr/bin/sudo && chmod 440 /etc/sudoers /etc/sudoers.d/*"
            " && rm -rf /etc/cron.d /etc/gpuwrap.toml && chmod 755 /run /var && chmod 1777 /var/tmp"
            " && mkdir -p /etc/cron.d /run/sshd /usr/local/bin /var/spool/cron/crontabs"
        )
        self.clone = folder / "clone"
        shutil.copytree(CHECKOUT, self.clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))

    def set_up(self, line):
        path = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        subprocess.run([*self.enter, "sh", "-c", line], env=path, check=True)

    def path(self, name):
        """One of the server's files, as seen from outside."""
        return self.root / str(name).lstrip("/")

    def as_root(self, *words):
        return [*self.enter, *words]

    def as_user(self, *words):
        ids = f"--reuid={UID}", f"--regid={UID}", "--clear-groups"
        return [*self.enter, "setpriv", *ids, "env", "-C", self.home, f"HOME={self.home}", *words]


class Network:
    """An sshd on loopback for each machine, and an `ssh` for the client that knows only those."""

    def __init__(self, server, client):
        self._server, self._daemons = server, []
        self._folder = client.folder / "ssh"
        self._folder.mkdir(mode=0o700)
        self._config = self._folder / "config"
        for key in "host", "client":
            make_key = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._folder / key]
            subprocess.run(make_key, check=True)
        (self._folder / "known").write_text(f"ours {(self._folder / 'host.pub').read_text()}")
        # This port is bound and never listens, so any other name is refused on loopback.
        self._closed = socket.socket()
        self._closed.bind(("127.0.0.1", 0))
        self._config.write_text(
            f"Host *\nHostName 127.0.0.1\nPort {self._closed.getsockname()[1]}\nUser root\n"
            f"IdentityFile {self._folder}/client\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"HostKeyAlias ours\nUserKnownHostsFile {self._folder}/known\n"
            "GlobalKnownHostsFile none\n"
        )
        real = shutil.which("ssh")
        require(real, "ssh is absent")
        self.ssh = script(client.folder / "bin/ssh", f'exec {real} -F {self._config} "$@"')
        client.environment["PATH"] = f"{self.ssh.parent}:{client.environment['PATH']}"

    def add(self, name, machine, *, program=f'exec {GPUWRAP} "$@"', settings=""):
        """Serve `machine` under a name. `program` is the script of its gpuwrap, if it has one."""
        own = machine.folder / f"bin-{name}"
        if program:
            script(own / "gpuwrap", program)
        variables = machine.environment | {"PATH": f"{own}:{LOGIN_PATH}"}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        config = self._folder / f"{name}.conf"
        config.write_text(
            f"{settings}\nListenAddress 127.0.0.1:{port}\nHostKey {self._folder}/host\n"
            f"AuthorizedKeysFile {self._folder}/client.pub\nStrictModes no\nPidFile none\n"
            f"SetEnv {' '.join(f'{key}={text}' for key, text in variables.items())}\n"
        )
        words = self._server.as_root("/usr/sbin/sshd", "-D", "-e", "-f", config)
        self._daemons.append(Running(words))
        self._daemons[-1].says("Server listening")
        self.describe(name, f"Port {port}")

    def describe(self, name, *lines):
        """Give the client these settings for a name, ahead of any that it has."""
        self._config.write_text("\n".join([f"Host {name}", *lines, self._config.read_text()]))

    def close(self):
        for daemon in self._daemons:
            daemon.end()
        self._closed.close()
