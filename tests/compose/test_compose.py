"""Real Compose on a real daemon: what each service gets, and for how long."""

import json
import os
import signal

import pytest
from rig import CHECKOUT
from rig.compose import Project, asking, reserving, variables
from rig.driver import card, uuid
from rig.processes import PATIENCE, eventually
from rig.runtimes import script

ALL = {"gpus": "all"}


@pytest.fixture
def project(machine, compose):
    return Project(machine, compose)


def held(machine):
    return sorted((each["task"], *each["devices"]) for each in machine.status()["leases"])


def test_each_way_of_asking_gets_its_own_card_until_a_bare_down(machine, project):
    cdi = {"devices": ["nvidia.com/gpu=all"]}
    project.write(a=reserving(count="all"), b=ALL, c={"runtime": "nvidia"}, d=cdi, web={})
    text = project.file.read_text()
    assert "b: --gpus all gets 1 of the pool's 4 GPUs" in project.up()
    cards = project.cards()
    assert cards.pop("web-1") == [] and sorted(cards.values()) == [[0], [1], [2], [3]]
    assert held(machine) == [(f"lab/{name}", uuid(cards[f"{name}-1"][0])) for name in "abcd"]
    assert os.listdir(project.file.parent) == ["compose.yaml"] and project.file.read_text() == text
    project.bare("down")
    assert machine.is_free("-n4")
    eventually(machine.is_clean)
    past = json.loads(machine.output("history", "--json"))["leases"]
    assert sorted(filter(None, (each["task"] for each in past))) == [f"lab/{n}" for n in "abcd"]


def test_the_example(machine, compose):
    words = "docker", "compose", "-f", CHECKOUT / "examples/compose/compose.yaml", "up", "-d"
    machine.output("--pool=2,3", *words, env={"IMAGE": compose.image})
    leases = machine.status()["leases"]
    assert sorted((each["task"], *each["devices"].items()) for each in leases) == [
        ("compose/chat", (uuid(2), 1)),
        *[("compose/embed", (uuid(3), 0.5))] * 2,
    ]


def test_counts_demands_models_and_wishes_are_fitted_together(machine, project):
    machine.cards([card(0), card(1, name="Tesla P100"), card(2), card(3)])
    wish = ALL | {"environment": {"CUDA_VISIBLE_DEVICES": "0"}}
    project.write(
        a=wish, b=reserving(device_ids=["0"]), c=asking(model="p100"), d=reserving(count=0)
    )
    assert "a: this job gets GPU 2, though it has CUDA_VISIBLE_DEVICES='0'" in project.up(
        "a", "b", "c"
    )
    assert project.cards() == {"a-1": [2], "b-1": [0], "c-1": [1]}
    project.up()
    assert variables(project.containers()["d-1"])["CUDA_VISIBLE_DEVICES"] == ""
    assert machine.is_free("--pool=3")


def test_a_second_up_changes_nothing_even_with_a_waiter(machine, project):
    project.write(a=reserving(count=2), b=ALL | {"scale": 2}).up()
    before = project.ids(), machine.leases().keys()
    waiter = machine.queue()
    project.up(options=["--no-wait"])
    assert (project.ids(), machine.leases().keys()) == before and not waiter.has_printed()


def test_scaling_takes_and_frees_only_the_difference(machine, project):
    project.write(a=ALL, b=ALL).up("--scale", "a=2")
    first = project.ids()
    project.up("--scale", "a=3")
    assert first.items() < project.ids().items() and not machine.is_free()
    cards = project.cards()
    project.up("--scale", "b=3", options=["--no-wait"])  # On the cards that `a` gives up.
    now = project.cards()
    assert (now["a-1"], now["b-1"]) == (cards["a-1"], cards["b-1"])
    assert sorted(now.values()) == [[0], [1], [2], [3]] and "b-3" in now
    machine.output(*project.words, "scale", "b=1")
    assert machine.is_free("-n2") and not machine.is_free("-n3")


def test_a_changed_service_keeps_its_cards_ahead_of_a_waiter(machine, project):
    holder = machine.hold()
    project.write(a=ALL, b=ALL).up()
    cards, ids = project.cards(), project.ids()
    holder.finish()
    waiter = machine.queue("--pool=1,2")
    project.write(a=ALL | {"command": "sleep 601"}, b=reserving(count=2)).up()
    now = project.cards()
    assert now["a-1"] == cards["a-1"] and set(now["b-1"]) > set(cards["b-1"])
    assert set(ids.values()).isdisjoint(project.ids().values()) and not waiter.has_printed()
    project.write(a={}, b=reserving(count=2)).up()
    assert waiter.line() == uuid(cards["a-1"][0])


