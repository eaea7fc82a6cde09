"""A project is one job, and its services may share its cards."""

import json
import re

import pytest
from rig.compose import Project, asking, reserving
from rig.driver import uuid
from rig.processes import PATIENCE, eventually

ALL = {"gpus": "all"}


@pytest.fixture
def project(machine, compose):
    return Project(machine, compose)


def test_two_services_share_the_only_card_until_the_last_ends(one_card, project):
    said = project.write(a=ALL, b=reserving(count=1)).up()
    assert said.count("GPU 0 is shared (a, b)") == 1
    assert project.cards() == {"a-1": [0], "b-1": [0]}
    assert one_card.status()["devices"][0]["held"] == 1
    waiter = one_card.queue()
    project.bare("stop", "a")
    eventually(lambda: len(one_card.leases()) == 1)
    assert one_card.status()["queue"]
    one_card.output("--no-wait", "docker", "start", "lab-a-1")
    project.bare("stop")
    assert waiter.line() == uuid(0) and waiter.finish() == 0
    eventually(one_card.is_clean)
    rows = json.loads(one_card.output("history", "--json"))["leases"]
    past = [each for each in rows if each["container"]]
    began = min(each["started"] for each in past)
    ended = max(each["ended"] for each in past)
    counted = sum(each["gpu_hours"] for each in past) * 3600
    assert len(past) == 3 and 0 < counted <= ended - began + 0.01
    one_card.output("--no-wait", "docker", "start", "lab-a-1", "lab-b-1")
    assert not one_card.is_free()


def test_the_share_that_is_suggested_fits(one_card, project):
    project.write(a=ALL).up()
    said = project.write(a=ALL, b=ALL | {"scale": 2}).up()
    (share,) = re.findall(r"set GPUWRAP_GPUS: ([0-9.]+)", said)
    part = ALL | asking(gpus=share)
    project.write(a=part, b=part | {"scale": 2}).up(options=["--no-wait"])
    assert share == "0.333" and project.cards() == {"a-1": [0], "b-1": [0], "b-2": [0]}


def test_services_that_name_one_card_share_it_and_the_others_get_their_own(machine, project):
    machine.hold("--pool=0")
    named = reserving(device_ids=["2"])
    said = project.write(a=named, b=named, c=named | asking(memory="1G"), d=ALL).up()
    assert "shared" not in said
    assert project.cards() == {"a-1": [2], "b-1": [2], "c-1": [2], "d-1": [1]}
    assert machine.is_free() and not machine.is_free("-n2")


def test_a_project_waits_for_a_card_each_where_that_can_fit(machine, project):
    holders = [machine.hold() for _ in range(3)]
    up = machine.start(*project.write(a=ALL, b=ALL).words, "up", "-d").queued()
    holders[0].finish()
    assert up.wait(PATIENCE) == 0 and sorted(project.cards().values()) == [[0], [3]]


def test_more_services_than_cards_are_spread_under_a_quota(machine, project, system_config):
    system_config("[policy]\nmax_gpus_per_user = 3")
    project.write(a=ALL | {"scale": 4}).up(options=["--pool=1,2"])
    assert sorted(project.cards().values()) == [[1], [1], [2], [2]]
    assert machine.is_free() and not machine.is_free("-n2")


def test_another_project_shares_nothing(one_card, compose, project):
    project.write(a=ALL).up()
    other = Project(one_card, compose, "other").write(a=ALL)
    one_card.refusal("--no-wait", *other.words, "up", "-d", status=75)


def test_nothing_waits_for_its_own_project(one_card, project):
    hook = {"pre_start": [{"command": ["sh", "-c", 'test -z "$GPUWRAP_GRANTED"']}]}
    after = {"depends_on": {"download": {"condition": "service_completed_successfully"}}}
    project.write(download=ALL | {"command": "true"}, server=asking(gpus=1) | after | hook)
    project.up(options=["--no-wait"])
    waiter = one_card.queue()
    run = "run", "--rm", "--no-deps", "server", "sh", "-c", "echo $GPUWRAP_GRANTED"
    assert one_card.output("--no-wait", *project.words, *run) == uuid(0)
    project.bare("down")
    assert waiter.line() == uuid(0)


@pytest.mark.parametrize("shares", [[0.75], [0.4, 0.4], [0.5, 0.25, 0.25]], ids=str)
def test_shares_that_fit_start_together_or_one_by_one(one_card, project, shares):
    services = {f"s{at}": asking(gpus=share) for at, share in enumerate(shares)}
    project.write(**services).up(options=["--optional"])
    assert one_card.status()["devices"][0]["held"] == sum(shares)
    project.up("--force-recreate", "s0")
    assert project.cards() == {f"{name}-1": [0] for name in services}
    assert one_card.status()["devices"][0]["held"] == sum(shares)


def test_a_share_is_made_anew_while_its_neighbour_has_two_leases(one_card, compose, project):
    slow_to_stop = {"stop_signal": "SIGCONT", "stop_grace_period": "10m"}
    project.write(a=asking(gpus=0.5) | slow_to_stop, b=asking(gpus=0.5)).up()
    before, anew = project.ids(), [*project.words, "up", "-d", "--force-recreate"]
    first = one_card.start(*anew, "a")
    eventually(lambda: len(one_card.leases()) == 3)
    second = one_card.start(*anew, "b").queued()
    compose("kill", before["a-1"])
    assert first.wait(PATIENCE) == second.wait(PATIENCE) == 0
    assert project.cards() == {"a-1": [0], "b-1": [0]}
    assert set(before.values()).isdisjoint(project.ids().values())
