"""`gpuwrap kill` ends only what is proved to be the job's, and only for its owner or root."""

import json
import os

import pytest
from rig.machine import set_constants
from rig.planting import fields_of
from rig.processes import eventually, kill, state

from gpuwrap.ledger import records
from gpuwrap.system.processes import Process

ALICE, BOB = 4321, 4322
FORGED = "f0f0f0f0f0f0f0f0"


def impatient(machine):
    set_constants(machine, "gpuwrap.jobs.killing", IDLE_SECONDS=0.5)


def only_lease(machine):
    ((path, _),) = machine.leases().items()
    return records.decode_lease(path.read_bytes(), path.stem, 0)


def plant(machine, lease, job_id=FORGED, owner=None):
    path = machine.state / f"{job_id}.lease"
    path.write_text(json.dumps(fields_of(lease)))
    if owner:
        os.chown(path, owner, owner)


def naming(lease, process):
    return lease._replace(caller=lease.caller._replace(process=process), survivor=process)


def test_a_record_that_names_another_process_is_not_believed(machine, program):
    holder, bystander = machine.hold(), program()
    plant(machine, naming(only_lease(machine), Process.find(bystander)))
    impatient(machine)
    assert "is proved to be its work" in machine.refusal("kill", "--grace=0", FORGED)
    assert state(bystander) != "Z" and holder.finish() == 0


def test_a_reused_pid_is_not_signalled(one_card, program):
    holder, later = one_card.hold(), program()
    lease = only_lease(one_card)
    kill(one_card.keeper(), holder.pid)
    plant(one_card, naming(lease, lease.caller.process._replace(pid=later)), lease.id)
    one_card.output("kill", "--grace=0", lease.id)
    assert state(later) != "Z" and one_card.is_free()


def test_an_edited_record_ends_only_its_real_job(one_card, program):
    holder, bystander = one_card.hold(), program()
    lease = only_lease(one_card)
    plant(one_card, naming(lease, Process.find(bystander)), lease.id)
    one_card.output("kill", lease.id)
    assert holder.poll() == -15 and state(bystander) != "Z"


@pytest.mark.parametrize("shares_tag", [False, True], ids=["by its PID", "by its tag"])
def test_root_does_not_kill_one_users_job_for_anothers_record(machine, user, shares_tag):
    holder = machine.hold(**user(ALICE))
    lease = only_lease(machine)
    job_id = lease.id[:15] + ("1" if lease.id.endswith("0") else "0") if shares_tag else FORGED
    plant(machine, lease, job_id, owner=BOB)
    impatient(machine)
    assert "is proved to be its work" in machine.refusal("kill", "--grace=0", job_id)
    assert holder.finish() == 0


@pytest.mark.parametrize("claims_label", [False, True], ids=["by its id", "by its label"])
def test_a_record_that_names_another_container_is_not_believed(machine, docker, claims_label):
    machine.output(*docker.launch("-d", "--name=victim"), "sleep", "600")
    eventually(lambda: only_lease(machine).container.process)
    lease = only_lease(machine)
    container = lease.container._replace(mark=lease.id if claims_label else "")
    plant(machine, lease._replace(container=container), owner=BOB)
    impatient(machine)
    assert "is proved to be its work" in machine.refusal("kill", "--grace=0", FORGED)
    assert docker.is_running("victim")


def test_only_the_owner_or_root_may_kill_and_a_name_means_ones_own(machine, jobs, user):
    alices, bobs = (machine.hold("--name=sweep", **user(each)) for each in (ALICE, BOB))
    ids = {each["pid"]: each["id"] for each in machine.status()["leases"]}
    said = machine.refusal("kill", ids[bobs.pid], ids[alices.pid], **user(BOB))
    assert "Only they or root" in said
    assert "no job of yours" in machine.refusal("kill", "--name=sweep")
    assert alices.poll() is None and bobs.poll() is None

    machine.output("kill", "--name=sweep", **user(BOB))
    assert (alices.poll(), bobs.poll()) == (None, -15)
    machine.output("kill", ids[alices.pid])
    assert alices.poll() == -15
    listed = json.loads(machine.output("history", "--json"))["leases"]
    assert sorted(each["uid"] for each in listed) == [ALICE, BOB]
