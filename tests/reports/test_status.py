"""`gpuwrap status`: the screen, JSON, metrics, and watching."""

import json
import os
import re
import shutil

import pytest
from rich.cells import cell_len
from rig import CHECKOUT, require
from rig.driver import GIB, card, sliced, uuid
from rig.machine import GPUWRAP
from rig.processes import PATIENCE, eventually
from rig.tmux import Terminal

from gpuwrap.system.processes import user_name

ME = user_name(os.geteuid())
HOSTILE = '\x1b[2J\n"}[red]\\\ud800\u202e'
HOSTILE_SHOWN = r'\x1b[2J\n"}[red]\\ud800\u202e'


def lines(machine, *options, **more):
    """With single spaces, AGE for each duration and CLOCK for each time of day."""
    text = re.sub(r"\b(\d+[hm])?\d+[ms]\b", "AGE", machine.output("status", *options, **more))
    text = re.sub(r"\b\d\d:\d\d\b", "CLOCK", text)
    return [" ".join(line.split()) for line in text.splitlines()]


def document(machine, *options):
    return json.loads(machine.output("status", "--json", *options))


def samples(text):
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


@pytest.fixture
def busy(machine):
    """A node with a card in every state, and a waiter for each cause."""
    stranger = machine.spawn(["sleep", "600"])
    machine.cards(
        [
            card(0, used=30 * GIB, utilisation=97, processes=None),
            card(1),
            card(2, error=15),
            card(3, used=8 * GIB, utilisation=5, processes=[(stranger.pid, 8 * GIB)]),
            *map(card, (4, 5, 6, 7)),
        ]
    )
    jobs = [machine.hold("--pool=0", "--time=1h")]
    jobs += [machine.hold("--pool=1", f"-n{n}") for n in (0.5, 0.25)]
    machine.output("drain", "4", "--reason", "new fan")
    machine.reservation = machine.output("--pool=5", "reserve", "--for=2h").split()[-1]
    waiters = [machine.queue(f"--pool={index}") for index in (3, 4, 0)]
    machine.stop(waiters[2].pid)
    waiters += [machine.queue("--pool=0,6", "-n2"), machine.queue("--pool=6")]
    machine.pids = [each.pid for each in jobs], [each.pid for each in waiters], stranger.pid
    return machine


def test_the_screen(busy):
    jobs, waiters, stranger = busy.pids
    ids = [waiter["id"] for waiter in document(busy)["queue"]]
    held = [lease["id"][:8] for lease in document(busy)["leases"]]
    assert lines(busy, "--pool=0,1,3,4,5,6", env={"COLUMNS": 109}) == [
        f"{os.uname().nodename} 1 of 6 GPUs free, 5 waiting, driver 535.161.08, CUDA 12.2",
        "",
        "GPU MODEL MEMORY UTIL STATE USER PID JOB FOR ID",
        f"0 A100-SXM4 ####. 30/40G 97% held {ME} {jobs[0]} sh AGE {held[0]}",
        "expected to end in AGE",
        f"1 A100-SXM4 ..... 0/40G 0% held 0.5 {ME} {jobs[1]} sh AGE {held[1]}",
        f"held 0.25 {ME} {jobs[2]} sh AGE {held[2]}",
        "2 failed",
        "GPU is lost",
        f"3 A100-SXM4 #.... 8/40G 5% stranger {ME} {stranger} sleep",
        f"4 A100-SXM4 ..... 0/40G 0% drained {ME} AGE",
        "new fan",
        f"5 A100-SXM4 ..... 0/40G 0% reserved {ME} AGE left AGE {busy.reservation[:8]}",
        "6 A100-SXM4 ..... 0/40G 0% free",
        "7 A100-SXM4 ..... 0/40G 0% not in pool",
        "",
        "USER FOR JOB",
        f"{ME} AGE sh: 3 running, 5 waiting",
        "",
        "QUEUE ID WANTS USER PID JOB FOR",
        "WHY",
        f"#1 {ids[0]} 1 GPU {ME} {waiters[0]} sh AGE",
        f"GPU 3 used without a lease by {ME}",
        f"#2 {ids[1]} 1 GPU {ME} {waiters[1]} sh AGE",
        "GPU 4 drained",
        f"#3 {ids[2]} 1 GPU {ME} {waiters[2]} sh AGE",
        "stopped, so others go first",
        f"#4 {ids[3]} 2 GPUs {ME} {waiters[3]} sh AGE",
        f"GPU 0 held by {ME}; expected to start in AGE, at CLOCK",
        f"#5 {ids[4]} 1 GPU {ME} {waiters[4]} sh AGE",
        f"free GPUs are kept for {ME} (sh, 2 GPUs); a --time under AGE might let it pass",
        "",
        "The pool is --pool '0,1,3,4,5,6'.",
    ]


