"""Machines that set up NVIDIA's real toolkit in different ways, each in its own namespace."""

from rig import driver, runtimes, toolkit
from rig.namespace import Namespace
from rig.runtimes import CARDS

NODES = [driver.node(index) for index in range(CARDS)]
BY_INDEX = {str(index): [node] for index, node in enumerate(NODES)} | {"all": NODES}


class Host(runtimes.Docker):
    """A namespace that has the toolkit, and a Docker daemon in it.

    `programs` may have `toolkit.HOOK` and `toolkit.RUNTIME`. `set_up` is called with the host
    before its daemon starts. Other keywords are settings of the daemon.
    """

    def __init__(self, new_folder, root, set_up, *, programs=(), files=None, **settings):
        self.folder = new_folder()
        self.namespace = Namespace(new_folder())
        self.namespace.add_nvidia_nodes()
        self.namespace.own_system_folders(new_folder(), files or {})
        self.namespace.place_dockerd(self.folder)
        self.toolkit = toolkit.Toolkit(self.namespace)
        self.toolkit.install(*programs)
        self._data = settings.pop("data", None)
        self._more = settings
        if toolkit.RUNTIME in programs:
            self._more.setdefault("runtimes", {"nvidia": {"path": toolkit.RUNTIME}})
        set_up(self)
        super().__init__(self.folder, root)

    def _settings(self, folder):
        return {"storage-driver": "vfs", **self._more}

    def _add_stand_ins(self, folder):
        return {}

    def close(self):
        self.stop()
        self.namespace.close()


class HostsPodman(runtimes.Podman):
    """Podman in a host's namespace, where it reads the usual folders of specifications."""

    def __init__(self, host, folder, root):
        self._prefix = host.namespace.enter
        super().__init__(folder, root)

    def _cdi_folders(self, folder):
        return ["/etc/cdi", "/var/run/cdi"]
