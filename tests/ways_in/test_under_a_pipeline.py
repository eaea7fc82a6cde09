"""A pipeline's socket and shims, and the files that a pipeline leaves."""

import json
import os
import shlex
import signal
import socket
import sys
import time
from http.client import HTTPConnection

import pytest
from rig.driver import uuid
from rig.engines import TABLE_HEADING
from rig.machine import GPUWRAP, SHOW, set_intervals
from rig.processes import PATIENCE, eventually
from rig.runtimes import IMAGE, script
from rig.ways_in import in_script

DAY = 24 * 3600

# A container fails if another is on its card, since only one of them can make the folder.
CREATE_ALL_THEN_START_ALL = f"""
import docker, json, os

work = "cd /shared; mkdir $GPUWRAP_GRANTED || exit 1; sleep 0.5; rmdir $GPUWRAP_GRANTED"
client = docker.from_env()
containers = [
    client.containers.create(
        "{IMAGE}", ["sh", "-c", work + "; printf $GPUWRAP_GRANTED"],
        network_mode="none", volumes=[os.getcwd() + ":/shared"],
        device_requests=[docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])],
    )
    for _ in range(5)
]
for container in containers:
    container.start()
print(json.dumps([[each.wait()["StatusCode"], each.logs().decode()] for each in containers]))
"""


def test_a_client_that_creates_all_its_containers_first_waits_for_no_timer(machine, docker):
    set_intervals(machine, START_WITHIN=3600)
    client = sys.executable, "-c", CREATE_ALL_THEN_START_ALL
    results = json.loads(machine.output("--pool=1,3", "pipeline", *client))
    assert [status for status, _ in results] == [0] * 5
    assert {card for _, card in results} == {uuid(1), uuid(3)}
    eventually(machine.is_clean)


@pytest.mark.parametrize(
    ("listed", "granted"),
    [((0, 1, 2), (0, 1, 2)), ((1, 2, 3), (1, 2, 3)), ((0, 1, 2, 3), (0,))],
    ids=["the pool's start", "the pool's end", "a copy of the pool"],
)
def test_a_long_list_of_uuids_is_a_wish_unless_it_is_the_whole_pool(
    machine, docker, listed, granted
):
    machine.environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(uuid, range(4)))
    wish = "--env=CUDA_VISIBLE_DEVICES=" + ",".join(map(uuid, listed))
    seen = machine.output("pipeline", *in_script(*docker.launch("--rm", "--gpus=all", wish), *SHOW))
    assert seen.split(",") == list(map(uuid, granted))


@pytest.mark.parametrize(
    "start",
    [
        """docker run --gpus "\\"device=${CUDA_VISIBLE_DEVICES:-all}\\"" """,
        'docker run --gpus "device=${CUDA_VISIBLE_DEVICES:-all}"',
        "docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES",
        f'{GPUWRAP} docker run --gpus "device=$CUDA_VISIBLE_DEVICES"',
    ],
)
def test_a_flag_that_repeats_the_pipelines_list_gets_the_default_request(machine, docker, start):
    line = f"{start} --rm --network=none {IMAGE} {shlex.join(SHOW)}; true"
    result = machine.run("--pool=1,2,3", "pipeline", "sh", "-c", line)
    assert result.stdout == f"{uuid(1)}\n", result.stderr
    assert "gets 1 of the pool's 3 GPUs" in result.stderr


def test_cards_that_a_script_names_itself_are_still_a_demand(machine, docker):
    rest = f"--rm --network=none {IMAGE} sh -c 'echo $GPUWRAP_COUNT'"
    repeating = f"docker run --gpus device=$CUDA_VISIBLE_DEVICES {rest}"
    lines = [
        f"docker run --gpus device=1,2,3 {rest}",
        "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES#*,}",
        repeating,
    ]
    pool = {"CUDA_VISIBLE_DEVICES": "1,2,3"}
    assert machine.output("pipeline", "sh", "-c", "; ".join(lines), env=pool) == "3\n2"
    pool = {"CUDA_VISIBLE_DEVICES": f"{uuid(1)},{uuid(2)}"}
    assert machine.command(["sh", "-c", f"{GPUWRAP} {repeating}"], env=pool).stdout == "2\n"


SERVER_THEN_CLIENT = f"""
import docker

for name in "server", "client":
    docker.from_env().containers.run(
        "{IMAGE}", "sleep 600", name=name, detach=True, network_mode="none",
        device_requests=[docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])],
    )
"""


