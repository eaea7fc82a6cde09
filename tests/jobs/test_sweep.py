"""A sweep from its submission to its report, and what holds its jobs back."""

import json
import shlex

import pytest
from rig.machine import GPUWRAP
from rig.processes import PATIENCE, eventually


def settled(jobs, running, waiting):
    eventually(lambda: (jobs.running(), jobs.waiting()) == (set(running), set(waiting)))


def test_a_sweep_is_limited_followed_partly_killed_rerun_after_a_reboot_and_reported(machine, jobs):
    sweep = [jobs.gated(n, "--name=sweep", "--limit=2") for n in "012345"]
    line = shlex.join([GPUWRAP, "history", "--name=sweep", "--json"])
    report = jobs.script(f"{line} >report", "-n0", "--name=report", "--after-any=sweep")
    settled(jobs, sweep[:2], [*sweep[2:], report])
    assert "2 running, 4 waiting" in machine.output("status")
    assert machine.is_free("-n2")  # Those that are held back keep no card.

    following = machine.start("logs", "-f", sweep[0])
    while following.line() != "began 0":
        pass
    jobs.finish("0")
    assert following.wait(PATIENCE) == 0
    jobs.finish("1", 7)
    jobs.has_printed(sweep[2])
    assert machine.output("kill", sweep[2]) == f"killed {sweep[2]}"
    settled(jobs, sweep[3:5], [sweep[5], report])
    for each in sweep[3:5]:
        jobs.has_printed(each)
    assert "exec sh -c" in machine.output("history", sweep[1])

    jobs.reboot()
    (machine.folder / "go-1").unlink()
    *again, report = machine.output("rerun", "--failed").split()
    settled(jobs, again[:2], [*again[2:], report])
    assert machine.output("rerun", "--failed") == ""
    assert not (machine.folder / "report").exists()
    for n in "12345":
        jobs.finish(n)
    assert (
        machine.run("wait", report).returncode
        == machine.run("wait", "--name=sweep").returncode
        == 0
    )

    assert all(f"began {n}" in jobs.log(each) for n, each in zip("12345", again, strict=True))
    reported = json.loads((machine.folder / "report").read_text())["leases"]
    outcomes = {each["id"]: each["outcome"] for each in reported}
    assert [outcomes[each] for each in sweep[:3]] == ["finished", "failed", "killed"]
    assert [outcomes[each] for each in again] == ["finished"] * 5
    eventually(machine.is_clean)


def test_a_failure_cancels_the_chain_and_a_rerun_brings_it_back(one_card, jobs):
    first = jobs.gated("a", "--name=prepare")
    second = jobs.gated("b", f"--after={first[:6]}", "--name=train")
    third = jobs.gated("c", "-n0", "--after=train", "--name=publish")
    jobs.finish("a", 3)
    assert one_card.run("wait", third).returncode == 143
    assert f"({first}) ended as failed (3)" in jobs.log(second) and "began" not in jobs.log(second)

    (one_card.folder / "go-a").unlink()
    again = one_card.output("rerun", "--failed").split()
    settled(jobs, again[:1], again[1:])
    for gate in "abc":
        jobs.finish(gate)
    assert one_card.run("wait", *again).returncode == 0 and "began c" in jobs.log(again[2])


def test_a_job_that_is_not_ready_keeps_no_card(machine, jobs):
    first = jobs.gated("a", "-n0")
    jobs.gated("b", "-n4", f"--after={first}")
    assert machine.is_free("-n4")


def test_an_unknown_job_and_a_circle_are_refused(machine, jobs):
    first = jobs.gated("a", "--name=a")
    second = jobs.gated("b", "--name=b", "--after=a")
    for options, message in [
        (["--after=absent"], "'absent' is neither the id"),
        (["--after-any=0123abcd"], "--after-any: '0123abcd'"),
        (["--name=a", "--after=b"], "wait for itself"),
        (["--name=a", f"--after-any={second}"], "wait for itself"),
        (["--limit=0"], "not a number of jobs"),
    ]:
        assert message in machine.refusal("--detach", *options, "exec", "true")
    settled(jobs, [first], [second])
    assert len(list(machine.folder.glob("*.out"))) == 2


@pytest.mark.parametrize(
    "successor",
    ["{gpuwrap} --detach exec sh step.sh", "{gpuwrap} exec sh step.sh &"],
    ids=["--detach", "&"],
)
def test_a_chain_lets_a_neighbour_in(one_card, jobs, user, successor):
    alice, bob = user(4321), user(4322)
    (one_card.folder / "step.sh").write_text(
        "echo step >>order; until [ -e go ]; do sleep 0.05; done\n"
        "grep -q neighbour order || [ $(wc -l <order) -ge 8 ] && exit 0\n"
        + successor.format(gpuwrap=shlex.join(map(str, one_card.program)))
    )
    (order := one_card.folder / "order").touch()
    order.chmod(0o666)
    jobs.submit("exec", "sh", "step.sh", **alice)
    neighbour = one_card.start("exec", "sh", "-c", "echo neighbour >>order", **bob).queued()
    (one_card.folder / "go").touch()
    assert neighbour.wait(PATIENCE) == 0
    assert order.read_text().split().index("neighbour") <= 3


def test_a_job_detached_by_another_has_the_whole_pool_and_none_of_its_variables(machine, jobs):
    inner = shlex.join(
        [GPUWRAP, "-n2", "--detach", "exec", "sh", "-c", "echo began $GPUWRAP_COUNT"]
    )
    jobs.script(f"{inner} >inner; sleep 600", "--pool=1,2,3")
    path = machine.folder / "inner"
    job = eventually(lambda: path.exists() and path.read_text().strip())
    assert machine.run("wait", job).returncode == 0
    assert "got GPU 2,3" in jobs.log(job) and "began 2" in jobs.log(job)


def test_a_name_that_is_also_the_start_of_an_id_is_a_name(machine, jobs):
    other = jobs.script("true", "-n0")
    named = jobs.gated("1", "-n0", f"--name={other[:4]}")
    later = jobs.script("true", "-n0", f"--after={other[:4]}")
    settled(jobs, [named], [later])

    jobs.finish("1", 3)
    assert machine.run("wait", later).returncode == 143
    (machine.folder / "go-1").unlink()
    named, later = machine.output("rerun", "--failed").split()
    settled(jobs, [named], [later])
