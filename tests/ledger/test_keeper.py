"""What a keeper holds, and what its lease's owner can tell it."""

import json
import os
import sys

import pytest
from rig.driver import uuid
from rig.processes import eventually, kill

from gpuwrap.ledger import lifecycle
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.runtimes.container import Container
from gpuwrap.system.ending import FAILED, Ending

# For each argument PID=CARD, takes a lease for that process and starts its keeper.
AGENT = """
import contextlib, os, sys, time
from gpuwrap.ledger import keeper
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Caller, Lease
from gpuwrap.system.processes import Process, this_boot

@contextlib.contextmanager
def note_what_is_left(descriptor):
    yield
    os.write(descriptor, " ".join(os.listdir(os.environ["GPUWRAP_STATE_DIR"])).encode())

ledger, owned = Ledger(Folder(os.environ["GPUWRAP_STATE_DIR"], create=True)), []
with ledger.change() as change:
    for number, word in enumerate(sys.argv[1:], 1):
        pid, card = word.split("=")
        process = Process.find(int(pid))
        caller = Caller(str(number) * 16, os.getuid(), "", this_boot(), process, by_variable=True)
        lease = Lease(caller, {card: 10**15}, (), 0, time.time_ns(), None, keeper_records=True)
        owned.append(OwnedLease(lease, change.add(lease)))
for each in owned:
    note = os.open(f"left-{each.lease.id}", os.O_WRONLY | os.O_CREAT)
    keeper.start(ledger, each, None, keeper.Beside([note], lambda: note_what_is_left(note)))
print("kept", flush=True)
sys.stdin.read()
"""
FIRST, SECOND = "1" * 16, "2" * 16


def lease_for(machine, *pids):
    words = [f"{pid}={uuid(number)}" for number, pid in enumerate(pids)]
    assert machine.spawn([sys.executable, "-c", AGENT, *words]).line() == "kept"


def history(machine):
    path = machine.state / "history.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [(row["id"], row["outcome"]) for row in rows]


def test_each_keeper_holds_only_its_own_lease(machine):
    jobs = [machine.spawn(["cat"]) for _ in range(2)]
    lease_for(machine, *(job.pid for job in jobs))
    by_fifo = {}
    for pid in eventually(lambda: len(found := machine.keepers()) == 2 and found):
        paths = [os.path.realpath(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")]
        (fifo,) = {os.path.basename(path) for path in paths if path.endswith(".keeper")}
        by_fifo[fifo] = pid

    kill(by_fifo[f"{FIRST}.keeper"], jobs[0].pid)
    assert [each["id"] for each in machine.status()["leases"]] == [SECOND]
    assert machine.is_free("--pool=0") and (FIRST, "unknown") in history(machine)
    jobs[1].finish()
    eventually(machine.is_clean)
    assert SECOND not in eventually((machine.folder / f"left-{SECOND}").read_text)


def test_a_withdrawn_lease_leaves_no_keeper_and_no_history(one_card):
    lease_for(one_card, os.getpid())
    waiter = one_card.queue()
    with Folder(str(one_card.state), create=False) as folder:
        ledger = Ledger(folder)
        with ledger.change() as change:
            change.withdraw(ledger.find(FIRST))
    assert waiter.line() == uuid(0)
    eventually((one_card.folder / f"left-{FIRST}").read_text)
    assert not list(one_card.state.glob(f"{FIRST}.*")) and not history(one_card)


@pytest.mark.parametrize("mishap", ["none", "keeper killed", "record deleted"])
def test_leaving_ends_the_lease_at_once_though_the_program_lives(one_card, mishap):
    lease_for(one_card, os.getpid())
    assert not one_card.is_free()
    if mishap == "keeper killed":
        kill(one_card.keeper())
    elif mishap == "record deleted":
        (one_card.state / f"{FIRST}.lease").unlink()
    lifecycle.leave(str(one_card.state), FIRST, Ending(FAILED))
    assert one_card.is_clean() and history(one_card) == [(FIRST, "failed")]
    assert not lifecycle.attach_container(str(one_card.state), FIRST, Container("docker", "/none"))


def test_a_descendant_holds_a_lease_that_was_left(one_card):
    lease_for(one_card, os.getpid())
    child = one_card.spawn(["sh", "-c", "echo; cat"], env={"GPUWRAP_LEASE": FIRST})
    child.line()
    lifecycle.leave(str(one_card.state), FIRST, Ending(FAILED))
    assert not one_card.is_free()
    child.finish()
    eventually(one_card.is_clean)
    assert history(one_card) == [(FIRST, "failed")]


def attach(machine, docker):
    lease_for(machine, os.getpid())
    socket = docker.environment["DOCKER_HOST"].removeprefix("unix://")
    assert lifecycle.attach_container(str(machine.state), FIRST, Container("docker", socket))
    return "--network=none", f"--label=gpuwrap.lease={FIRST}", docker.image, "sleep", "600"


def test_attached_containers_hold_the_lease_and_are_never_removed(one_card, docker):
    labelled = attach(one_card, docker)
    docker("create", "--name=later", *labelled)
    docker("run", "-d", "--name=job", *labelled)
    lifecycle.leave(str(one_card.state), FIRST, Ending(FAILED))
    assert not one_card.is_free()
    docker("rm", "-f", "job")
    eventually(one_card.is_clean)
    assert "later" in docker("ps", "--all")


def test_an_unstarted_container_neither_holds_the_lease_nor_is_removed(one_card, docker):
    docker("create", "--name=later", *attach(one_card, docker))
    lifecycle.leave(str(one_card.state), FIRST, Ending(FAILED))
    assert one_card.is_clean() and "later" in docker("ps", "--all")


def test_any_attached_container_holds_the_lease_across_a_reboot(one_card, docker):
    def reboot(lease):
        lease["caller"]["boot"]["id"] = "an earlier boot"
        lease["caller"]["process"]["view"] = lease["container"]["process"]["view"] = "earlier"

    labelled = attach(one_card, docker)
    docker("run", "-d", "--name=first", *labelled)
    eventually(lambda: all(each["container"]["process"] for each in one_card.leases().values()))
    docker("run", "-d", "--name=second", "--restart=always", *labelled)
    kill(one_card.keeper())
    docker("rm", "-f", "first")
    one_card.edit_lease(reboot)
    assert not one_card.is_free()
    docker("rm", "-f", "second")
    assert one_card.is_free()
