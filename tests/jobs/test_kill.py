"""`gpuwrap kill` ends all of a job, whatever its kind."""

import os
import secrets
import shlex
import shutil
import sys

import pytest
from rig.compose import Project, reserving
from rig.jobs import are_gone
from rig.machine import GPUWRAP
from rig.processes import PATIENCE, eventually, state, stop
from rig.runtimes import script

SLEEPER = "echo $$ >>pids; exec sleep 600"


def test_a_host_job_ends_with_all_that_it_started(one_card, jobs):
    daemon = f"(setsid env -i sh -c '{SLEEPER}' &)"
    job = jobs.script(f"sh -c '{SLEEPER}' & {daemon}; {SLEEPER}")
    pids = jobs.pids("pids", 3)
    stop(pids[0])
    assert one_card.output("kill", "--dry-run", job) == f"would kill {job}"
    assert not any(state(pid) == "Z" for pid in pids)

    assert one_card.output("kill", "--grace=1h", job[:6].upper()) == f"killed {job}"
    assert are_gone(pids) and one_card.is_free()
    assert one_card.run("wait", job).returncode == 143
    assert "has ended already" in one_card.run("kill", job).stderr


def test_a_name_ends_those_that_run_and_those_that_wait(one_card, jobs):
    running, waiting = (jobs.gated(n, f"--name=lr-{n}") for n in "12")
    other = jobs.gated("3", "--name=other")
    jobs.has_printed(running)
    said = one_card.output("kill", "--name", "lr-*")
    assert said == f"killed {running}\ncancelled {waiting}"
    jobs.has_printed(other)
    assert "began" not in jobs.log(waiting)
    assert jobs.outcomes().items() >= {running: "killed", waiting: "cancelled"}.items()


def test_a_job_that_ignores_term_gets_kill_after_the_grace(one_card, jobs):
    job = jobs.script("trap 'echo term' TERM; echo began; while :; do sleep 0.1; done")
    jobs.has_printed(job)
    one_card.output("kill", "--grace=2", job)
    assert jobs.log(job).count("term\n") == 1 and one_card.run("wait", job).returncode == 137


def test_a_job_may_clean_up_and_still_counts_as_killed(one_card, jobs):
    job = jobs.script("trap 'sleep 1 && echo saved; exit 0' TERM; sleep 600 & echo began; wait")
    jobs.has_printed(job)
    one_card.output("kill", "--grace=1h", job)
    assert "saved" in jobs.log(job) and jobs.outcomes()[job] == "killed"
    assert one_card.run("wait", job).returncode == 1


def test_a_job_that_it_has_detached_is_left_alone(machine, jobs):
    inner = shlex.join([GPUWRAP, "--detach", "--name=inner", "exec", "sh", "-c", SLEEPER])
    outer = jobs.script(f"{inner}; echo began; sleep 600")
    jobs.has_printed(outer)
    (pid,) = jobs.pids("pids")
    assert machine.output("kill", outer) == f"killed {outer}"
    assert state(pid) != "Z" and len(jobs.running()) == 1


def test_a_pipeline_ends_with_its_tasks_and_those_that_it_starts_meanwhile(one_card, jobs):
    task = shlex.join([GPUWRAP, "exec", "sh", "-c", SLEEPER])
    text = "trap 'sh task.sh & sleep 2' TERM; sh task.sh & sh task.sh & wait"
    (one_card.folder / "task.sh").write_text(f"exec {task}")
    job = jobs.submit("pipeline", "sh", "-c", text)
    jobs.pids("pids")
    eventually(jobs.waiting)
    one_card.output("kill", "--grace=1m", job)
    assert not (jobs.running() or jobs.waiting()) and are_gone(jobs.pids("pids"))
    eventually(lambda: not one_card.processes())
    assert not list(one_card.folder.glob(".gpuwrap-*"))


@pytest.mark.parametrize(
    "options", [["--rm"], ["-d", "--restart=always"]], ids=["attached", "restarting"]
)
def test_a_container_is_stopped(one_card, jobs, oci_runtime, options):
    job = jobs.submit(*oci_runtime.launch("--name=job", *options), "sleep", "600")
    eventually(lambda: oci_runtime("ps", "-q"))
    assert one_card.output("kill", "--grace=0", job) == f"killed {job}"
    assert one_card.is_free() and not oci_runtime("ps", "-q")
    assert jobs.outcomes()[job] == "killed"


