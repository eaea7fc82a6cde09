"""What happens to `docker compose up` while it waits for cards, and behind a shim."""

import json
import sys
from collections import Counter

import pytest
from rig.compose import Project
from rig.driver import uuid
from rig.processes import PATIENCE, eventually
from rig.ways_in import caller

ALL = {"gpus": "all"}


@pytest.fixture
def project(machine, compose):
    machine.environment["CUDA_VISIBLE_DEVICES"] = "0,1"
    return Project(machine, compose)


def take_a_lease_named_like_a_service(machine, project):
    text = "import gpuwrap\nwith gpuwrap.lease(pool=[3], name='lab/web'): print(); input()"
    machine.spawn([sys.executable, "-uc", text]).line()


CHANGES = {
    "a service restarts": lambda machine, project: project.bare("restart", "web"),
    "a service is stopped": lambda machine, project: project.bare("stop", "web"),
    "a lease of a like name begins": take_a_lease_named_like_a_service,
    "the file changes": lambda machine, project: project.write(
        web=ALL, train=ALL | {"command": "sleep 601"}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_keeps_its_turn(machine, project, change):
    project.write(web=ALL).up()
    holder = machine.hold()
    up = machine.start(*project.write(web=ALL, train=ALL).words, "up", "-d").queued()
    later = machine.queue("--pool=1")
    CHANGES[change](machine, project)
    holder.finish()
    eventually(lambda: up.poll() is not None or later.has_printed())
    assert machine.still_waits(later)
    assert up.finish() == 0 and project.cards() == {"web-1": [0], "train-1": [1]}


def test_a_service_that_is_deleted_meanwhile_gets_no_card(machine, project):
    holder = machine.hold("-n2")
    machine.start(*project.write(a=ALL, b=ALL).words, "up").queued()
    project.write(a=ALL)
    holder.finish()
    assert list(eventually(project.cards)) == ["a-1"]
    assert machine.is_free()


def test_a_service_that_is_added_meanwhile_is_waited_for_with_the_rest(machine, compose, project):
    first, second = machine.hold(), machine.hold()
    up = machine.start(*project.write(a=ALL).words, "up", "-d").queued()
    project.write(a=ALL, b=ALL)
    first.finish()
    eventually(lambda: compose.containers() or [w["least"] for w in machine.waiters()] == [2])
    assert not compose.containers()
    second.finish()
    assert up.finish() == 0 and sorted(project.cards().values()) == [[0], [1]]


@pytest.mark.parametrize("way", ["prefix", "shim"])
@pytest.mark.parametrize("verb", ["down", "stop"])
def test_it_is_cancelled_for_its_own_project_only(machine, compose, project, way, verb):
    call = caller(machine, way)
    other = Project(machine, compose, "other").write(a=ALL)
    holder = machine.hold("-n2")
    up = machine.start(*project.write(a=ALL).words, "up", "-d").queued()
    assert call(*other.words, verb).returncode == 0
    assert machine.still_waits(up)
    result = call(*project.words, verb)
    assert result.returncode == 0, result.stderr
    holder.finish()
    assert up.finish() == 143 and not compose.containers()
    eventually(machine.is_clean)


def assert_no_card_is_held_twice(status):
    ids = {lease["id"] for lease in status["leases"]}
    outermost = [lease for lease in status["leases"] if ids.isdisjoint(lease["within"])]
    holders = Counter(card for lease in outermost for card in lease["devices"])
    assert set(holders.values()) <= {1}, status["leases"]


def test_deleted_records_come_back_as_they_were_while_a_service_has_yet_to_start(machine, project):
    gate = {"command": "sh -c 'until [ -e /go ]; do sleep 0.1; done'"}
    after = {"depends_on": {"gate": {"condition": "service_completed_successfully"}}}
    # A container that exists already takes its card from the project only when it is started.
    machine.output(*project.write(gate=gate, a=ALL, b=ALL | after).words, "create")
    up = machine.start(*project.words, "up", "-d")
    eventually(lambda: project.containers().keys() == {"gate-1", "a-1"})
    records = machine.leases().keys()
    for record in records:
        record.unlink()

    def is_restored():
        are_back = machine.leases().keys() >= records
        # Until then, `status` shows what it can and fails.
        assert_no_card_is_held_twice(json.loads(machine.run("status", "--json").stdout))
        return are_back

    eventually(is_restored)
    project.bare("exec", "-d", "gate", "touch", "/go")
    assert up.wait(PATIENCE) == 0, up.stderr.read()
    cards = project.cards()
    assert sorted([cards["a-1"], cards["b-1"]]) == [[0], [1]]
    status = machine.status()
    assert_no_card_is_held_twice(status)
    assert {card["uuid"] for card in status["devices"] if card["held"]} == {uuid(0), uuid(1)}


@pytest.mark.parametrize("verb", ["up -d", "run a", "scale a=2", "watch", "create"])
def test_a_line_that_cannot_be_read_is_refused_behind_a_shim(machine, project, verb):
    words = [*project.write(a=ALL).words, "--flag-of-tomorrow", "value", *verb.split()]
    result = caller(machine, "shim")(*words)
    assert result.stderr.startswith("gpuwrap: ") and "--flag-of-tomorrow" in result.stderr
    assert result.returncode == 125