def test_a_renamed_service_can_have_the_card_of_its_orphan(one_card, project):
    project.write(old=ALL).up()
    project.write(new=ALL).up("--remove-orphans", options=["--timeout=20"])
    assert project.cards() == {"new-1": [0]}


def test_a_project_waits_for_all_its_cards_and_takes_whichever_come_free(machine, compose):
    holders = [machine.hold() for _ in range(3)]
    one, two = (Project(machine, compose, n).write(a=ALL, b=reserving(count=2)) for n in "xy")
    first = machine.start(*one.words, "up", "-d")
    assert "3 GPUs for 2 containers" in first.says("held by")
    second = machine.start(*two.words, "up", "-d").queued()
    holders[2].finish()
    assert len(machine.leases()) <= 3 and not compose.containers()
    holders[1].finish()
    assert first.wait(PATIENCE) == 0
    assert sorted(n for cards in one.cards().values() for n in cards) == [1, 2, 3]
    assert second.poll() is None
    one.bare("stop")
    assert second.wait(PATIENCE) == 0 and len(two.cards()) == 2


def test_the_same_up_twice_while_it_waits(one_card, project):
    holder = one_card.hold()
    ups = [one_card.start(*project.write(a=ALL).words, "up", "-d").queued() for _ in range(2)]
    holder.finish()
    assert [each.wait(PATIENCE) for each in ups] == [0, 0]
    assert held(one_card) == [("lab/a", uuid(0))]


def test_shares_that_can_never_fit_are_refused(one_card, compose, project):
    message = one_card.refusal(*project.write(a=asking(gpus=0.6), b=asking(gpus=0.5)).words, "up")
    assert "the project 'lab' can never fit all at once on 1 GPU" in message
    assert "a-1  0.6 of 1 GPU" in message and not compose.containers()
    project.write(a=asking(gpus=0.5), b=asking(gpus=0.5)).up()
    assert project.cards() == {"a-1": [0], "b-1": [0]}
    assert "never fit" in one_card.refusal(*project.words, "up", "-d", "--scale", "a=2")
    project.write(a=reserving(device_ids=["2"]))
    assert "a: --gpus 'device=2' names GPU 2, which is outside" in one_card.refusal(
        *project.words, "up"
    )


def test_under_an_attached_up_a_card_is_free_when_its_container_ends(machine, project):
    up = machine.start(
        *project.write(a=ALL | {"command": "sh -c 'echo hi; sleep 600'"}, b=ALL).words, "up"
    )
    while "| hi" not in up.line():
        pass
    cards = eventually(lambda: len(found := project.cards()) == 2 and found)
    project.bare("stop", "b")
    machine.output("--pool", cards["b-1"][0], "exec", "true")
    assert not machine.is_free("--pool", cards["a-1"][0])
    os.killpg(up.pid, signal.SIGINT)
    up.wait(PATIENCE)
    assert project.cards() == {} and machine.is_free("-n4")


def test_containers_keep_their_cards_when_compose_is_killed(one_card, project):
    up = one_card.start(*project.write(a=ALL).words, "up")
    eventually(project.cards)
    up.end()
    assert not one_card.is_free()
    project.bare("kill")
    assert one_card.is_free()


def test_a_service_holds_its_card_while_it_waits_for_another_and_while_it_restarts(
    one_card, project
):
    gate = {"command": "sh -c 'until [ -e /go ]; do sleep 0.1; done'"}
    after = {"depends_on": {"gate": {"condition": "service_completed_successfully"}}}
    project.write(gate=gate, a=ALL | after | {"command": "sleep 0.3", "restart": "unless-stopped"})
    up = one_card.start(*project.words, "up", "-d")
    eventually(lambda: "gate-1" in project.cards())
    waiter = one_card.queue()
    project.bare("exec", "-d", "gate", "touch", "/go")
    assert up.wait(PATIENCE) == 0
    eventually(lambda: project.containers("-a")["a-1"]["RestartCount"] > 2)
    assert not waiter.has_printed()
    project.bare("stop")
    assert waiter.line() == uuid(0)


def test_create_holds_nothing_and_start_and_restart_hold_the_same_cards(machine, project):
    machine.output(*project.write(a=ALL | {"scale": 3}).words, "create")
    cards = project.cards("-a")
    assert sorted(cards.values()) == [[0], [1], [2]] and machine.is_free("-n4")
    holder = machine.hold("--pool=1")
    start = machine.start("docker", "compose", "-p", "lab", "start").queued()  # With no file.
    assert project.cards() == {}
    holder.finish()
    assert start.wait(PATIENCE) == 0 and project.cards() == cards
    waiter = machine.queue("--pool=0,1,2")
    machine.output(*project.words, "restart")
    eventually(lambda: [task for task, _ in held(machine)] == ["lab/a"] * 3)
    assert not waiter.has_printed()