@pytest.mark.parametrize("way", ["exec", "pipeline"])
def test_a_scripts_containers_with_no_gpu_are_stopped_too(machine, jobs, oci_runtime, way):
    line = shlex.join([*oci_runtime.launch("--rm"), "sleep", "600"])
    job = jobs.submit(way, "sh", "-c", f"{line} & wait")
    machine.command([*oci_runtime.launch("-d", "--name=other"), "sleep", "600"])
    eventually(lambda: len(oci_runtime("ps", "-q").split()) == 2)
    assert machine.output("kill", "--grace=0", job) == f"killed {job}"
    assert len(oci_runtime("ps", "-q").split()) == 1 and oci_runtime.is_running("other")


def test_a_container_without_cards_is_stopped(machine, jobs, docker):
    job = jobs.submit("-n0", *docker.launch("--rm"), "sleep", "600")
    eventually(lambda: docker("ps", "-q"))
    machine.output("kill", "--grace=0", job)
    assert not docker("ps", "-q")


def test_a_restarted_container_goes_by_its_first_id(one_card, jobs, docker):
    job = jobs.submit(*docker.launch("-d", "--name=job"), "sleep", "600")
    eventually(lambda: docker("ps", "-q"))
    one_card.output("docker", "restart", "-t0", "job")
    one_card.output("kill", "--grace=0", job)
    assert one_card.is_free() and not docker.is_running("job")


def test_a_command_in_a_container_ends_and_the_container_stays(machine, jobs, oci_runtime):
    machine.output(*oci_runtime.launch("-d", "--name=box"), "sleep", "600")
    job = jobs.submit(oci_runtime.name, "exec", "box", "sh", "-c", "sleep 601 & echo began; wait")
    jobs.has_printed(job)
    machine.output("kill", job)
    listed = oci_runtime("exec", "box", "ps", "-o", "args")
    assert "sleep 600" in listed and "sleep 601" not in listed


def test_a_member_of_dockers_group_ends_a_command_that_runs_as_root(machine, jobs, docker, user):
    member = user(4321) | {"extra_groups": [os.stat(docker.socket).st_gid]}
    machine.output(*docker.launch("-d", "--name=box"), "sleep", "600", **member)
    job = jobs.submit("docker", "exec", "box", "sh", "-c", "sleep 601 & echo began; wait", **member)
    jobs.has_printed(job)
    machine.output("kill", job, **member)
    listed = docker("exec", "box", "ps", "-o", "args")
    assert "sleep 600" in listed and "sleep 601" not in listed


def test_apptainer(one_card, jobs, apptainer):
    text = "sleep 600 & echo began $!; wait"
    job = jobs.submit(*apptainer.launch(), "sh", "-c", text)
    jobs.has_printed(job)
    pid = int(jobs.log(job).partition("began ")[2].split()[0])
    one_card.output("kill", job)
    assert are_gone([pid]) and one_card.is_free()


def test_an_instance(one_card, jobs, hpc_runtime, root_folder):
    image = shutil.copytree(root_folder, one_card.folder / "root", symlinks=True)
    (image / ".singularity.d").mkdir()
    script(image / ".singularity.d/startscript", "sleep 600")
    script(image / ".singularity.d/actions/start", "exec /.singularity.d/startscript")
    program, name = hpc_runtime.name, f"gpuwrap-test-{secrets.token_hex(4)}"
    try:
        one_card.output(program, "--silent", "instance", "start", "--userns", image, name)
        one_card.output("kill", "--grace=2", "--name", name)
        assert one_card.is_free()
        assert name not in one_card.command([program, "instance", "list"]).stdout
    finally:
        one_card.command([program, "instance", "stop", "--force", name])


@pytest.mark.parametrize("options", [[], ["-d"]], ids=["attached", "-d"])
def test_a_compose_project(machine, jobs, compose, options):
    project = Project(machine, compose).write(a=reserving(count=1), b=reserving(count=1), db={})
    job = jobs.submit(*project.words, "up", *options)
    eventually(lambda: len(project.containers()) == 3)
    machine.output("kill", job)
    assert not project.containers() and machine.is_free("-n4")


def test_a_program_that_holds_a_lease(one_card, jobs):
    text = """
import gpuwrap, subprocess
with gpuwrap.lease(name="notebook") as grant:
    subprocess.Popen(["sh", "-c", "trap '' TERM; echo $$; exec sleep 600"], start_new_session=True)
    input()
"""
    program = one_card.spawn([sys.executable, "-c", text])
    child = int(program.line())
    one_card.output("kill", "--grace=1", "--name=notebook")
    assert program.wait(PATIENCE) == -15 and are_gone([child]) and one_card.is_free()


def test_a_job_can_kill_itself(one_card, jobs):
    job = jobs.script(f"{shlex.quote(GPUWRAP)} kill $GPUWRAP_LEASE; sleep 600")
    assert one_card.run("wait", job).returncode == 143
    jobs.has_printed(job, f"killed {job}")
