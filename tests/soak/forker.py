"""Start gpuwrap by forking a Python that has imported it already.

Imports are most of a launch's cost, and no part of the protocol. Without them, a soak makes
over twice as many leases in the same time. Run as a script, this file is that Python.
"""

import ctypes
import gc
import json
import os
import pkgutil
import select
import socket
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path

_LONGEST = 1 << 14
_PR_SET_DUMPABLE = 4
_PACKAGES = "acquire", "compose", "gpus", "launch", "ledger", "placement", "runtimes", "wrap"


class Forker:
    def __init__(self, python, environment, folder, sabotage):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._mutex = threading.Lock()
        with theirs:
            self.pid = subprocess.Popen(
                [python, "-c", f"{sabotage}\n{Path(__file__).read_text()}"],
                env=environment | {"ROOM_FOR_VARIABLES": "x" * _LONGEST},
                cwd=folder,
                stdin=theirs,
            ).pid

    def start(self, words, uid, group, environment, stderr):
        words = list(map(str, words))
        job = {"words": words, "uid": uid, "group": group, "environment": environment}
        return Forked(self, self.ask(job, stderr.fileno()))

    def ask(self, request, *descriptors):
        with self._mutex:
            socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
            return int(self._socket.recv(100))


class Forked:
    """As much of `rig.processes.Running` as a job needs. Its PID stays taken until it is polled."""

    def __init__(self, forker, pid):
        self.pid, self.returncode = pid, None
        self._forker, self._mutex = forker, threading.Lock()
        self._pidfd = os.pidfd_open(pid)

    def poll(self):
        return self.wait(0)

    def wait(self, milliseconds=None):
        ended = select.poll()
        ended.register(self._pidfd, select.POLLIN)
        if ended.poll(milliseconds):
            with self._mutex:
                if self.returncode is None:
                    self.returncode = self._forker.ask(self.pid)
        return self.returncode

    def end(self):
        self.wait()
        os.close(self._pidfd)


def _serve():
    """Returns only in a child, with its job. A request is a job to start, or a PID to reap."""
    with socket.socket(fileno=os.dup(0)) as requests:
        os.dup2(os.open(os.devnull, os.O_RDWR), 0)
        os.dup2(0, 1)
        while (received := socket.recv_fds(requests, _LONGEST, 1))[0]:
            request, descriptors = json.loads(received[0]), received[1]
            if not descriptors:
                requests.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
                continue
            if not (pid := os.fork()):
                os.dup2(descriptors[0], 2)
            os.close(descriptors[0])
            if not pid:
                return request
            requests.send(b"%d" % pid)
    sys.exit()


def _become(words, uid, group, environment):
    """Look as a new process would, in /proc too, where gpuwrap and the soak read its variables."""
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    block = "".join(f"{name}={value}\0" for name, value in environment.items()).encode()
    ctypes.memmove(start, block.ljust(end - start, b"\0"), end - start)
    if uid:
        os.setgroups([group])
        os.setgid(uid)
        os.setuid(uid)
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)
    sys.argv = ["gpuwrap", *words]


if __name__ == "__main__":
    import gpuwrap.cli.dispatch
    import gpuwrap.cli.exec
    import gpuwrap.cli.kill
    import gpuwrap.cli.pipeline

    for package in _PACKAGES:
        folders = import_module(f"gpuwrap.{package}").__path__
        for module in pkgutil.walk_packages(folders, f"gpuwrap.{package}."):
            if not module.name.endswith("doctor"):
                import_module(module.name)
    gpuwrap.ledger.lock.load()
    gpuwrap.gpus.probe.load()
    gpuwrap.runtimes.load_trackers()
    gc.freeze()
    _become(**_serve())
    sys.exit(gpuwrap.cli.main())
