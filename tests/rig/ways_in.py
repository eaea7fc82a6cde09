"""Send one request through each way into gpuwrap.

Every way starts a Docker container named `job`, and leaves it running. `send` returns a `Sent`.
"""

import json
import sys
from dataclasses import dataclass

from rig.compose import Project, reserving
from rig.processes import PATIENCE, eventually
from rig.runtimes import IMAGE

NAME = "job"


@dataclass(frozen=True)
class Request:
    """What a user wants, in no way's own spelling. The default is `--gpus all`."""

    count: int | None = None
    """As in `--gpus 2`."""
    demand: int | None = None
    """As in `--gpus device=2`."""
    wish: int | None = None
    """As in `-e CUDA_VISIBLE_DEVICES=2`."""
    gpus: str | None = None
    """This and the rest are gpuwrap's options of the same names."""
    memory: str | None = None
    model: str | None = None
    timeout: str | None = None

    def options(self):
        names = "gpus", "memory", "model", "timeout"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def options_alone(self):
        """The whole request as options, for a way that has no GPU flag."""
        assert self.wish is None, "no option says a wish"
        options = self.options()
        if self.count is not None:
            options["gpus"] = self.count
        if self.demand is not None:
            options["pool"] = str(self.demand)
        return options

    def gpus_flag(self):
        if self.demand is not None:
            return f"device={self.demand}"
        return str(self.count or "all")

    def wish_variables(self):
        return {} if self.wish is None else {"CUDA_VISIBLE_DEVICES": str(self.wish)}

    def variables(self):
        """The container's variables, for a way that takes options only as `GPUWRAP_…`."""
        options = {f"GPUWRAP_{name.upper()}": value for name, value in self.options().items()}
        return options | self.wish_variables()


class Sent:
    """A request that has been sent."""

    def __init__(self, process):
        self._process = process

    def result(self):
        """Wait for the answer. Return its exit status, which is 0 for a start, and its messages."""
        return self._process.wait(PATIENCE), self._process.stderr.read().decode()


def as_words(options):
    return [f"--{name}={value}" for name, value in options.items()]


def docker_run(gpus_flag, variables):
    options = [f"--env={name}={value}" for name, value in variables.items()]
    options += ["--detach", "--network=none", f"--name={NAME}", "--gpus", gpus_flag]
    return ["docker", "run", *options, IMAGE, "sleep", "600"]


def behind_shims(machine, *options):
    """Write lasting shims. Return the variables that put them first on PATH."""
    shims = machine.folder / "shims"
    machine.output(*options, "shim", shims)
    return {"PATH": f"{shims}:{machine.environment['PATH']}"}


def caller(machine, way):
    """A function that runs a runtime's command to its end: with the `prefix`, or by a `shim`."""
    if way == "prefix":
        return machine.run
    variables = behind_shims(machine)
    return lambda *words: machine.command(words, env=variables)


def in_script(*words):
    """The words of a shell script that runs a command, and does not become it."""
    return ["sh", "-c", '"$@"; exit $?', "sh", *words]


def prefix(machine, docker, request):
    line = docker_run(request.gpus_flag(), request.wish_variables())
    return Sent(machine.start(*as_words(request.options()), *line))


def shim(machine, docker, request):
    line = docker_run(request.gpus_flag(), request.variables())
    return Sent(machine.spawn(line, env=behind_shims(machine)))


SOCKET_CLIENT = f"""
import json, sys
import docker

try:
    docker.from_env().containers.run(
        "{IMAGE}", "sleep 600", name="{NAME}", detach=True, network_mode="none",
        **json.loads(sys.argv[1]),
    )
except docker.errors.APIError as error:
    print(error, file=sys.stderr)
    sys.exit({{400: 125, 503: 75}}[error.status_code])
"""


def socket(machine, docker, request):
    devices = {"Capabilities": [["gpu"]]}
    if request.demand is None:
        devices["Count"] = request.count or -1
    else:
        devices["DeviceIDs"] = [str(request.demand)]
    arguments = json.dumps({"device_requests": [devices], "environment": request.variables()})
    return Sent(machine.start("pipeline", sys.executable, "-c", SOCKET_CLIENT, arguments))


def compose(machine, docker, request):
    if request.demand is None:
        service = reserving(count=request.count or "all")
    else:
        service = reserving(device_ids=[str(request.demand)])
    service |= {"container_name": NAME, "environment": request.variables()}
    project = Project(machine, docker).write(train=service)
    # A project waits as a whole, so its timeout is the command's.
    options = [f"--timeout={request.timeout}"] if request.timeout else []
    return Sent(machine.start(*options, *project.words, "up", "-d"))


PYTHON_PROGRAM = f"""
import json, sys
import gpuwrap

try:
    with gpuwrap.lease(**json.loads(sys.argv[1])) as grant:
        import docker

        docker.from_env().containers.run(
            "{IMAGE}", "sleep 600", name="{NAME}", detach=True, network_mode="none",
            device_requests=[grant.device_request],
            environment=grant.container_environment,
            labels=grant.labels,
        )
except gpuwrap.Refusal as refusal:
    print(refusal, file=sys.stderr)
    sys.exit(75 if isinstance(refusal, gpuwrap.OutOfTime) else 125)
"""


def python(machine, docker, request):
    arguments = json.dumps(request.options_alone())
    return Sent(machine.spawn([sys.executable, "-c", PYTHON_PROGRAM, arguments]))


def script(machine, docker, request):
    """The job under `exec` makes the request, and its container takes all that the job has."""
    job = in_script(*docker_run("all", {}))
    return Sent(machine.start(*as_words(request.options_alone()), "exec", *job))


class Detached(Sent):
    """The command returns once the job is queued, so the answer comes from `wait` and the log."""

    def __init__(self, process, machine, docker):
        super().__init__(process)
        self._machine, self._docker = machine, docker

    def result(self):
        status, said = super().result()
        if status != 0:
            return status, said
        job = self._process.line()
        waiting = self._machine.start("wait", job)
        eventually(lambda: waiting.poll() is not None or self._docker("ps", "--quiet"))
        return waiting.poll() or 0, (self._machine.folder / f"gpuwrap-{job}.out").read_text()


def detach(machine, docker, request):
    line = docker_run(request.gpus_flag(), request.wish_variables())
    process = machine.start("--detach", *as_words(request.options()), *line)
    return Detached(process, machine, docker)


WAYS = prefix, shim, socket, compose, python, script, detach
