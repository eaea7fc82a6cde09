"""Several machines: `--host`, dropped connections and GNU parallel, over Debian's real sshd."""

import csv
import json
import re
import socket
import subprocess
import sys
from contextlib import closing
from datetime import date, timedelta

import pytest
from rig import CHECKOUT, require
from rig.driver import uuid
from rig.machine import Machine, set_constants
from rig.processes import eventually, kill, state
from rig.server import TOOLS, Network, Server

AWKWARD = 'it\'s \\ $(touch ran) `x` !1 "é" -;'


@pytest.fixture(scope="module")
def server(new_folder, unshare):
    with closing(Server(new_folder())) as made:
        yield made


@pytest.fixture
def network(machine, server):
    with closing(Network(server, machine)) as made:
        yield made


@pytest.fixture
def nodes(network, new_folder, library):
    """Two machines: `a` with one card, and `b` with two."""
    made = []
    for name, cards in ("a", 1), ("b", 2):
        made.append(Machine(new_folder(), library))
        made[-1].cards(cards)
        network.add(name, made[-1])
    yield made
    for each in made:
        each.close()


def errors(machine, *words):
    result = machine.run(*words, "--json")
    assert "Traceback" not in result.stderr
    return {each["host"]: each["error"] for each in json.loads(result.stdout)["hosts"]}


def table(machine, *words):
    return list(csv.DictReader(machine.output("history", "--csv", *words).splitlines()))


def test_status_shows_every_machine_in_one_report(machine, nodes):
    a, b = nodes
    a.hold("--name=train")
    for _ in range(2):
        a.queue("--name=sweep")
    b.hold("--name=serve")
    b.output("drain", "1", f"--at={date.today() + timedelta(days=9)}")
    found = json.loads(machine.output("status", "--host", "a, b,A,gone", "--json"))
    assert [(e["host"], e["error"] is None) for e in found["hosts"]] == [
        *(("a", True), ("b", True), ("gone", False))
    ]
    assert [(e["host"], e["state"]) for e in found["devices"]] == [
        *(("a", "held"), ("b", "held"), ("b", "free"))
    ]
    assert [(e["host"], e["name"]) for e in found["leases"]] == [("a", "train"), ("b", "serve")]
    assert [e["host"] for e in found["queue"]] == ["a", "a"]
    assert [(e["host"], e["kind"]) for e in found["planned"]] == [("b", "drain")]
    shown = machine.output("status", "--host=a,b,gone")
    for row in [
        r"a +0 of 1 GPU free, 1 held, 2 waiting \(NVIDIA A100.*",
        r"b +1 of 2 GPUs free, 1 held .*",
        r"gone +no answer: .*Connection refused",
        rf"b +{found['leases'][1]['id'][:8]} +root +serve +0 +\w+",
        r"a +2 jobs +root +sweep +\w+ +GPU 0 held by root",
    ]:
        assert re.search(f"(?m)^{row}$", shown), shown
    assert not machine.state.exists()


def test_history_has_each_machines_own_rows_and_totals(machine, nodes):
    a, b = nodes
    for node, name, status in (a, "=first", 0), (b, "second", 3), (a, "third", 0):
        node.run("--name", name, "exec", "sh", "-c", f"exit {status}")
        eventually(node.is_clean)
    first, second, third, gone = table(machine, "--host=a,b,gone")
    own = [row | {"host": "a", "error": ""} for row in table(a)]
    assert [first, third] == own and first["name"] == "'=first" and second["host"] == "b"
    assert {key for key, text in gone.items() if text} == {"host", "error"}
    assert [row["name"] for row in table(machine, "--host=a,b", "--failed")] == ["second"]
    assert table(machine, "--host=a,b", "--until=2020-01-01") == []

    period = "--totals", "--since=2020-01-01", "--until=2090-01-01"
    own = [row | {"host": n, "error": ""} for n in "ab" for row in table(nodes[n == "b"], *period)]
    assert table(machine, "--host=a,b", *period) == own and len(own) == 2
    assert re.search(r"(?m)^root +3 .* a,b$", machine.output("history", "--host=a,b", "--totals"))
    shown = machine.output("history", "--host=a,b", "--last=2")
    assert "b  1 job ended, 1 failed" in shown and "the last 2 of 3" in shown
    assert re.search(r"(?m)^b .* second +failed \(3\) .*\na .* third +finished", shown), shown
    found = json.loads(machine.output("history", "--host=a,b", "--json", second["id"][:6]))
    assert [each["id"] for each in found["leases"]] == [second["id"]]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_options_arrive_as_text(machine, network, server, shell):
    seen = machine.folder / "seen"
    network.add("a", machine, program=f'printf "%s\\n" "$@" >{seen}')
    accounts = server.path("/etc/passwd")
    before = accounts.read_text()
    accounts.write_text(before.replace("/bin/bash", f"/bin/{shell}"))
    try:
        machine.run("--pool=0", "status", "--host=a", "--name", AWKWARD + "\\", "--", "-x")
    finally:
        accounts.write_text(before)
    expected = ["status", "--json", f"--name={AWKWARD}\\", "--pool=0", "--", "-x"]
    assert seen.read_text().splitlines() == expected


