"""Real Docker makes the same container with and without gpuwrap, but for GPUs and its labels."""

import json
import sys

import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st
from rig.driver import uuid
from rig.runtimes import IMAGE
from rig.spellings import spelled

from gpuwrap.runtimes.container import CARDS_LABEL, LABEL
from gpuwrap.runtimes.docker.launch import RUN as DOCKER_RUN

GPU_VARIABLES = {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"}
GPU_VARIABLES |= {"GPUWRAP_COUNT", "GPUWRAP_GRANTED", "GPUWRAP_LEASE"}

DECOYS = st.sampled_from(["--gpus", "--gpus=all", "--", "-", "-e", "--rm", "--help", "run", IMAGE])
TEXT = st.text("ab -=,\"'\\$*\n\té界", max_size=6) | DECOYS
NAMED = st.builds("{}={}".format, st.sampled_from(["A", "gpus", "x.y"]), TEXT) | DECOYS


def one_of(words):
    return st.sampled_from(words.split())


# Values that Docker takes, or the two runs would agree only on an error.
VALUES = {
    "add-host": one_of("a:192.0.2.1 gpus=192.0.2.2"),
    "annotation": NAMED,
    "attach": one_of("stdout STDERR"),
    "cap-drop": one_of("ALL chown"),
    "cpu-shares": one_of("2 512"),
    "device": one_of("/dev/null:/dev/gpu /dev/zero:/dev/nvidia0:r"),
    "dns-search": one_of("example.test ."),
    "entrypoint": one_of("true echo"),
    "env": NAMED | one_of("HOME UNSET CUDA_VISIBLE_DEVICES=3 NVIDIA_VISIBLE_DEVICES=all"),
    "env-file": one_of("variables"),
    "expose": one_of("80 7000-7002/udp"),
    "group-add": one_of("44 root"),
    "health-cmd": TEXT,
    "hostname": one_of("gpus --gpus"),
    "ipc": one_of("private none"),
    "label": NAMED,
    "label-file": one_of("variables"),
    "log-opt": one_of("max-size=1m tag=--gpus"),
    "memory": one_of("64m 1G"),
    "mount": one_of('type=tmpfs,dst=/m type=tmpfs,"dst=/a,b"'),
    "name": one_of("job gpus"),
    "runtime": one_of("runc nvidia"),
    "shm-size": one_of("1g 8m"),
    "stop-timeout": one_of("-1 3"),
    "tmpfs": one_of("/t /u:ro,size=1m"),
    "ulimit": one_of("nofile=99 core=0:0"),
    "user": one_of("0 7:7"),
    "volume": one_of("./data:/data ./data:/--gpus:ro"),
    "workdir": TEXT.map("/{}".format),
}
SWITCHES = one_of("detach interactive no-healthcheck publish-all quiet read-only sig-proxy tty")
GPUS = one_of('all 1 2 count=2 device=1 "device=0,2" all,capabilities=utility driver=nvidia')


@st.composite
def launches(draw):
    names = st.lists(st.sampled_from(list(VALUES)) | one_of("env label"), min_size=2, max_size=8)
    options = [(name, draw(VALUES[name])) for name in draw(names)]
    options += [(name, None) for name in draw(st.lists(SWITCHES, max_size=3))]
    options += [("gpus", value) for value in draw(st.lists(GPUS, max_size=1))]
    options = draw(st.permutations([*options, ("network", "none")]))
    head = draw(st.sampled_from(["run", "container run", "-l error run", "--debug=false run"]))
    image = [*draw(st.sampled_from([[], ["--"]])), IMAGE]
    program = ["echo", *draw(st.lists(TEXT, max_size=4))]
    return ["docker", *head.split(), *draw(spelled(DOCKER_RUN, options)), *image, *program]


def outcome(docker, result):
    """A run's status, and the container that it left, split into its GPU settings and the rest."""
    try:
        (key,) = docker.containers() or [None]
        if not key:
            return {"status": result.returncode, "error": result.stderr}, None
        found = json.loads(json.dumps(docker.inspect(key)).replace(f'"{key}"', '"ID"'))
    finally:
        docker.clear()
    config, host = found["Config"], found["HostConfig"]
    # Docker's client shuffles the names. Only the order of one name's values has a meaning.
    variables = sorted((each.partition("=") for each in config.pop("Env")), key=lambda v: v[0])
    gpus = {name: value for name, _, value in variables if name in GPU_VARIABLES}
    gpus |= {label: config["Labels"].pop(label, None) for label in (LABEL, CARDS_LABEL)}
    gpus["requests"] = host.pop("DeviceRequests")
    return {
        "status": result.returncode,
        "output": result.stdout.replace(found["Id"], "ID"),
        "variables": [each for each in variables if each[0] not in GPU_VARIABLES],
        "name": found["Name"] if "_" not in found["Name"] else "random",
        "command": [found["Path"], *found["Args"]],
        "mounts": sorted(found["Mounts"], key=lambda mount: mount["Destination"]),
        **config,
        **host,
    }, gpus


def compare(machine, docker, words):
    """Run a command both ways, check the two containers, and say what kind of case it was."""
    plain, asked = outcome(docker, machine.command(words))
    wrapped, gpus = outcome(docker, machine.run("--quiet", *words))

    capabilities = [each["Capabilities"] for each in (asked and asked["requests"]) or []]
    if capabilities == [[["utility", "gpu"]]] and plain["Runtime"] == "nvidia":
        # That runtime reads them from a variable.
        wrapped["variables"].remove(("NVIDIA_DRIVER_CAPABILITIES", "=", "utility"))
    assert wrapped == plain
    if not gpus:
        return "Docker refused both"
    cards = gpus["GPUWRAP_GRANTED"].split(",")
    assert gpus["NVIDIA_VISIBLE_DEVICES"].split(",") == cards
    assert (gpus[LABEL], gpus[CARDS_LABEL]) == (gpus["GPUWRAP_LEASE"], gpus["GPUWRAP_GRANTED"])
    for request in asked["requests"] or []:
        assert len(cards) == len(request["DeviceIDs"] or range(max(request["Count"], 1)))
        assert cards == [uuid(int(at)) for at in request["DeviceIDs"] or []] or request["Count"]
    if plain["Runtime"] == "nvidia":
        assert not gpus["requests"]
    else:
        (request,) = gpus["requests"]
        assert request["DeviceIDs"] == cards
        assert [request["Capabilities"]] == (capabilities or [[["gpu"]]])
    return f"two containers, status {plain['status']}"


@pytest.mark.timeout(900)
@settings(
    max_examples=max(settings().max_examples // 100, 15),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(words=launches())
def test_only_the_gpu_settings_and_the_labels_differ(machine, docker, words):
    (machine.folder / "data").mkdir(exist_ok=True)
    (machine.folder / "variables").write_text("A=from a file\nCUDA_VISIBLE_DEVICES=5\n")
    event(compare(machine, docker, words))


FORGETFUL = """
from gpuwrap import cli, flags
flags.spell = lambda options, without: [w for o in options if o not in without for w in o.words]
cli.main()
"""


def test_a_rewriter_that_loses_a_switch_is_caught(machine, docker):
    words = [*docker.launch("-ie", "CUDA_VISIBLE_DEVICES=3"), "true"]
    compare(machine, docker, words)
    machine.program = [sys.executable, "-c", FORGETFUL]
    with pytest.raises(AssertionError, match=r"Stdin"):
        compare(machine, docker, words)
