"""A stand-in node, and the jobs that run on it."""

import os
import re
import select
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from rig import driver, runtimes
from rig.machine import GPUWRAP

PATIENCE = 120


class Node(ExitStack):
    """With `cards` as None, it has this machine's own driver."""

    def __init__(self, cards, **facts):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="gw-", dir="/tmp"))
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.environment = {"PATH": f"{self.folder}:{os.environ['PATH']}", "LANG": "C.UTF-8"}
        self.environment["HOME"] = str(self.folder)
        self.cards = list(map(driver.card, range(cards or 0)))
        if cards:
            (build := self.folder / "build").mkdir()
            driver.install(driver.build(build), self.folder, self.cards, **facts)
            self.environment["LD_LIBRARY_PATH"] = str(self.folder)
        self.job = self.folder / "job"
        source = Path(__file__).with_name("job.c")
        subprocess.run(["cc", "-O2", "-static", source, "-o", self.job], check=True)

    def run(self, words):
        quiet = dict.fromkeys(["stdin", "stdout"], subprocess.DEVNULL)
        subprocess.run(words, env=self.environment, cwd=self.folder, check=True, **quiet)

    def output(self, words, variables=None):
        environment = variables or self.environment
        return subprocess.check_output(words, env=environment, cwd=self.folder, text=True).strip()

    def start(self, words):
        job = Job(words, self)
        self.callback(job.abandon)
        return job

    def start_docker(self):
        """Start a private daemon, whose image has the job in it."""
        root, home = self.folder / "root", self.folder / "daemon"
        home.mkdir()
        shutil.copy(self.job, runtimes.make_root(root))
        daemon = runtimes.Docker(home, root)
        self.callback(daemon.stop)
        self.callback(daemon.clear)
        self.environment |= daemon.environment
        return daemon

    def job_in_docker(self):
        """Start a daemon, and return the words that run the job in a container."""
        return [*self.start_docker().launch("--rm", "-i", "--gpus=1"), "/job"]

    def start_pipeline(self):
        """Returns the variables of a pipeline's tasks, and the PID of its socket's server."""
        pipeline = self.start(
            [GPUWRAP, "pipeline", "sh", "-c", 'env -0 >tasks; exec "$0"', self.job]
        )
        self.callback(pipeline.finish)
        first_to_start([pipeline])
        entries = (self.folder / "tasks").read_text().split("\0")[:-1]
        servers = self.processes("gpuwrap-socket")
        return dict(entry.split("=", 1) for entry in entries), min(servers, default=None)

    def processes(self, name):
        """The PIDs of the processes whose name matches, and which were started on this node."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_named = fnmatchcase((process / "comm").read_text().strip(), name)
                if is_named and f"HOME={self.folder}\0" in (process / "environ").read_text():
                    found.append(int(process.name))
        return found


class Job:
    def __init__(self, words, node):
        self.process = subprocess.Popen(
            words,
            env=node.environment,
            cwd=node.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.stamps = []
        """Its start and its end so far, in milliseconds on the monotonic clock."""
        self.stages = []
        """The times that stages.py has printed, on the same clock."""

    def listen(self):
        """Read what it has said, and return whether it may say more."""
        said = self.process.stdout.read(1 << 16)
        self.stamps += [int(each) / 1e6 for each in re.findall(rb"stamp (\d+)", said)]
        self.stages += [int(each) / 1e6 for each in re.findall(rb"stage (\d+)", said)]
        return bool(said)

    def end(self):
        self.process.stdin.close()

    def finish(self):
        self.end()
        while self.listen():
            pass
        self.process.stdout.close()
        return self.process.wait()

    def abandon(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


def first_to_start(jobs, seconds=PATIENCE):
    """One of `jobs` that starts in time, or None."""
    deadline = time.monotonic() + seconds
    by_descriptor = {job.process.stdout.fileno(): job for job in jobs}
    poll = select.poll()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    while events := poll.poll(max(deadline - time.monotonic(), 0) * 1000):
        for descriptor, _ in events:
            job = by_descriptor[descriptor]
            if not job.listen():
                raise RuntimeError(f"{job.process.args} ended before its job started")
            if job.stamps:
                return job
    return None


def settle(jobs):
    """Return when these jobs have started up, and do little more than wait."""
    pids = [job.process.pid for job in jobs]
    while True:
        before = sum(map(busy_milliseconds, pids))
        time.sleep(0.25)
        if sum(map(busy_milliseconds, pids)) - before < 5 * len(pids):
            return


def busy_milliseconds(pid):
    """A process's time on a core, plus its time waiting for one."""
    return sum(map(int, Path(f"/proc/{pid}/schedstat").read_text().split()[:2])) / 1e6
