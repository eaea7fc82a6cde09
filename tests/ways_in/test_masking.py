"""--mask, and the `video` capability: every card is attached, and a variable selects the grant."""

import json

import pytest
from rig.driver import card, node, uuid
from rig.runtimes import CARDS

NEW = "570.86.10"
EVERY = set(map(uuid, range(CARDS)))
VIEW = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES" /dev/nvidia?']
VIDEO = "NVIDIA_DRIVER_CAPABILITIES=compute,video"


def lists(machine, *words):
    """The cards that the toolkit is told to attach, and CUDA's list."""
    seen = machine.variables("--pool=3", *words)
    return set(seen["NVIDIA_VISIBLE_DEVICES"].split(",")), seen["CUDA_VISIBLE_DEVICES"]


def test_every_node_is_there_and_only_the_grant_is_held(machine, oci_runtime):
    launch = "--mask", "--cdi", "--pool=3", *oci_runtime.launch("--rm", "-i")
    job = machine.start(*launch, "sh", "-c", f"{VIEW[2]}; read line")
    assert job.line().split() == [uuid(3), *sorted(map(node, range(CARDS)))]
    assert machine.is_free("--pool=0,1,2", "-n3") and not machine.is_free("--pool=3")


@pytest.mark.parametrize("origin", ["variable", "container", "config", "exec"])
def test_it_is_given_as_other_options_are(machine, docker, origin):
    launch = docker.launch(
        "--rm", "--gpus=all", *["-e", "GPUWRAP_MASK=1"] * (origin == "container")
    )
    if origin == "variable":
        machine.environment["GPUWRAP_MASK"] = "1"
    elif origin == "config":
        (machine.folder / ".config/gpuwrap").mkdir(parents=True)
        (machine.folder / ".config/gpuwrap/config.toml").write_text("mask = true\n")
    elif origin == "exec":
        launch = ["--mask", "exec", "sh", "-c", '"$@"', "sh", *launch]
    assert lists(machine, *launch) == (EVERY, uuid(3))


def test_a_failed_card_is_left_out(machine, docker):
    machine.cards([card(0), card(1, memory="!15"), card(2), card(3)])
    assert lists(machine, "--mask", *docker.launch("--rm")) == (EVERY - {uuid(1)}, uuid(3))


def test_a_job_with_no_card_gets_none(machine, docker):
    assert lists(machine, "--mask", "-n0", *docker.launch("--rm")) == ({"void"}, "")


def test_a_command_that_enters_is_told_its_card_by_uuid(machine, docker):
    machine.output("--mask", "--pool=3", *docker.launch("-d", "--name=box"), "sleep", "600")
    seen = machine.variables("-n1", "docker", "exec", "box")
    assert seen["CUDA_VISIBLE_DEVICES"] == uuid(3)


@pytest.mark.parametrize(
    "options", [["--gpus", 'all,"capabilities=compute,video"'], ["-e", VIDEO]], ids=["flag", "env"]
)
def test_video_masks_on_drivers_from_570(machine, docker, options):
    launch = docker.launch("--rm", *options)
    assert lists(machine, *launch) == ({uuid(3)}, "0")
    machine.cards(CARDS, driver=NEW)
    assert lists(machine, *launch) == (EVERY, uuid(3))
    assert "the `video` capability needs every GPU" in machine.run(*launch, "true").stderr


def test_nothing_is_masked_without_video_or_without_other_cards(machine, docker):
    machine.cards(CARDS, driver=NEW)
    assert lists(machine, *docker.launch("--rm")) == ({uuid(3)}, "0")
    machine.cards(1, driver=NEW)
    result = machine.run("--mask", *docker.launch("--rm", "-e", VIDEO), *VIEW)
    assert (result.stdout.split()[0], result.stderr) == ("0", "")


@pytest.mark.parametrize(("options", "more"), [([], ["video"]), (["--mask"], [])], ids=str)
def test_a_compose_service(machine, compose, options, more):
    machine.cards(CARDS, driver=NEW)
    device = {"driver": "nvidia", "count": 1, "capabilities": ["gpu", *more]}
    service = {
        "image": compose.image,
        "network_mode": "none",
        "container_name": "job",
        "command": ["sleep", "600"],
        "deploy": {"resources": {"reservations": {"devices": [device]}}},
    }
    (machine.folder / "compose.yaml").write_text(json.dumps({"services": {"job": service}}))
    machine.output("--pool=3", *options, "docker", "compose", "-p", "masked", "up", "-d")
    made = compose.inspect("job")
    assert set(made["HostConfig"]["DeviceRequests"][0]["DeviceIDs"]) == EVERY
    assert f"CUDA_VISIBLE_DEVICES={uuid(3)}" in made["Config"]["Env"]


@pytest.mark.parametrize(
    ("count", "driver", "options", "warns"),
    [
        (2, NEW, [], True),
        (2, NEW, ["--mask"], False),
        (1, NEW, [], False),
        (2, "565.57", [], False),
    ],
)
def test_doctor_says_when_it_is_needed(machine, count, driver, options, warns):
    machine.cards(count, driver=driver)
    report = json.loads(machine.output(*options, "doctor", "--json", env={"PATH": machine.folder}))
    assert any("--mask" in (each["remedy"] or "") for each in report["findings"]) == warns
