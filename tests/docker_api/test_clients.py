"""Real clients of Docker's API, under `gpuwrap pipeline`, on a real daemon."""

import hashlib
import io
import json
import os
import re
import shutil
import socket
import stat
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker as sdk
import pytest
from docker.types import DeviceRequest
from rig.compose import attached
from rig.driver import uuid
from rig.engines import EXAMPLES, installed
from rig.machine import set_intervals
from rig.processes import PATIENCE, eventually, kill, state
from rig.runtimes import IMAGE

EVERY_GPU = {"device_requests": [DeviceRequest(count=-1, capabilities=[["gpu"]])]}


class Socket:
    """A pipeline that only lives, so that the test can be the client of its socket."""

    def __init__(self, machine, *options):
        script = 'echo "$DOCKER_HOST"; read line'
        self.pipeline = machine.start(*options, "pipeline", "sh", "-c", script)
        self.address = self.pipeline.line()
        self.path = Path(self.address.removeprefix("unix://"))

    def client(self, **options):
        return sdk.DockerClient(self.address, **options)

    def create(self, command="sleep 600", timeout=PATIENCE, **options):
        containers = self.client(timeout=timeout).containers
        return containers.create(IMAGE, command, network_mode="none", **options)

    def run(self, *command, **options):
        container = self.create(*command, **options)
        container.start()
        return container

    def send(self, data):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(PATIENCE)
        connection.connect(str(self.path))
        connection.sendall(data)
        return connection

    def post(self, body, target="/v1.44/containers/create", *, head=""):
        head = head or f"Content-Length: {len(body)}"
        start = f"POST {target} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n{head}"
        return self.send(f"{start}\r\n\r\n{body}".encode())


def answer(connection):
    with connection, connection.makefile("rb") as file:
        head, _, body = re.sub(rb"(?s)^HTTP/1.1 100.*?\r\n\r\n", b"", file.read()).partition(
            b"\r\n\r\n"
        )
    return int(head.split()[1]), json.loads(body)


@pytest.fixture
def api(machine, docker):
    return Socket(machine)


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def has_waiter(machine):
    return eventually(lambda: list(machine.state.glob("*.wait")))


def test_the_example_takes_turns(machine, docker):
    program = sys.executable, EXAMPLES / "docker-api/folds.py"
    said = machine.output("--pool=1,3", "pipeline", *program, env={"IMAGE": IMAGE})
    cards = re.findall(r"GPUs \[(.*)\]", said)
    assert len(cards) == 6 and set(cards) == {uuid(1), uuid(3)}
    eventually(machine.is_clean)
    past = json.loads(machine.output("history", "--json"))["leases"]
    for card in set(cards):
        spans = sorted((each["started"], each["ended"]) for each in past if card in each["devices"])
        assert all(spans[at][1] <= spans[at + 1][0] for at in range(len(spans) - 1))
    assert len(past) == 6


def test_luigis_docker_tasks_take_turns(machine, docker):
    (machine.folder / "flow.py").write_text(f"""
import luigi, os
from luigi.contrib.docker_runner import DockerTask

class Train(DockerTask):
    fold, docker_url = luigi.IntParameter(), os.environ["DOCKER_HOST"]
    image, network_mode, mount_tmp, name = "{IMAGE}:latest", "none", False, None
    binds = ["{machine.folder}:/shared"]
    host_config_options = {{"device_requests": [{{"count": -1, "capabilities": [["gpu"]]}}]}}
    command = property(lambda self: f"sh -c 'cd /shared; mkdir $NVIDIA_VISIBLE_DEVICES || exit;"
        f" sleep 1; rmdir $GPUWRAP_GRANTED; echo $GPUWRAP_GRANTED >{{self.fold}}.done'")

    def output(self):
        return luigi.LocalTarget(f"{{self.fold}}.done")

class Folds(luigi.WrapperTask):
    def requires(self):
        return [Train(fold) for fold in range(4)]
""")
    words = installed("luigi"), "--module=flow", "Folds", "--local-scheduler", "--workers=4"
    machine.output("--pool=0,2", "pipeline", *words, env={"PYTHONPATH": machine.folder})
    cards = [path.read_text().strip() for path in machine.folder.glob("*.done")]
    assert len(cards) == 4 and set(cards) == {uuid(0), uuid(2)}


