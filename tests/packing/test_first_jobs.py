"""What `--memory auto` learns from the first jobs of a kind."""

from rig.driver import GIB, card
from rig.loads import HOLD
from rig.processes import eventually


def test_a_large_job_that_still_runs_counts_when_a_small_one_ends(machine):
    machine.cards([card(0), card(1)])

    def start(mebibytes):
        load = machine.load.command(mebibytes, 10, HOLD)
        return machine.start("--memory=auto", "--name=sweep", "exec", *load)

    def peaks():
        return {each["peak_memory_bytes"] for each in machine.status()["leases"]}

    large, small = start(20 * 1024), start(2 * 1024)
    large.line(), small.line()
    waiter = start(2 * 1024).queued()
    eventually(lambda: peaks() == {2 * GIB, 20 * GIB})
    estimates = machine.state / "estimates.json"
    eventually(lambda: estimates.exists() and f"{20 * GIB}" in estimates.read_text())
    small.finish()
    assert "0.62 of a GPU" in waiter.says("packing may be the cause")


def test_users_of_sudo_do_not_learn_from_each_other(one_card):
    def start(uid):
        load = one_card.load.command(4096, 10, HOLD)
        return one_card.start("--memory=auto", "exec", *load, env={"SUDO_UID": uid})

    def lease():
        (found,) = one_card.status()["leases"]
        return found

    first = start(61001)
    first.line()
    eventually(lambda: lease()["peak_memory_bytes"] and lease()["mean_utilization_percent"])
    first.finish()
    for uid, is_packed in (61002, False), (61001, True):
        job = start(uid)
        job.line()
        assert lease()["packed"] is is_packed
        job.finish()