def test_what_is_no_host_never_reaches_ssh(machine, network):
    network.ssh.write_text(f"#!/bin/sh\ntouch {machine.folder}/ran\n")
    for hosts in "-V", "a,-oPort=1", "me@-V", "a;b", "a$(b)", "ssh://a", "é":
        assert "is not a host's name" in machine.refusal("status", f"--host={hosts}")
    assert "from 1 to 100" in machine.refusal("history", "--host", " , ")
    for option in "--watch", "--interval=1s", "--prometheus":
        machine.refusal("status", "--host=a", option)
    assert "needs ssh" in machine.refusal("status", "--host=a", env={"PATH": "/nowhere"})
    assert not (machine.folder / "ran").exists()


@pytest.mark.parametrize("release", ["4bb9718", "a9b2a8d"])
def test_an_older_gpuwrap_is_one_row(machine, network, release):
    old = machine.folder / "old"
    old.mkdir()
    unpack = f"git -C {CHECKOUT} archive {release} gpuwrap | tar -x -C {old}"
    require(subprocess.call(unpack, shell=True) == 0, f"this checkout lacks {release}")
    main = "import sys; from gpuwrap.cli import main; sys.exit(main())"
    network.add("old", machine, program=f'cd {old}; exec {sys.executable} -c "{main}" "$@"')
    assert "older gpuwrap" in errors(machine, "history", "--host=old", "--totals")["old"]
    assert "older gpuwrap" in errors(machine, "status", "--host=old", "abcd")["old"]
    assert "4 of 4 GPUs free" in machine.output("status", "--host=old")


