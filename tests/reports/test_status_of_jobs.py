"""What `gpuwrap status` says of jobs: their tasks, like ones, their use and their selection."""

import json
import os
import re
import shlex
import shutil
import time

import pytest
from rig import past, require
from rig.compose import Project
from rig.driver import card, sliced, uuid
from rig.loads import HOLD as UNTIL_INPUT
from rig.machine import GPUWRAP
from rig.processes import eventually, kill

from gpuwrap.system.processes import user_name

ME = user_name(os.geteuid())


def screen(machine, *options, **more):
    return machine.output("status", *options, **more)


def flat(machine, *options):
    return " ".join(screen(machine, *options).split())


def document(machine, *options):
    return json.loads(screen(machine, "--json", *options))


@pytest.fixture
def gate(machine):
    """The words of a job that runs until the test's end."""
    os.mkfifo(path := machine.folder / "gate")
    keep_open = os.open(path, os.O_RDWR)
    yield ["sh", "-c", f"read line <{path}"]
    for waiter in machine.waiters():
        machine.run("cancel", waiter["id"])
    path.unlink()
    os.close(keep_open)


def test_like_jobs_share_a_row_until_they_are_selected(one_card):
    def ended(key, hours_ago, outcome, **more):
        facts = {"uid": os.geteuid(), "name": "sweep", "outcome": outcome} | more
        return past.line(key, hours_ago + 1, hours_ago, **facts)

    past.write(
        one_card,
        ended("last week's", 170, "failed"),
        *(ended(f"done{n}", 2, outcome) for n, outcome in enumerate(["finished", "stopped"])),
        ended("failed", 1, "failed"),
        ended("of a longer name", 1, "failed", name="sweep-2"),
        ended("of another user", 1, "failed", uid=past.FIRST),
    )
    one_card.hold("--name=sweep")
    for name in "sweep", "sweep", "other", "sweep":
        one_card.queue(f"--name={name}")
    found = document(one_card)
    running, (*_, other, last) = found["leases"][0]["id"], [e["id"] for e in found["queue"]]

    shown = screen(one_card)
    assert "sweep: 1 running, 3 waiting, 2 done, 1 failed" in shown
    assert re.search(rf"^0 .* sweep .* {running[:8]}$", shown, re.MULTILINE)
    assert re.search(r"#1-4 +1 GPU .* 3 x sweep", shown) and other in shown and last not in shown

    by_name = screen(one_card, "--name", "sw*")
    assert by_name.count("GPU 0 held") == 3 and last in by_name and other not in by_name
    by_id = document(one_card, last[:4].upper(), other)
    assert (by_id["leases"], [each["place"] for each in by_id["queue"]]) == ([], [3, 4])
    assert "sweep: 1 running, 3 waiting" in screen(one_card, last)


def test_many_like_jobs_on_one_card_share_a_row(one_card):
    for _ in range(5):
        one_card.hold("-n0.1", "--name=small")
    assert re.search(r"held 0.5 .* 5 x small", screen(one_card))
    assert screen(one_card, "--name=small").count("held 0.1") == 5


def test_a_selected_job_that_has_ended_is_said_to_have(machine):
    machine.hold("--name=other")
    past.write(machine, past.line("abcdef0123456789", 2, 1, name="lr-1", outcome="failed"))
    for selection in ["abcd"], ["--name=lr-?"]:
        shown = screen(machine, *selection)
        assert "abcdef0123456789 (lr-1) has ended: failed" in shown and "other" not in shown


def test_a_job_with_no_card_has_its_tasks_beneath_it(one_card, gate):
    task = f"{shlex.quote(GPUWRAP)} --name=$name exec {shlex.join(gate)}"
    script = f"for name in fit fit fit plot; do {task} & done; wait"
    key = one_card.output("--detach", "--name=flow", "pipeline", "sh", "-c", script)
    eventually(lambda: len(one_card.waiters()) == 3)
    found = document(one_card, key)
    tasks = [each for each in found["leases"] + found["queue"] if each["id"] != key]
    assert [each["part_of"] for each in tasks] == [key] * 4

    plot = next(each["id"] for each in tasks if each["name"] == "plot")
    rows = screen(one_card).splitlines()
    at = next(at for at, row in enumerate(rows) if row.endswith(f"{key} flow: running"))
    indent = rows[at].index(key) + 2
    beneath = sorted(row[indent:] for row in rows[at + 1 : at + 3])
    assert {row.partition(":")[0] for row in beneath} == {"fit", f"{plot} plot"}
    assert screen(one_card, key).count(" fit: ") == 4


