"""`gpuwrap.lease` keeps the promises that a launch keeps."""

import sys

from rig.processes import eventually, kill
from rig.runtimes import IMAGE

CONTAINER = f"""
    "{IMAGE}", "sleep 600", name="job", network_mode="none", labels=grant.labels,
    device_requests=[grant.device_request], environment=grant.container_environment,
"""


def program(text):
    return [sys.executable, "-uc", f"import docker, gpuwrap\n{text}"]


def reboot(lease):
    lease["caller"]["boot"]["id"] = "an earlier boot"
    for process in lease["caller"]["process"], lease["container"]["process"]:
        if process:
            process["view"] = "an earlier boot"


def test_a_container_that_would_restart_holds_its_card_after_a_reboot(one_card, docker):
    text = f"""
with gpuwrap.lease() as grant:
    docker.from_env().containers.run({CONTAINER} detach=True, restart_policy={{"Name": "always"}})
    print("started")
    input()
"""
    job = one_card.spawn(program(text))
    assert job.line() == "started"
    # A machine can go down before the record is written. No command shows when that has happened.
    eventually(lambda: any(each["container"]["restarts"] for each in one_card.leases().values()))
    helpers = one_card.processes().keys() - {job.pid}
    kill(*helpers, job.pid)
    one_card.edit_lease(reboot)
    assert not one_card.is_free()
    docker("rm", "--force", "job")
    assert one_card.is_free()


def test_a_container_that_was_never_started_is_not_removed(one_card, docker):
    text = f"with gpuwrap.lease() as grant:\n    docker.from_env().containers.create({CONTAINER})"
    one_card.command(program(text)).check_returncode()
    eventually(lambda: one_card.is_clean() and not one_card.processes())
    assert docker.inspect("job")["State"]["Status"] == "created"


def test_a_dry_run_is_refused_and_takes_nothing(machine):
    text = """
try:
    with gpuwrap.lease():
        print("granted")
except gpuwrap.Refusal as refusal:
    print("refused:", refusal)
"""
    result = machine.command(program(text), env={"GPUWRAP_DRY_RUN": "1"})
    assert result.stdout.startswith("refused:"), result
    assert machine.is_clean() and '"id"' not in machine.output("history", "--json")