def test_json_and_metrics(busy):
    jobs, waiters, stranger = busy.pids
    found = document(busy)
    devices = found["devices"]
    assert found["version"] == 1
    assert [each["uuid"] for each in devices[:4]] == [uuid(0), uuid(1), None, uuid(3)]
    states = "held held failed stranger drained reserved free free"
    assert [each["state"] for each in devices] == states.split()
    assert [each["held"] for each in devices] == [1, 0.75, 0, 0, 0, 1, 0, 0]
    assert devices[3]["strangers"][0]["pid"] == stranger
    assert devices[4]["drain"]["reason"] == "new fan"
    assert [each["pid"] for each in found["leases"]] == [*jobs, None]
    assert [each["pid"] for each in found["queue"]] == waiters
    causes = [each["cause"] for each in found["queue"]]
    assert causes == ["stranger", "drained", "stopped", "held", "queue"]

    figures = samples(busy.output("status", "--prometheus"))
    first = f'{{gpu="0",uuid="{uuid(0)}"}}'
    assert figures[f"gpuwrap_gpu_memory_used_bytes{first}"] == 30 * GIB
    assert figures[f"gpuwrap_gpu_utilization_ratio{first}"] == 0.97
    assert figures[f'gpuwrap_user_held_gpus{{user="{ME}"}}'] == 2.75
    assert figures['gpuwrap_waiters{cause="drained"}'] == 1

    with open(CHECKOUT / "docs/formats.md") as file:
        manual = set(re.findall(r"\w+", " ".join(re.findall("`[^`\n]+`", file.read()))))
    objects = found, devices[0], devices[3]["strangers"][0], found["leases"][0], found["queue"][0]
    names = {name.partition("{")[0] for name in figures}
    assert names.union(*objects) - manual == set()


def test_another_users_reservation_is_named_as_the_cause(one_card, user):
    one_card.output("reserve", "--for=1h", **user(61001))
    one_card.queue()
    (waiter,) = document(one_card)["queue"]
    assert waiter["cause"] == "reserved"
    assert waiter["why"].startswith("GPU 0 reserved by uid 61001; expected to start in 59m")


def test_a_reason_for_several_drains_is_given_once(machine):
    machine.output("drain", "0,1,2", "--reason=new fans")
    machine.output("drain", "3", "--reason=ECC")
    remarks = [line for line in lines(machine) if "fans" in line or "ECC" in line]
    assert remarks == ["GPU 0-2: new fans", "ECC"]


def test_the_administrators_limit_is_named_as_the_cause(machine, system_config):
    system_config("policy.max_gpus_per_user = 1")
    machine.hold()
    machine.queue()
    (waiter,) = document(machine)["queue"]
    assert (waiter["cause"], waiter["why"]) == ("quota", "a user may hold 1 GPU")


def test_a_task_has_its_short_name_in_the_row_and_its_folder_beneath(one_card):
    holder = one_card.hold()
    task = {"task": "NFCORE_FOLD:ALPHAFOLD2:PREDICT (a:1)", "folder": "/work/3f/9a2c"}
    one_card.edit_lease(lambda lease: lease["caller"].update(task))
    row, beneath = lines(one_card, env={"COLUMNS": 100})[3:5]
    assert f" {holder.pid} PREDICT (a:1) AGE " in row
    assert beneath == "NFCORE_FOLD:ALPHAFOLD2:PREDICT (a:1) in /work/3f/9a2c"