def test_a_job_that_has_ended_stays_above_its_tasks(one_card, compose):
    project = Project(one_card, compose).write(web={"gpus": "all"})
    parent = one_card.output("--detach", "--name=site", *project.words, "up", "-d")
    eventually(lambda: past.document(one_card, "--name=site")["leases"])
    (task,) = document(one_card)["leases"]
    for selection in [], [parent]:
        beneath = rf"{parent} site: finished \w+ {task['id']} \S+: running on GPU 0"
        assert re.search(beneath, flat(one_card, *selection))


def test_waiters_that_a_limit_or_another_job_holds_back(machine, gate):
    first = machine.output("--detach", "--name=sweep", "--limit=1", "exec", *gate)
    machine.output("--detach", "--name=sweep", "--limit=1", "exec", "true")
    machine.output("--detach", "-n0", "--after", first, "--after-any=sweep", "exec", "true")
    reasons = {each["cause"]: each["why"] for each in machine.waiters()}
    assert reasons == {
        "limit": "--limit allows 1 with this name at once",
        "after": f"it needs {first} to succeed, and sweep to end",
    }
    assert 'gpuwrap_waiters{cause="after"} 1' in screen(machine, "--prometheus")


def test_a_job_under_sudo_is_its_callers(one_card, user):
    one_card.hold(env={"SUDO_UID": past.FIRST})
    assert document(one_card, f"--user={past.FIRST}")["leases"][0]["uid"] == past.FIRST
    assert document(one_card, "--user=root")["leases"] == []
    labels = f'gpu="0",user="uid {past.FIRST}",uuid="{uuid(0)}"'
    assert f"gpuwrap_gpu_user_held_ratio{{{labels}}} 1.0" in screen(one_card, "--prometheus")


def test_idle_time_comes_from_every_sample_and_not_from_the_last(machine):
    machine.cards([card(0), sliced(1, {0: ("3g.20gb", {"used": 0})})])
    machine.hold("--pool=1:0")
    phases = 100, 80, UNTIL_INPUT, 100, 0, UNTIL_INPUT
    job = machine.start("--pool=0", "exec", *machine.load.command(*phases))
    job.line()

    def device(index):
        return document(machine, "--idle-after=1s")["devices"][index]

    eventually(lambda: document(machine)["leases"][1]["last_computed"])
    eventually(lambda: device(1)["idle"])
    assert (device(0)["idle"], device(0)["idle_seconds"]) == (False, 0)
    stopped_computing = time.time()
    os.write(job.stdin.fileno(), b"\n")
    job.line()
    idle = eventually(lambda: (found := device(0))["idle"] and found["idle_seconds"])
    assert 1 <= idle <= time.time() - stopped_computing
    assert re.search(r"Held but idle: GPU 0\S* for \d", flat(machine, "--idle-after=1s"))
    assert 'gpuwrap_gpu_idle_seconds{gpu="0"' in screen(machine, "--prometheus")


def test_a_card_that_nobody_samples_is_not_idle_for_any_time(one_card):
    one_card.hold()
    kill(one_card.keeper())
    for path in one_card.state.iterdir():
        if path.is_file() and "idle_since" in path.read_text():
            path.unlink()
    one_card.edit_lease(lambda lease: lease.update(since=lease["since"] - 3600 * 10**9))
    device = document(one_card)["devices"][0]
    assert (device["idle"], device["idle_seconds"]) == (False, None)


