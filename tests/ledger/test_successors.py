"""A container that goes on under another lease, or is replaced by a copy."""

import json

import pytest
from rig.driver import uuid
from rig.processes import PATIENCE, eventually

# It ends with the status that is written to it.
OBEDIENT = "sh", "-c", "until [ -s /tmp/status ]; do sleep 0.1; done; exit $(cat /tmp/status)"


def start_job(machine, runtime):
    machine.output(*runtime.launch("-d", "--name=job"), *OBEDIENT)
    eventually(lambda: all(each["container"]["process"] for each in machine.leases().values()))
    return machine.status()["leases"][0]["id"]


@pytest.mark.parametrize("restarts", [1, 2])
def test_wait_follows_a_restarted_container_to_its_end(one_card, oci_runtime, restarts):
    job_id = start_job(one_card, oci_runtime)
    early = one_card.start("wait", job_id)
    for _ in range(restarts):
        one_card.output(oci_runtime.name, "restart", "-t", "0", "job")
    eventually(lambda: len(one_card.keepers()) == 1)
    assert "has not ended" in one_card.refusal("--no-wait", "wait", job_id, status=75)

    one_card.command([oci_runtime.name, "exec", "job", "sh", "-c", "echo 7 > /tmp/status"])
    assert early.wait(PATIENCE) == 7
    assert one_card.run("wait", job_id).returncode == 7


def test_a_later_start_is_another_job(one_card, docker):
    job_id = start_job(one_card, docker)
    docker("kill", "job")
    eventually(one_card.is_clean)
    one_card.output("docker", "start", "job")
    assert one_card.run("--no-wait", "wait", job_id).returncode == 137


def test_an_updaters_copy_of_a_container_is_shown(one_card, oci_runtime):
    start_job(one_card, oci_runtime)
    labels = json.loads(oci_runtime("inspect", "job"))[0]["Config"]["Labels"]
    oci_runtime("kill", "job")
    oci_runtime("rm", "-f", "job")
    eventually(one_card.is_clean)
    assert not one_card.status()["unleased"]  # Seeing no container there must not end the search.

    copied = [f"--label={name}={value}" for name, value in labels.items()]
    oci_runtime(*oci_runtime.launch("-d", "--name=copy", *copied)[1:], "sleep", "600")
    (shown,) = one_card.status()["unleased"]
    assert (shown["name"], shown["devices"]) == ("copy", [uuid(0)])
    assert "copy runs on GPUs without a lease" in one_card.run("doctor", "--json").stdout