def test_a_client_that_waits_for_its_own_container_is_told_how_to_share(one_card, docker):
    client = sys.executable, "-c", SERVER_THEN_CLIENT
    first = one_card.start("pipeline", *client)
    first.says("waiting for")
    assert "itself has started server; to have its containers share" in (line := first.says("\n"))
    assert "gpuwrap -n 0.5 pipeline" in line
    first.end()

    other = one_card.start("pipeline", *in_script(*docker.launch("--gpus=all"), "true"))
    other.says("waiting for")
    assert "itself" not in other.says("\n")
    other.end()

    docker.clear()
    one_card.output("-n", "0.5", "pipeline", *client)
    assert docker.is_running("server") and docker.is_running("client")


ONE_AFTER_ANOTHER = f"""
import docker

for _ in range(2):
    container = docker.from_env().containers.run(
        "{IMAGE}", "sleep 600", detach=True, network_mode="none", runtime="nvidia"
    )
    print("started", flush=True)
    input()
    container.remove(force=True)
"""


def test_a_client_is_not_told_to_share_with_a_container_that_it_has_removed(one_card, docker):
    run = one_card.start("pipeline", sys.executable, "-c", ONE_AFTER_ANOTHER)
    assert run.line() == "started"
    one_card.stop(one_card.keeper())  # Even a running keeper is slower than the next request.
    printed, said = run.communicate(b"\n\n", timeout=PATIENCE)
    assert (run.returncode, printed) == (0, b"started\n")
    assert said.startswith(TABLE_HEADING) and said.count(b"gpuwrap: ") == 1


def post(address, target):
    """Return the status and the body of the answer."""
    connection = HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect(address.removeprefix("unix://"))
        body = {"image": IMAGE, "devices": [{"path": "nvidia.com/gpu=all"}]}
        connection.request("POST", target, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            return response.status, response.read().decode()


@pytest.mark.parametrize(
    "target",
    [
        "/v5.0.0/libpod/containers/create",
        "/libpod/containers/create",
        "/v5.0.0/libpod/containers/box/start",
        "/v5.0.0/libpod/containers/box/restart",
        "/v5.0.0/libpod/pods/lab/start",
    ],
)
def test_podmans_own_api_cannot_create_or_start(machine, docker, target):
    pipeline = machine.start("pipeline", "sh", "-c", 'echo "$DOCKER_HOST"; read line')
    status, body = post(pipeline.line(), target)
    assert "gpuwrap: " in body and status == 400


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_while_the_engine_is_checked_leaves_no_folder(machine, number):
    asked = machine.folder / "asked"
    engine = script(machine.folder / "bin/snakemake", f"touch {asked}; exec sleep 600")
    pipeline = machine.start("pipeline", engine)
    eventually(asked.exists)
    os.killpg(pipeline.pid, number)
    assert pipeline.wait(PATIENCE) != 0
    eventually(lambda: not machine.processes())
    assert not list(machine.folder.glob(".gpuwrap-*"))


def fallback_folder(machine, *options):
    """Run a pipeline. Return the folder that is second on its PATH."""
    path = machine.output(*options, "pipeline", "sh", "-c", 'echo "$PATH"')
    (folder,) = [each for each in cached(machine) if str(each) == path.split(":")[1]]
    return folder


def cached(machine):
    return {path for path in (machine.folder / ".cache/gpuwrap").iterdir() if path.is_dir()}


def make_older(folder, days):
    then = time.time() - days * DAY
    for path in folder, *folder.iterdir():
        os.utime(path, (then, then))


def test_runs_that_differ_only_in_name_share_their_fallback_shims(machine):
    folders = {fallback_folder(machine, f"--name=run {number}") for number in range(2)}
    assert len(folders) == 1 and cached(machine) == folders


def test_fallback_shims_are_removed_once_unused_for_90_days(machine):
    unused, recent, used_again = (fallback_folder(machine, f"-n{count}") for count in (1, 2, 3))
    make_older(used_again, days=91)
    assert fallback_folder(machine, "-n3") == used_again
    make_older(unused, days=91)
    make_older(recent, days=89)
    new = fallback_folder(machine, "-n4")
    eventually(lambda: not machine.processes())
    assert cached(machine) == {recent, used_again, new}