def test_a_reserved_card_is_idle_since_its_last_job(one_card):
    one_card.output("reserve", "--for=1h")
    one_card.edit_lease(lambda lease: lease.update(since=lease["since"] - 5 * 3600 * 10**9))
    assert "Held but idle: GPU 0 for 5h" in flat(one_card)
    past.write(one_card, past.line("its job", 4, 2), past.line("elsewhere", 2, 1, {1: 1}))
    assert "Held but idle: GPU 0 for 2h" in flat(one_card)


def test_jobs_beyond_their_grants_are_named_in_every_form(machine):
    require(shutil.which("promtool"), "promtool is absent")
    greedy = machine.load.command(8192, 10, UNTIL_INPUT)
    machine.start("--pool=0", "--memory=1G", "--name=greedy", "exec", *greedy).line()
    astray = machine.load.command(2048, 10, UNTIL_INPUT, card=uuid(3))
    machine.start("--pool=1", "--name=astray", "exec", *astray).line()

    eventually(lambda: document(machine)["leases"][0]["above_share"])
    first, second = document(machine)["leases"]
    assert (first["other_devices"], second["other_devices"]) == ([], [uuid(3)])
    shown = flat(machine)
    assert f"{first['id']} (greedy, of {ME}) went above its share: 8G of 1G." in shown
    assert f"{second['id']} (astray, of {ME}) computed on GPU 3, which it was not" in shown
    assert re.search(rf"stranger {ME} \d+ astray {second['id'][:8]}", shown)

    metrics = machine.run("status", "--prometheus").stdout
    assert 'gpuwrap_gpu_jobs_above_share{gpu="0",name="greedy"' in metrics
    assert 'gpuwrap_gpu_jobs_without_grant{gpu="3",name="astray"' in metrics
    verdict = machine.command(["promtool", "check", "metrics"], input=metrics)
    assert (verdict.returncode, verdict.stdout + verdict.stderr) == (0, "")


@pytest.mark.parametrize("label", ["1", "1:0"])
def test_a_card_that_fails_stays_beside_its_job(machine, label):
    unlucky = card(1) if label == "1" else sliced(1, {0: "3g.20gb"})
    machine.cards([card(0), unlucky, card(2)])
    load = machine.load.command(100, 10, UNTIL_INPUT)
    job = machine.start(f"--pool={label}", "--name=victim", "exec", *load)
    job.line()
    eventually(lambda: document(machine)["leases"][0]["peak_memory_bytes"])
    machine.cards([card(0), unlucky | {"error": 15}, card(2)])
    found = document(machine)
    key = found["leases"][0]["id"]
    assert [(each["label"], each["state"], each["leases"]) for each in found["devices"]] == [
        ("0", "free", []),
        (label, "failed", [key]),
        ("2", "free", []),
    ]
    assert re.search(rf"{label} failed GPU is lost held {ME} \d+ victim", flat(machine))

    eventually(lambda: document(machine)["leases"][0]["device_fault"])
    job.finish()
    assert "had a GPU fail under it" in machine.output("history", key)


def test_plans_are_listed_and_so_are_the_ends_of_those_in_force(machine, user):
    tomorrow, later = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(time.time() + days * 86400))
        for days in (1, 9)
    )
    machine.output("--pool=0,1", "-n2", "reserve", "--at", tomorrow, "--for=2h", "--group=root")
    machine.output("drain", "1,2", "--at", later, "--reason=new fans")
    machine.output("drain", "3", "--for=3h")
    machine.output("--pool=2", "reserve", "--for=1h", "--group=root")
    reservation, drain = document(machine)["planned"]
    assert (reservation["gid"], reservation["until"] - reservation["since"]) == (0, 7200)
    assert (drain["devices"], drain["until"]) == ({uuid(1): 1, uuid(2): 1}, None)

    shown = flat(machine)
    assert f"{tomorrow} 2h00m 0,1 reserved for the group root {reservation['id']}" in shown
    assert f"{later} 1,2 drained: new fans" in shown
    assert re.search(rf"drained {ME} 2h5\dm left", shown)
    machine.queue("--pool=2", "--time=1m", **user(past.FIRST))
    assert "GPU 2 reserved by the group root" in machine.waiters()[0]["why"]