@pytest.mark.parametrize(
    ("options", "cards"),
    [
        (EVERY_GPU, [1]),
        ({"device_requests": [DeviceRequest(driver="nvidia", capabilities=[["gpu"]])]}, [1]),
        ({"device_requests": [DeviceRequest(count=2, capabilities=[["gpu", "compute"]])]}, [1, 2]),
        ({"device_requests": [DeviceRequest(device_ids=["3"], capabilities=[["gpu"]])]}, [3]),
        (
            {"device_requests": [DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=all"])]},
            [1],
        ),
        ({"runtime": "nvidia"}, [1]),
        ({"runtime": "nvidia", "environment": {"NVIDIA_VISIBLE_DEVICES": "2"}}, [2]),
        ({"environment": {"GPUWRAP_GPUS": "3"}}, [1, 2, 3]),
        ({}, []),
    ],
)
def test_each_way_of_asking(machine, docker, api, options, cards):
    machine.hold()
    container = api.run(**options)
    assert attached(docker.inspect(container.id)) == cards
    assert sorted(n for each in machine.status()["leases"] for n in each["devices"]) == sorted(
        map(uuid, [0, *cards])
    )


def test_nothing_but_the_gpus_differs_from_a_bare_create(docker, api):
    options = EVERY_GPU | {
        "environment": ["A=b=c", "EMPTY=", "UNSET", "TEXT=é\n\"'"],
        "labels": {"a": "b"},
        "devices": ["/dev/zero:/dev/other:r"],
        "group_add": ["5"],
        "hostname": "h",
        "mem_limit": 1 << 40,
        "restart_policy": {"Name": "on-failure", "MaximumRetryCount": 3},
        "volumes": ["/tmp:/a b:ro"],
    }
    real = sdk.DockerClient(docker.environment["DOCKER_HOST"])
    bare = real.containers.create(IMAGE, "sleep 600", network_mode="none", **options).attrs
    ours = api.create(**options).attrs
    for found in bare, ours:
        config = found["Config"]
        config["Env"] = {e for e in config["Env"] if not re.match("GPUWRAP_|.*_VISIBLE_DEV", e)}
        config["Labels"] = {k: v for k, v in config["Labels"].items() if "gpuwrap" not in k}
        del found["HostConfig"]["DeviceRequests"]
    assert (ours["Config"], ours["HostConfig"]) == (bare["Config"], bare["HostConfig"])


def test_a_wait_outlasts_the_clients_timeout(one_card, docker, background):
    holder, api = one_card.hold(), Socket(one_card)
    pending = background(api.run, timeout=3, **EVERY_GPU)
    has_waiter(one_card)
    with pytest.raises(TimeoutError):
        pending.result(timeout=7)
    holder.finish()
    assert attached(docker.inspect(pending.result(PATIENCE).id)) == [0]


def test_a_container_keeps_its_card_past_the_pipeline_whose_socket_goes(one_card, docker):
    api = Socket(one_card)
    container = api.run(**EVERY_GPU)
    assert stat.S_IMODE(Path(*api.path.parts[:3]).stat().st_mode) == 0o700
    kill(api.pipeline.pid)
    eventually(lambda: not Path(*api.path.parts[:3]).exists())
    assert not one_card.is_free() and eventually(lambda: not one_card.keepers("gpuwrap-socket"))
    docker("kill", container.id)
    assert one_card.is_free()


def test_a_client_that_hangs_up_leaves_the_queue(one_card, docker):
    holder, api = one_card.hold(), Socket(one_card)
    with api.post(json.dumps({"Image": IMAGE, "HostConfig": {"Runtime": "nvidia"}})):
        has_waiter(one_card)
    eventually(lambda: not one_card.status()["queue"])
    holder.finish()
    assert one_card.is_free() and not docker.containers()


def test_a_container_that_is_not_started_lets_go_and_waits_again(one_card, docker, background):
    set_intervals(one_card, START_WITHIN=0.1)
    api = Socket(one_card)
    first, second = api.create(**EVERY_GPU), api.create(name="second", **EVERY_GPU)
    first.start()
    pending = background(api.client().api.start, "second")
    has_waiter(one_card)
    first.restart(timeout=0)
    assert not docker.inspect(second.id)["State"]["Running"]
    first.kill()
    pending.result(PATIENCE)
    assert not one_card.is_free()


def test_removing_a_container_frees_its_card_and_stopping_one_cancels_its_start(
    one_card, docker, background
):
    set_intervals(one_card, START_WITHIN=600)
    api = Socket(one_card)
    api.create(**EVERY_GPU).remove()
    container = api.run(**EVERY_GPU)
    container.kill()
    one_card.hold()
    pending = background(container.start)
    has_waiter(one_card)
    api.client().api.stop(container.name)
    with pytest.raises(sdk.errors.APIError, match="was stopped while it waited"):
        pending.result(PATIENCE)


@pytest.mark.parametrize("prefix", ["docker", "REAL", 'docker -H "$DOCKER_HOST"', "GPUWRAP REAL"])
def test_the_docker_command_is_served_once(machine, docker, prefix):
    prefix = prefix.replace("REAL", shutil.which("docker")).replace("GPUWRAP", machine.program[0])
    line = (
        f"{prefix} run --rm -i --network=none --gpus all {IMAGE} sh -c 'echo $GPUWRAP_LEASE; cat'"
    )
    job = machine.start("pipeline", "sh", "-c", line)
    key = job.line()
    ((path, lease),) = machine.leases().items()
    assert (path.stem, lease["container"]["place"]) == (key, str(docker.socket))
    job.stdin.write(b"through\n")
    assert job.line() == "through" and job.finish() == 0 and machine.is_free("-n4")


def test_a_client_inside_a_lease_divides_it(one_card, docker):
    program = "gpuwrap-exec", sys.executable, EXAMPLES / "docker-api/folds.py"
    said = one_card.output("pipeline", "sh", "-c", '"$@"', "sh", *program, env={"IMAGE": IMAGE})
    assert said.count(uuid(0)) == 6


def test_streams_and_uploads_pass_through_as_they_come(api):
    client = api.client()
    events = client.events(decode=True, filters={"event": "start"})
    container = api.run("sh -c 'echo first; cat'", stdin_open=True, **EVERY_GPU)
    assert next(events)["Actor"]["ID"] == container.id
    events.close()
    logs = container.logs(stream=True, follow=True)
    assert next(logs) == b"first\n"
    attached = container.attach_socket(params={"stdin": 1, "stream": 1})
    os.write(attached.fileno(), b"second\n")
    assert next(logs) == b"second\n"

    data, archive = os.urandom(48 << 20), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        (entry := tarfile.TarInfo("big")).size = len(data)
        tar.addfile(entry, io.BytesIO(data))
    assert container.put_archive("/tmp", archive.getvalue())
    assert (
        container.exec_run("md5sum /tmp/big").output[:32].decode() == hashlib.md5(data).hexdigest()
    )
    recipe = io.BytesIO(f"FROM {IMAGE}\nLABEL built=yes".encode())
    image, _ = client.images.build(fileobj=recipe, network_mode="none")
    assert image.labels == {"built": "yes"}
    image.remove()


GPU = '"DeviceRequests":[{"Count":-1,"Capabilities":[["gpu"]]}]'
START = f'{{"Image":"{IMAGE}","Cmd":["true"],'


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (f'{START}"HostConfig":{{{GPU}}}', 400),
        (f'{START}"HostConfig":{{{GPU}}}}} {{}}', 400),
        (f'{START}"HostConfig":{{{GPU}}},"HostConfig":{{}}}}', 400),
        (f'{START}"hostconfig":{{{GPU}}},"HostConfig":{{}}}}', 400),
        (f"{START}{GPU}}}", 400),
        (f'{START}"HostConfig":{{"DeviceRequests":{{"Count":1}}}}}}', 400),
        (f'{START}"HostConfig":{{"DeviceRequests":[{{"Count":9}}]}}}}', 400),
        (f'{START}"Env":["GPUWRAP_DRY_RUN=1"]}}', 400),
        (f'{START}"HostConfig":{{{GPU}}},"Env":["A={"a" * (5 << 20)}"]}}', 413),
        ("[" * 100_000, 400),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_cannot_be_served_is_refused_as_the_daemon_would(docker, api, body, status):
    found, error = answer(api.post(body))
    assert (found, error["message"][:9]) == (status, "gpuwrap: ") and not docker.containers()


def test_every_spelling_that_the_daemon_takes_is_served(docker, api):
    body = f'{START}"hoſtconfig":{{{GPU.lower()}}}}}'  # noqa: RUF001 (Go folds this s too)
    chunked = f"{len(body.encode()):x}\r\n{body}\r\n0\r\n\r\n"
    sent = api.post(chunked, "http://x/containers/%63reate", head="Transfer-Encoding: chunked")
    assert attached(docker.inspect(answer(sent)[1]["Id"])) == [0]


@pytest.mark.parametrize("upgrade", ["", "Connection: Upgrade\r\nUpgrade: tcp\r\n"])
def test_no_second_request_slips_through_behind_the_first(docker, api, upgrade):
    body = f'{START}"HostConfig":{{{GPU}}}}}'
    first = f"GET /containers/absent/json HTTP/1.1\r\nHost: x\r\n{upgrade}\r\n"
    second = "POST /containers/create HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    sent = api.send(f"{first}{second}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    assert answer(sent)[0] == 404 and not docker.containers()


def test_http_2_is_refused_since_it_can_create_containers_too(api):
    status, error = answer(api.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))
    assert status == 400 and "takes only HTTP/1" in error["message"]


def test_errors_reach_the_client_and_hold_no_card(one_card, docker):
    api = Socket(one_card, "--no-wait")
    with pytest.raises(sdk.errors.ImageNotFound):
        api.client().containers.create("localhost/absent", **EVERY_GPU)
    with pytest.raises(sdk.errors.APIError, match="Invalid container name"):
        api.create(name="-", **EVERY_GPU)
    with pytest.raises(sdk.errors.APIError, match="/absent"):
        api.run("/absent", **EVERY_GPU)
    one_card.hold()
    with pytest.raises(sdk.errors.APIError, match=r"503.*could not get 1 GPU in time"):
        api.create(**EVERY_GPU)


def test_a_swarm_service_that_asks_for_gpus_is_refused(api):
    wanted = {"Reservations": {"GenericResources": [{"DiscreteResourceSpec": {"Kind": "gpu"}}]}}
    _, error = answer(
        api.post(json.dumps({"TaskTemplate": {"Resources": wanted}}), "/services/create")
    )
    assert "Swarm service could use GPUs" in error["message"]


def test_a_signal_that_ends_nothing_leaves_a_start_waiting(one_card, docker, background):
    api = Socket(one_card)
    container = api.run(**EVERY_GPU)
    container.kill()
    holder = one_card.hold()
    pending = background(container.start)
    has_waiter(one_card)
    with pytest.raises(sdk.errors.APIError, match="is not running"):
        api.client().api.kill(container.id, "HUP")
    holder.finish()
    pending.result(PATIENCE)
    assert not one_card.is_free()


def test_a_command_that_is_never_started_lets_go_and_cannot_start_later(one_card, docker):
    set_intervals(one_card, START_WITHIN=0.1)
    docker(*docker.launch("-d", "--name=box", "--gpus=all")[1:], "sleep", "600")
    client = Socket(one_card).client().api
    command = client.exec_create("box", "true", environment={"GPUWRAP_GPUS": "1"})
    assert one_card.output("exec", "printenv", "GPUWRAP_GRANTED") == uuid(0)
    with pytest.raises(sdk.errors.APIError, match="has lost its GPUs"):
        client.exec_start(command)


def test_a_worker_serves_again_unless_it_has_launched_or_been_killed(one_card, docker):
    api = Socket(one_card)
    server = eventually(lambda: one_card.keepers("gpuwrap-socket"))[0]

    def workers():
        return set(one_card.keepers("gpuwrap-socket")) - {server}

    api.run()
    idle = workers()
    assert idle
    for worker in idle:
        kill(worker)
    assert api.client().ping()

    first = api.run(**EVERY_GPU)
    (lease,) = one_card.leases().values()
    eventually(lambda: lease["caller"]["process"]["pid"] not in workers())
    docker("kill", first.id)
    assert attached(docker.inspect(api.run(**EVERY_GPU).id)) == [0]


def test_no_worker_outlives_a_client_that_attached_to_an_unstarted_container(machine, api):
    target = f"/v1.44/containers/{api.create().id}/attach?stream=1&stdout=1"
    with api.post("", target, head="Connection: Upgrade\r\nUpgrade: tcp") as connection:
        assert b" 101 " in connection.recv(4096)
    api.pipeline.finish()
    eventually(lambda: not machine.keepers("gpuwrap-socket"))


def test_a_commands_holder_stays_though_the_client_of_its_start_is_gone(one_card, docker):
    """The daemon answers a start before the command runs, so an answer cannot end the holder."""
    docker(*docker.launch("-d", "--name=box", "--gpus=all")[1:], "sleep", "600")
    api = Socket(one_card)
    script = "head -c 9000000 /dev/zero; touch /printed; until [ -e /end ]; do sleep 0.1; done"
    command = api.client().api.exec_create(
        "box", ["sh", "-c", script], environment={"GPUWRAP_GPUS": "1"}
    )
    (lease,) = one_card.leases().values()
    holder = lease["caller"]["process"]["pid"]

    api.post("{}", f"/v1.44/exec/{command['Id']}/start").close()
    eventually(lambda: "printed" in docker("exec", "box", "ls", "/"))
    assert state(holder) != "Z"

    docker("exec", "box", "touch", "/end")
    eventually(lambda: state(holder) == "Z")
    assert one_card.output("exec", "printenv", "GPUWRAP_GRANTED") == uuid(0)
