"""What gpuwrap adds to a bare command, through each way in."""

import json
import shutil

from rig import runtimes
from rig.compose import reserving
from rig.machine import GPUWRAP

from speed import table, tools
from speed.costs import Case
from speed.node import Node

_CPU_IMAGE = "localhost/gpuwrap-cpu"


def interfaces(options):
    """what gpuwrap adds to the bare command"""
    with Node(4) as node:
        tools.gpuwrap(node)
        docker = node.start_docker()
        rows = {"exec": (Case([GPUWRAP, "exec", "true"]), Case(["true"]))}
        for add_rows in _docker_run, _apptainer, _cpu_containers, _docker_exec, _compose:
            rows |= add_rows(node, docker)
        table.heading()
        table.in_units(node, options.chosen(rows), options.runs(30))


def _prefixed(words, *options, **more):
    """The case with gpuwrap before it, and the bare one."""
    return Case([GPUWRAP, *options, *words], **more), Case(words, **more)


def _docker_run(node, docker):
    words = [*docker.launch("--rm", "--gpus=1"), "true"]
    return {
        "docker run, with a card": _prefixed(words),
        "exec docker run": _prefixed(words, "exec"),
        "docker run, with --limit and --memory auto": _prefixed(
            words, "--name=limited", "--limit=2", "--memory=auto"
        ),
    }


def _apptainer(node, docker):
    if not shutil.which("apptainer"):
        return {}
    apptainer = runtimes.Apptainer("apptainer", node.folder / "root")
    on_cpu = [*apptainer.launch(), "true"]
    return {
        "apptainer exec, with a card": _prefixed([*apptainer.launch("--nv"), "true"]),
        "a CPU container behind a shim, apptainer": _shimmed(node, on_cpu),
    }


def _shimmed(node, words):
    node.run([GPUWRAP, "--quiet", "shim", shims := node.folder / "shims"])
    return Case([shims / words[0], *words[1:]]), Case(words)


def _cpu_containers(node, docker):
    """The rig's own image is like CUDA's: only the daemon's runtimes tell that it gets no card."""
    docker("import", node.folder / "daemon/image.tar", _CPU_IMAGE)
    words = ["docker", "run", "--network=none", "--rm", _CPU_IMAGE, "true"]
    of_cuda = [*docker.launch("--rm"), "true"]
    shimmed, bare = _shimmed(node, words)
    as_task = node.environment | {"GPUWRAP_TASK": "align", "GPUWRAP_GPUS": "0"}
    variables, server = node.start_pipeline()
    with_socket = node.environment | {"DOCKER_HOST": variables["DOCKER_HOST"]}
    through_socket = Case(words, with_socket, server=server)
    return {
        "a CPU container behind a shim, docker": (shimmed, bare),
        "a CPU container behind a shim, of a CUDA image": _shimmed(node, of_cuda),
        "a CPU container behind a shim, marked with -n 0": (
            shimmed._replace(variables=as_task),
            bare,
        ),
        "a CPU container through the socket": (through_socket, bare),
    }


def _docker_exec(node, docker):
    node.run([*docker.launch("-d", "--name=box", "--gpus=all"), "sleep", "1d"])
    return {"-n 1 docker exec": _prefixed(["docker", "exec", "box", "true"], "-n", "1")}


def _compose(node, docker):
    if not (plugin := shutil.which("docker-compose")):
        return {}
    (plugins := node.folder / ".docker/cli-plugins").mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(plugin)
    service = {"image": docker.image, "network_mode": "none", "stop_signal": "SIGKILL"}
    service |= {"command": "sleep 1d", **reserving(count=1)}
    project = {"name": "speed", "services": {"first": service, "second": service}}
    (node.folder / "compose.yaml").write_text(json.dumps(project))

    def take_down():
        node.run(["docker", "compose", "--progress=quiet", "down"])

    return {
        "compose up, two services": _prefixed(["docker", "compose", "up", "-d"], after=take_down)
    }