def test_run_is_granted_with_what_it_depends_on(machine, project):
    project.write(job=ALL | {"depends_on": ["db"], "profiles": ["tools"]}, db=ALL, other=ALL)
    run = "run", "--rm", "-e", "GPUWRAP_GPUS=3", "job", "sh", "-c"
    result = machine.run(*project.words, *run, "cat; echo $GPUWRAP_COUNT; exit 7", input="in\n")
    assert (result.returncode, result.stdout) == (7, "in\n3\n")
    assert list(project.cards()) == ["db-1"] and machine.is_free("-n3")
    assert "asks for 5" in machine.refusal(*project.words, "run", "-e", "GPUWRAP_GPUS=5", "job")


def test_a_stopped_service_on_anothers_network_waits_for_its_own_card(machine, project):
    project.write(a={}, b=ALL | {"network_mode": "service:a"}).up()
    project.bare("stop")
    machine.hold("--pool=0")
    machine.refusal("--no-wait", *project.words, "up", "-d", status=75)
    assert project.cards() == {}


def test_a_dry_run_shows_the_changes_and_makes_none(machine, project):
    project.write(a=ALL | {"scale": 2}).up()
    ids = project.ids()
    project.write(a=ALL, b=reserving(device_ids=["3"]))
    lines = ["a-1 would keep GPU 0", "a-2 would free GPU 1", "b-1 would get GPU 3"]
    assert machine.output("--dry-run", *project.words, "up").splitlines() == lines
    assert lines[2] in project.up("--dry-run")
    assert project.ids() == ids and len(machine.leases()) == 2


def test_containers_from_a_bare_up_are_refused_until_they_are_made_anew(machine, project):
    project.write(a=ALL).bare("up", "-d")
    assert "--force-recreate" in machine.refusal(*project.words, "up", "-d")
    project.up("--force-recreate")
    project.bare("stop")
    eventually(machine.is_clean)
    project.bare("start")
    project.up()
    assert held(machine) == [("lab/a", uuid(0))]


@pytest.mark.parametrize("way", ["name", "script", "shim", "pipeline", "exec", "host", "stdin"])
def test_other_ways_to_call_it(machine, compose, project, way):
    machine.hold()
    up, options = ["-f", project.write(a=ALL).file, "up", "-d"], {}
    if way == "shim":
        machine.output("shim", "shims")
        options["env"] = {"PATH": f"{machine.folder}/shims:{os.environ['PATH']}"}
    words = {
        "name": ["docker-compose", *up],
        "script": [script(machine.folder / "bin/docker-compose", 'exec docker compose "$@"'), *up],
        "pipeline": ["pipeline", "sh", "-c", 'docker-compose "$@"', "sh", *up],
        "exec": ["exec", "sh", "-c", 'docker compose "$@"', "sh", *up],
        "host": ["docker", "-H", compose.environment["DOCKER_HOST"], "compose", *up],
        "stdin": ["docker", "compose", "-p", "lab", "-f", "-", "up", "-d"],
    }.get(way)
    if way == "shim":
        result = machine.command(["sh", "-c", 'docker compose "$@"', "sh", *up], **options)
    else:
        result = machine.run(*words, input=project.file.read_text())
    assert result.returncode == 0 and "cannot read" not in result.stderr, result.stderr
    assert project.cards() == {"a-1": [1]} and not machine.is_free("--pool=1")


def test_a_mistake_in_the_file_gets_composes_own_error(machine, project):
    project.file.write_text("services: [")
    result, bare = (
        run([*project.words, "up"]) for run in (lambda w: machine.run(*w), machine.command)
    )
    assert result.returncode == bare.returncode != 0 and result.stderr.endswith(bare.stderr)


def test_a_project_that_fails_to_start_frees_its_cards(machine, project):
    project.write(a=ALL | {"command": "/absent"}, b=ALL | {"depends_on": ["a"]})
    assert machine.run(*project.words, "up", "-d").returncode == 1
    assert machine.is_free("-n4") and len(project.containers("-a")) == 2


def test_a_global_option_that_is_not_in_composes_help_takes_its_value(machine, compose):
    project = Project(machine, compose).write(train=reserving(count=1))
    project.words += ["--insecure-registry", "localhost"]
    project.up(options=["--pool=3"])
    assert project.cards() == {"train-1": [3]}


def test_a_service_that_runs_without_a_lease_excuses_no_stranger_elsewhere(machine, project):
    project.write(a=ALL).up()
    project.bare("stop")
    eventually(machine.is_clean)
    project.bare("start")
    working = [(os.getpid(), 2**30)]
    machine.cards([card(0, processes=working), card(1, processes=working), card(2), card(3)])
    project.write(a=ALL, b=ALL).up()
    assert held(machine) == [("lab/a", uuid(0)), ("lab/b", uuid(2))]