def test_a_lease_inside_a_reservation_takes_nothing_more(one_card):
    one_card.output("reserve", "--for=1h")
    one_card.hold()
    one_card.queue()
    found = document(one_card)
    assert (found["devices"][0]["held"], found["queue"][0]["cause"]) == (1, "held")


def test_a_detached_container_is_shown_by_its_name_and_its_own_process(one_card, docker):
    one_card.output(*docker.launch("-d", "--name=trainer"), "sleep", "600")
    pid = docker.inspect("trainer")["State"]["Pid"]
    eventually(lambda: any(f"{ME} {pid} trainer" in line for line in lines(one_card)))
    (lease,) = document(one_card)["leases"]
    assert lease["container"] == {"runtime": "docker", "name": "trainer", "pid": pid}


def test_idle_means_held_for_a_while_and_doing_nothing(machine):
    machine.cards([card(0), card(1, utilisation=40), sliced(2, {0: ("3g.20gb", {"used": 0})})])
    assert not any(each["idle"] for each in document(machine, "--idle-after=0")["devices"])
    for name in "0", "1", "2:0":
        machine.hold(f"--pool={name}")
    assert not any(each["idle"] for each in document(machine)["devices"])
    devices = document(machine, "--idle-after=0")["devices"]
    assert [each["label"] for each in devices if each["idle"]] == ["0", "2:0"]
    assert any(line.startswith("Held but idle: GPU 0") for line in lines(machine, "--idle-after=0"))


def test_an_unused_node_is_left_without_a_state_folder(machine):
    assert "4 of 4 GPUs free" in machine.output("status")
    assert not machine.state.exists()


def test_stand_ins_have_no_columns_for_what_only_a_driver_knows(driverless):
    assert lines(driverless, "--pool=a,b")[2:5] == ["GPU STATE", "a free", "b free"]
    assert "--pool 0,1" in driverless.output("status")


def test_a_held_card_that_the_caller_cannot_see_is_listed(machine):
    machine.hold("--pool=3")
    machine.cards(1)
    assert re.match(f"{uuid(3)[:12]}.* held", lines(machine)[4])


def test_an_invalid_entry_in_the_pool_is_pointed_out(machine):
    shown = " ".join(lines(machine, env={"CUDA_VISIBLE_DEVICES": "0,9,1"}))
    assert "ends at its first invalid entry" in shown


def test_other_peoples_text_stays_text(machine):
    require(shutil.which("promtool"), "promtool is absent")
    machine.cards([card(0, name='A "100" \\ }'), card(1, error=15), card(2, error=15)])
    machine.hold()
    machine.edit_lease(lambda lease: lease["caller"].update(task=HOSTILE, folder=HOSTILE))
    shown = machine.output("status")
    assert f"{HOSTILE_SHOWN} in {HOSTILE_SHOWN}" in shown and shown.isascii()
    assert document(machine)["leases"][0]["task"] == HOSTILE

    metrics = machine.run("status", "--prometheus").stdout
    assert r'model="A \"100\" \\ }"' in metrics
    verdict = machine.command(["promtool", "check", "metrics"], input=metrics)
    assert (verdict.returncode, verdict.stdout + verdict.stderr) == (0, "")


def test_names_that_are_spelled_out_alike_give_one_series(one_card):
    require(shutil.which("promtool"), "promtool is absent")
    one_card.hold()
    names = ["\x1b", r"\x1b", "\udcff"]
    one_card.edit_lease(lambda lease: lease["cards"].update(dict.fromkeys(names, 1)))
    metrics = one_card.run("status", "--prometheus").stdout
    labels = re.findall(r'^gpuwrap_gpu_idle{gpu="(.*)",', metrics, re.MULTILINE)
    assert labels == [*"0123", r"\\x1b", r"\\udcff"]
    verdict = one_card.command(["promtool", "check", "metrics"], input=metrics)
    assert (verdict.returncode, verdict.stdout + verdict.stderr) == (0, "")


