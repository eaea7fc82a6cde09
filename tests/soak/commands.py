"""Write a job's plan as the command of its way in."""

import json
import shutil
from typing import NamedTuple

from rig import public
from rig.ways_in import in_script

from soak.node import BOX, INSIDE
from soak.plan import CARDS, PACKED_MIB

_PYTHON_PROGRAM = """
import json, os, subprocess, sys
import gpuwrap

try:
    with gpuwrap.lease(**json.loads(sys.argv[1])) as grant:
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | grant.environment))
except gpuwrap.Refusal as refusal:
    print(refusal, file=sys.stderr)
    sys.exit(125)
"""
_OF_CREATE = "gpus", "pool"


class Command(NamedTuple):
    words: list
    program: list | None = None
    """What comes before the words, if that is not gpuwrap."""
    variables: dict = {}  # noqa: RUF012 (it is never changed)
    before: list | None = None
    """The words of a call of gpuwrap that must succeed first."""


def of(node, plan, earlier_job=""):
    """`earlier_job` is the ID or name of the job that it is to follow."""
    name, *flags = plan.runtime.split()
    options = _options(plan, earlier_job)
    work = _workload(plan, node.shared if name == "exec" else INSIDE, plan.number)
    if "--detach" in flags:
        options |= {"detach": None, "log": node.log(plan.number)}

    if flags == ["Python"]:
        arguments = json.dumps({key.replace("-", "_"): value for key, value in options.items()})
        return Command([arguments, *work], program=[public.PYTHON, "-c", _PYTHON_PROGRAM])
    if flags == ["shim"]:
        variables = {f"GPUWRAP_{k.upper().replace('-', '_')}": str(v) for k, v in options.items()}
        _, *words = _asking_for_gpus(node, name)
        return Command([*words, *work], program=[node.shims / name], variables=variables)
    if flags == ["create"]:
        container = f"job{plan.number}"
        _, _, *words = node.oci_runtimes[name].launch("--rm", "-v", node.mount)
        request = {key: value for key, value in options.items() if key in _OF_CREATE}
        others = {key: value for key, value in options.items() if key not in _OF_CREATE}
        create = [*_as_words(request), name, "create", f"--name={container}", *words, *work]
        return Command([*_as_words(others), name, "start", "--attach", container], before=create)
    if flags == ["compose"]:
        project = "-p", f"job{plan.number}", "-f", _compose_file(node, plan)
        return Command([*_as_words(options), "docker-compose", *project, "up", "-d"])
    return Command([*_as_words(options), *_launch(node, name, flags), *work])


def _options(plan, earlier_job):
    options = {"gpus": plan.request.text, "name": plan.name, "time": plan.time, "limit": plan.limit}
    if len(plan.pool) < CARDS and not plan.is_nested:
        options["pool"] = ",".join(map(str, plan.pool))
    if plan.is_packed:
        options["memory"] = "auto"
    if plan.after:
        options["after" if plan.after.needs_success else "after-any"] = earlier_job
    return {name: value for name, value in options.items() if value}


def _as_words(options):
    return [f"--{name}" if text is None else f"--{name}={text}" for name, text in options.items()]


def _launch(node, name, flags):
    """The words of a launch, up to its command."""
    if name == "exec":
        return ["exec"]
    if flags == ["exec"]:
        return ["docker", "exec", BOX]
    if flags == ["API"]:  # By its path, the client goes past the shims to the private socket.
        return ["pipeline", "env", shutil.which(name), *_asking_for_gpus(node, name)[1:]]
    if "pipeline" in flags:
        return ["pipeline", *in_script(), *_asking_for_gpus(node, name)]
    if name == "apptainer":
        return _asking_for_gpus(node, name)
    if flags == ["--restart"]:
        return node.docker.launch("-d", "--restart=on-failure:1", "-v", node.mount)
    return node.oci_runtimes[name].launch("--rm", *flags, "-v", node.mount)


def _asking_for_gpus(node, name):
    if name == "apptainer":
        return node.apptainer.launch("--nv", "--no-home", "--pwd=/", "-B", node.mount)
    return node.docker.launch("--rm", "--gpus=all", "-v", node.mount)


def _workload(plan, folder, number):
    # A project's services end one after another, so a shared card must outlast the first.
    milliseconds = round(plan.seconds * 1000 * (1 + number - plan.number))
    ending = "lend" if plan.lends else int("--restart" in plan.runtime)
    words = [
        f"{folder}/workload",
        folder,
        number,
        PACKED_MIB * plan.is_packed,
        milliseconds,
        ending,
    ]
    if plan.fault and plan.fault.action == "gpuwrap kill" and plan.runtime.startswith("exec"):
        words = ["setsid", "--fork", "--wait", *words]  # No signal to a process group reaches it.
    return list(map(str, words))


def _compose_file(node, plan):
    common = {"image": node.docker.image, "pull_policy": "never", "network_mode": "none"}
    common |= {"gpus": "all", "volumes": [node.mount]}
    services = {
        f"work{number}": common | {"command": _workload(plan, INSIDE, number)}
        for number in plan.workloads
    }
    path = node.work / f"{plan.number}.json"
    path.write_text(json.dumps({"services": services}))
    return path