def test_a_machine_that_fails_is_one_row_and_never_a_prompt_or_a_hang(machine, network):
    network.add("good", machine)
    network.add("bare", machine, program="")
    network.add("hung", machine, program="while echo >&2; do sleep 0.2; done")
    network.add("endless", machine, program="yes")
    network.add("password", machine, settings="PubkeyAuthentication no")
    network.add("unknown", machine)
    network.describe("unknown", "HostKeyAlias other")
    asker = machine.folder / "ask"
    asker.write_text(f"#!/bin/sh\ntouch {machine.folder}/asked\n")
    asker.chmod(0o755)
    machine.environment |= {"SSH_ASKPASS": asker, "SSH_ASKPASS_REQUIRE": "force"}

    set_constants(machine, "gpuwrap.reports.remote", LARGEST_OUTPUT=1 << 20)
    found = errors(machine, "status", "--host=good,bare,endless,password,unknown")
    assert found["good"] is None and "not installed" in found["bare"]
    assert "larger than 1 MiB" in found["endless"] and "Permission denied" in found["password"]
    assert "Host key verification failed" in found["unknown"]
    assert (
        "no user 'nobody-here'"
        in errors(machine, "status", "--host=good", "--user=nobody-here")["good"]
    )
    assert not (machine.folder / "asked").exists()

    set_constants(machine, "gpuwrap.cli.hosts", STATUS_SECONDS=2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        network.describe("mute", f"Port {mute.getsockname()[1]}")
        result = machine.run("status", "--host=hung,mute")
    assert result.stdout == "hung  no answer within 2s\nmute  no answer within 2s\n"
    assert result.returncode == 125
    eventually(lambda: not machine.processes())


def test_no_answer_is_trusted(machine, network):
    answer = machine.folder / "answer"
    network.add("a", machine, program=f"echo '{{ a greeting'; cat {answer}; echo goodbye")
    keys = "id user name task why model label uuid state outcome devices since ended started"
    keys += " exit_status jobs gpu_hours used_gpu_hours waited_seconds host error"
    values = ["=1\x1b[2J[red]\n\ud800", 10**400, 1e300, -1, 2**62, True, [[]], {"\x1b": "x"}, None]
    rows = [*(dict.fromkeys(keys.split(), value) for value in values), *values]
    lists = "devices", "leases", "queue", "users", "running", "errors"
    answer.write_text(json.dumps({"version": 1, "time": 1, **dict.fromkeys(lists, rows)}))
    for words in "status", "history", "history --totals", "history --csv", "history --totals --csv":
        shown = machine.output(*words.split(), "--host=a", env={"COLUMNS": 200})
        assert r"=1\x1b[2J[red]" in shown and "\x1b" not in shown and '"=1' not in shown
    found = json.loads(machine.output("status", "--host=a", "--json"))
    assert {each["host"] for each in found["leases"]} == {"a"}

    for text, expected in [
        ('{"version": 2}', "newer gpuwrap"),
        ('{"version": 1, "devices": 3}', "not gpuwrap's report"),
        ('{"version": 1, "devices": [NaN], "leases": [], "queue": []}', "not gpuwrap's report"),
        ('{"a":' * 100_000, "not gpuwrap's report"),
    ]:
        answer.write_text(text)
        assert expected in errors(machine, "status", "--host=a")["a"]


def connect(machine, node, line, *options):
    """Run a line on `a`, whose card is held, and return once it waits. `JOB` is its launch."""
    job = f"gpuwrap exec touch {node.folder}/ran"
    line = line.replace("JOB", job).replace("LOG", str(node.folder / "log"))
    client = machine.spawn(["ssh", *options, "a", line])
    (waiter,) = eventually(node.waiters)
    return client, waiter["pid"]


@pytest.mark.parametrize(
    ("option", "line"),
    [
        ("-T", "JOB"),
        ("-T", "JOB >LOG 2>&1"),
        ("-T", "JOB 2>&1 | cat; true"),
        ("-T", "JOB &"),
        ("-T", "GPUWRAP_AFTER=first JOB"),
        ("-tt", "JOB"),
        ("-tt", "JOB >LOG 2>&1; true"),
    ],
)
def test_a_dropped_connection_leaves_no_waiter(machine, nodes, option, line):
    node = nodes[0]
    holder = node.hold("--name=first")
    client, waiter = connect(machine, node, line, option)
    kill(client.pid)
    eventually(lambda: state(waiter) == "Z")
    holder.finish()
    eventually(node.is_clean)
    assert not (node.folder / "ran").exists()


@pytest.mark.parametrize(
    ("option", "line"),
    [
        ("-T", "cd $(dirname LOG); gpuwrap --detach exec touch ran; cat"),
        ("-tt", "cd $(dirname LOG); gpuwrap --detach exec touch ran; cat"),
        ("-T", "nohup JOB >LOG & cat"),
        ("-tt", "nohup JOB >LOG & cat"),
        ("-T", "JOB >LOG 2>&1 & read go"),
    ],
)
def test_what_was_meant_to_outlive_its_connection_does(machine, nodes, option, line):
    node = nodes[0]
    holder = node.hold()
    client, _ = connect(machine, node, line, option)
    if line.endswith("read go"):
        client.finish()
    else:
        kill(client.pid)
    eventually(lambda: not {"bash", "cat"} & set(node.processes().values()))
    holder.finish()
    eventually((node.folder / "ran").exists)


def test_the_manuals_sweep_keeps_every_card_busy(machine, nodes):
    manual = (CHECKOUT / "docs/machines.md").read_text()
    recipe = re.search(r"(?ms)^parallel .*?(?=^```)", manual)[0]
    runs = machine.folder / "runs"
    runs.mkdir()
    train = machine.folder / "train.sh"
    train.write_text(
        f'#!/bin/sh\necho "$GPUWRAP_STATE_DIR $GPUWRAP_GRANTED" >{runs}/$2\n'
        f"until [ $(ls {runs} | wc -l) -ge 3 ]; do sleep 0.1; done\n"
    )
    train.chmod(0o755)
    line = recipe.replace("8/gpu1,4/gpu2", "1/a,2/b").replace("python train.py", "./train.sh")
    environment = {
        "PATH": f"{machine.environment['PATH']}:{TOOLS}/root/usr/bin",
        "HOME": runs.with_name("home"),
    }
    environment["HOME"].mkdir()
    result = machine.command(["sh", "-c", line], env=environment)
    assert result.returncode == 0, result.stderr
    a, b = nodes
    places = {f"{a.state} {uuid(0)}\n", f"{b.state} {uuid(0)}\n", f"{b.state} {uuid(1)}\n"}
    assert {each.read_text() for each in runs.iterdir()} == places
    eventually(lambda: len(table(machine, "--host=a,b", "--name=sweep")) == 4)