def test_metrics_leave_no_file_in_another_programs_multiprocess_folder(machine):
    (folder := machine.folder / "multiprocess").mkdir()
    metrics = machine.output("status", "--prometheus", env={"PROMETHEUS_MULTIPROC_DIR": folder})
    assert samples(metrics)["gpuwrap_driver_up"] == 1 and list(folder.iterdir()) == []


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_the_screen_fits_with_56_cards_and_long_names(machine, width):
    seven = dict.fromkeys(range(7), "1g.5gb")
    machine.cards([sliced(index, seven) for index in range(8)])
    machine.hold("--pool=7:6", "-n0.333")
    long = {"task": "NFCORE:長い名前:" * 20, "folder": "/work" * 40}
    machine.edit_lease(lambda lease: lease["caller"].update(long))
    machine.queue("--pool=7:6")
    shown = machine.output("status", env={"COLUMNS": None if width == 80 else width})
    assert max(map(cell_len, shown.splitlines())) <= width
    assert len(re.findall(r"^\d:\d .*(free|held 0.33)", shown, re.MULTILINE)) == 56


def test_a_damaged_lease_leaves_no_card_shown_as_free(machine):
    machine.hold()
    machine.stop(machine.keeper())
    (record,) = machine.leases()
    record.write_text("{")
    result = machine.run("status")
    assert (result.returncode, result.stdout.count("unknown")) == (125, 4)
    assert f"{record} is damaged" in result.stderr
    assert samples(machine.output("status", "--prometheus"))["gpuwrap_damaged_leases"] == 1
    record.unlink()
    result = machine.run("status")
    assert result.stdout.count("unknown") == 4 and "has been deleted" in result.stderr


def test_with_a_broken_driver_the_leases_are_still_shown(machine):
    holder = machine.hold()
    machine.cards(4, error=18)
    result = machine.run("status")
    assert result.returncode == 125 and "unusable" in result.stderr
    assert f" {holder.pid} " in result.stdout
    assert samples(machine.output("status", "--prometheus"))["gpuwrap_driver_up"] == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--json --prometheus", "exclude each other"),
        ("--watch --prometheus", "cannot be watched"),
        ("--prometheus --name=a", "is for all jobs"),
        ("--name=absent", "no job has a name that matches"),
        ("abcd", "is not the id of one job"),
        ("--interval 0", "out of range"),
        ("--idle-after soon", "not a duration"),
        ("--json=maybe", "neither true nor false"),
    ],
)
def test_bad_options(machine, words, said):
    assert said in machine.refusal("status", *words.split())


@pytest.mark.parametrize("no_color", [None, "1"])
def test_a_terminal_gets_colour_unless_it_is_declined(machine, no_color):
    words = ["sh", "-c", f"{GPUWRAP} status; read line"]
    terminal = Terminal(machine, words, env={"NO_COLOR": no_color})
    assert "·····" in terminal.shows("The pool is")
    assert ("\x1b[" in terminal.screen("-e")) == (not no_color)


def test_watching_follows_the_node_and_scrolls(machine):
    machine.cards(56)
    terminal = Terminal(machine, [GPUWRAP, "status", "--watch", "--interval=0.1"])
    terminal.shows("56 of 56 GPUs free")
    machine.hold("--pool=55")
    assert "held" not in terminal.shows("55 of 56 GPUs free")
    terminal.press("Space", "PageDown")
    terminal.shows("held")
    terminal.tmux("resize-window", "-x", "120", "-y", "70")
    terminal.shows(machine.status()["leases"][0]["id"])
    terminal.shows("55 of 56")


@pytest.mark.parametrize(("key", "status"), [("q", 0), ("C-c", 130), ("C-z", 148)])
def test_watching_leaves_the_terminal_as_it_was(machine, key, status):
    line = f'trap : INT; was=$(stty -g); {GPUWRAP} status -w; echo "ended $?"'
    line += '; [ "$was" = "$(stty -g)" ] && echo restored; read line'
    terminal = Terminal(machine, ["sh", "-mc", line])
    terminal.shows("q quits")
    terminal.press(key)
    assert f"ended {status}" in terminal.shows("restored")
    assert terminal.has("cursor_flag") and not terminal.has("alternate_on")


def test_watching_json_gives_a_line_a_refresh_until_nobody_reads(machine):
    watcher = machine.start("status", "--watch", "--json", "--interval=0.1")
    assert json.loads(watcher.line())["time"] < json.loads(watcher.line())["time"]
    watcher.stdout.close()
    assert watcher.wait(PATIENCE) == 0
