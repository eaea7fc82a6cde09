"""An upgrade in place: an earlier release starts the work, and today's source replaces its files.

The earlier releases are built from the checkout's git history. A test runs against each of them,
unless it is marked `only_from` one.
"""

import json
import secrets
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from rig import CHECKOUT, require
from rig.compose import Project
from rig.driver import uuid
from rig.machine import GPUWRAP, HOLD, SHOW, STANDBY
from rig.processes import eventually, kill
from rig.runtimes import script
from rig.ways_in import docker_run

FIRST, SECOND = RELEASES = "4bb9718", "a9b2a8d"
ALL = {"gpus": "all"}
SERVE = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]

# The first release imports its driver modules late if the machine has an idle core, and else early.
# A GPU node usually has one, so the tests claim many, whatever the load on this machine.
MAIN = """
import os, sys
os.cpu_count = lambda: 4096
from gpuwrap.cli import main
sys.exit(main())
"""


def only_from(release):
    return pytest.mark.parametrize("old_package", [release], indirect=True)


@pytest.fixture(scope="session", params=RELEASES)
def old_package(request, new_folder):
    require(shutil.which("git"), "git is absent")
    command = ["git", "-C", CHECKOUT, "archive", request.param, "gpuwrap"]
    archive = subprocess.run(command, capture_output=True, check=False)
    require(archive.returncode == 0, f"this checkout lacks {request.param}: {archive.stderr}")
    folder = new_folder()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder / "gpuwrap"


@pytest.fixture
def package(machine, old_package):
    """Install the old release as the machine's gpuwrap, in a virtual environment of its own."""
    folder = machine.folder / "venv"
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    # This lends it the tests' libraries, but not their editable install of this checkout.
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    machine.program = [folder / "bin/python", "-c", MAIN]
    return shutil.copytree(old_package, site_packages / "gpuwrap")


@pytest.fixture(autouse=True)
def upgrade(package):
    """The function that replaces the old release's files with today's."""

    def replace_files():
        shutil.rmtree(package)
        shutil.copytree(CHECKOUT / "gpuwrap", package)

    return replace_files


def report(machine, command):
    return json.loads(machine.output(command, "--json"))


def await_recorded_process(machine):
    """Wait until the keeper has written the container's process into the only lease."""
    eventually(lambda: any(lease["container"]["process"] for lease in machine.leases().values()))


# Each of these starts a job, and returns the function that ends it without gpuwrap's help.


def host_job(machine, request):
    return machine.hold().finish


def detached_container(machine, runtime):
    machine.output(*runtime.launch("-d", "--name=job"), *SERVE)
    await_recorded_process(machine)
    return lambda: runtime("stop", "job")


def docker_container(machine, request):
    return detached_container(machine, request.getfixturevalue("docker"))


def podman_container(machine, request):
    return detached_container(machine, request.getfixturevalue("podman"))


def apptainer_instance(machine, request):
    image = machine.folder / "image"
    shutil.copytree(request.getfixturevalue("apptainer").image, image, symlinks=True)
    (image / ".singularity.d").mkdir()
    for name in "actions/start", "startscript":
        script(image / ".singularity.d" / name, 'exec "$@"')
    machine.environment["APPTAINER_CONFIGDIR"] = str(machine.folder / "apptainer")
    name = f"gpuwrap-test-{secrets.token_hex(4)}"

    def stop():
        machine.command(["apptainer", "instance", "stop", "--force", name])

    request.addfinalizer(stop)
    machine.output("apptainer", "--silent", "instance", "start", "--userns", image, name)
    await_recorded_process(machine)
    return stop


every_kind_of_job = pytest.mark.parametrize(
    "start_job", [host_job, docker_container, podman_container, apptainer_instance]
)


@every_kind_of_job
def test_a_job_keeps_its_card_and_its_old_keeper_frees_it(one_card, upgrade, start_job, request):
    end_job = start_job(one_card, request)
    keeper = one_card.keeper()
    upgrade()
    assert not one_card.is_free()
    (lease,) = report(one_card, "status")["leases"]
    assert (lease["devices"], lease["unsure"], lease["has_keeper"]) == ({uuid(0): 1}, None, True)
    assert one_card.keepers() == [keeper]

    end_job()
    # No gpuwrap runs meanwhile, so only the keeper can have cleared the lease.
    eventually(lambda: one_card.is_clean() and not one_card.keepers())
    (ended,) = report(one_card, "history")["leases"]
    assert (ended["id"], ended["end_estimated"]) == (lease["id"], False)
    assert one_card.is_free()


@every_kind_of_job
def test_a_job_whose_keeper_was_killed_keeps_its_card_until_it_ends(
    one_card, upgrade, start_job, request
):
    end_job = start_job(one_card, request)
    kill(one_card.keeper())
    upgrade()
    assert not one_card.is_free()
    waiter = one_card.queue()
    end_job()
    assert waiter.line() == uuid(0)
    assert waiter.finish() == 0
    eventually(one_card.is_clean)


def test_a_share_keeps_its_size_and_its_end_wakes_a_new_waiter(one_card, upgrade):
    job = one_card.hold("-n", "0.75")
    upgrade()
    assert one_card.is_free("-n", "0.25")
    waiter = one_card.queue("-n", "0.5")
    job.finish()
    assert waiter.line() == uuid(0)


def test_an_old_keeper_restores_a_deleted_state_folder(one_card, upgrade):
    one_card.hold()
    one_card.keeper()
    upgrade()
    shutil.rmtree(one_card.state)
    assert not one_card.is_free()
    eventually(one_card.leases)


def test_an_old_job_lends_its_card_to_a_new_nested_call(one_card, upgrade):
    job = one_card.start(
        "exec", "sh", "-c", 'echo; read line; "$@"', "sh", *one_card.program, "exec", *SHOW
    )
    job.line()
    upgrade()
    job.stdin.close()
    assert job.line() == uuid(0)


def test_a_container_that_the_old_release_created_starts_on_its_card(machine, upgrade, oci_runtime):
    words = "create", "--network=none", "--name=job", oci_runtime.image, *SERVE
    machine.output("--pool=2", oci_runtime.name, *words)
    upgrade()
    holder = machine.hold("--pool=2")
    start = machine.start(oci_runtime.name, "start", "job").queued()
    holder.finish()
    assert start.finish() == 0
    assert oci_runtime("exec", "job", *SHOW) == uuid(2)
    assert not machine.is_free("--pool=2")
    waiter = machine.queue("--pool=2")
    oci_runtime("stop", "job")
    assert waiter.line() == uuid(2)


def assert_includes(new, old):
    """A report may gain fields in a new release, but none may go or change."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_includes(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_includes(*pair)
    else:
        assert new == old


def test_leases_reservations_drains_and_history_read_the_same(machine, upgrade, docker):
    machine.output("--pool=0", "-n", "0.5", "exec", "true")
    machine.output("--pool=0", *docker.launch("--rm", "--name=ended"), "true")
    machine.output("-n2", "reserve", "--for=1h")
    machine.output("release")
    eventually(machine.is_clean)
    machine.output("--pool=0", *docker.launch("-d", "--name=job"), *SERVE)
    await_recorded_process(machine)
    machine.hold("--pool=1", "-n", "0.25")
    reservation = machine.output("--pool=2", "reserve", "--for=2h").split()[-1]
    machine.output("drain", "3", "--reason=a loud fan")
    status, history = report(machine, "status"), report(machine, "history")
    assert [card["state"] for card in status["devices"]] == ["held", "held", "reserved", "drained"]
    assert len(history["leases"]) == 3
    del status["time"], history["until"]

    upgrade()
    assert_includes(report(machine, "status"), status)
    counted = report(machine, "history")
    # The totals now count the running jobs too, which the old release left out.
    (old_total,), (total,) = history.pop("users"), counted["users"]
    assert total["leases"] - total["running"] == old_total["leases"]
    running_hours = sum(lease["gpu_hours"] for lease in counted["running"])
    assert total["gpu_hours"] - running_hours == pytest.approx(old_total["gpu_hours"])
    assert {card["uuid"] for card in history.pop("devices")} <= {
        card["uuid"] for card in counted["devices"]
    }
    assert_includes(counted, history)

    assert machine.output("exec", *SHOW) == uuid(2)
    machine.output("release", reservation)
    machine.output("resume", "3")
    assert machine.output("-n2", "exec", *SHOW) == f"{uuid(2)},{uuid(3)}"
    later = report(machine, "history")
    assert_includes(later["leases"][:3], history["leases"])
    assert reservation in [lease["id"] for lease in later["leases"]]


def test_a_config_file_means_the_same(machine, upgrade, docker):
    config = machine.folder / ".config/gpuwrap/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text("""
        gpus = 2
        pool = [1, 2, 3]
        model = ["a100", "h100"]
        compute_capability = 8.0
        cuda_version = 12.1
        busy_above = "1G"
        timeout = "0.1s"
        timeout_status = 175
        pass_env = ["WANDB_*"]
        quiet = true
    """)
    machine.environment["WANDB_MODE"] = "offline"

    def check():
        seen = machine.variables(*docker.launch("--rm"))
        assert (seen["GPUWRAP_GRANTED"], seen["WANDB_MODE"]) == (f"{uuid(1)},{uuid(2)}", "offline")
        eventually(machine.is_clean)
        holder = machine.hold()
        assert machine.run("exec", "true").returncode == 175
        holder.finish()
        eventually(machine.is_clean)

    check()
    upgrade()
    check()


def test_lasting_shims_keep_their_pool_and_options(machine, upgrade, runtime):
    shims = machine.folder / "shims"
    machine.output("--pool=1,3", "-n2", "shim", shims)
    upgrade()
    # Like an engine, the caller passes none of gpuwrap's variables. The shim has stored them.
    caller = {
        "PATH": f"{shims}:{machine.environment['PATH']}",
        **dict.fromkeys(["GPUWRAP_STATE_DIR", "LD_LIBRARY_PATH"]),
    }
    holder = machine.hold("--pool=3")
    job = machine.spawn([*runtime.gpu_launch(machine.folder), *HOLD], env=caller).queued()
    without_gpu = machine.command([*runtime.launch(), "echo", "ran"], env=caller)
    assert without_gpu.stdout == "ran\n", without_gpu.stderr
    holder.finish()
    assert job.line() == f"{uuid(1)},{uuid(3)}"
    assert not machine.is_free("--pool=1,3")
    assert job.finish() == 0
    eventually(machine.is_clean)


def await_standby_helpers(machine):
    """The first release's first waiter imports all that it needs when it forks two helpers."""
    eventually(lambda: len(machine.keepers(STANDBY)) == 2)


@only_from(FIRST)
def test_the_first_old_waiter_starts_in_its_turn(one_card, upgrade):
    holder, old = one_card.hold(), one_card.queue()
    await_standby_helpers(one_card)
    upgrade()
    new = one_card.queue()
    holder.finish()
    assert old.line() == uuid(0)
    assert [waiter["place"] for waiter in report(one_card, "status")["queue"]] == [1]
    assert one_card.still_waits(new)
    assert old.finish() == 0
    assert new.line() == uuid(0)


@only_from(FIRST)
def test_an_old_waiter_that_runs_despite_a_cancel_keeps_its_own_history(one_card, upgrade):
    holder, old = one_card.hold(), one_card.queue()
    await_standby_helpers(one_card)
    upgrade()
    one_card.output("cancel", "--all")
    holder.finish()
    assert (old.line(), old.finish()) == (uuid(0), 0)
    eventually(lambda: not one_card.leases())
    assert one_card.is_free()
    assert '"cancelled"' not in one_card.output("history", "--csv")


@only_from(SECOND)
@every_kind_of_job
def test_todays_waiter_needs_none_of_its_files_again(
    one_card, upgrade, package, start_job, request
):
    """Not even to judge a lease with no keeper, so no later upgrade can end its wait."""
    upgrade()
    end_job = start_job(one_card, request)
    keeper, waiter = one_card.keeper(), one_card.queue()
    shutil.rmtree(package)
    kill(keeper)
    end_job()
    assert waiter.line() == uuid(0)
    assert waiter.finish() == 0
    eventually(one_card.is_clean)


@only_from(FIRST)
def test_a_later_old_waiter_fails_without_running_and_holds_nothing(one_card, upgrade):
    """It has yet to import the old release's driver module, which the upgrade removes."""
    holder, first, second = one_card.hold(), one_card.queue(), one_card.queue()
    upgrade()
    new = one_card.queue()
    first.end()
    holder.finish()
    assert new.line() == uuid(0)
    assert second.finish() != 0 and second.stdout.read() == b""
    assert "ImportError" in second.stderr.read().decode()
    assert new.finish() == 0
    eventually(lambda: one_card.is_clean() and not one_card.keepers())


@only_from(FIRST)
def test_an_old_keeper_that_cannot_import_its_docker_client_leaks_nothing(
    driverless, upgrade, docker
):
    """With no driver to ask, a later waiter does start. Its keeper is forked after the upgrade."""
    machine = driverless
    del machine.environment["LD_LIBRARY_PATH"]
    machine.environment["CUDA_VISIBLE_DEVICES"] = "0"
    holder, first = machine.hold(), machine.queue()
    second = machine.start(*docker.launch("-d", "--name=job"), *SERVE).queued()
    upgrade()
    first.end()
    holder.finish()
    assert second.finish() == 0
    assert not machine.is_free()
    waiter = machine.queue()
    docker("stop", "job")
    assert waiter.line() == "0"
    assert waiter.finish() == 0
    eventually(lambda: machine.is_clean() and not machine.keepers())


@only_from(SECOND)
def test_no_reservation_is_made_that_an_old_waiter_would_move_into(one_card, upgrade):
    """It would not see the job whose card the reservation has taken over."""
    holder, old = one_card.hold(), one_card.queue()
    upgrade()
    assert "an older gpuwrap queued" in one_card.refusal("reserve", "--for=1h")
    holder.finish()
    assert old.line() == uuid(0)
    assert one_card.output("reserve", "--for=1h").startswith("reserved GPU 0 ")


@only_from(SECOND)
def test_old_and_new_waiters_that_arrive_in_any_order_all_run(one_card):
    """Both releases are installed, and the old keeper does not know which new waiter is first."""
    old_program = one_card.program
    holder, waiters = one_card.hold(), []
    for is_new, priority in [(1, "low"), (0, "high"), (1, "low"), (1, "high"), (0, "low")]:
        one_card.program = [GPUWRAP] if is_new else old_program
        waiters.append(one_card.queue("--priority", priority))
    while waiters:
        holder.finish()
        holder = eventually(lambda: next((each for each in waiters if each.has_printed()), None))
        waiters.remove(holder)


@only_from(SECOND)
def test_old_waiters_keep_their_turns_and_can_be_cancelled(one_card, upgrade):
    holder, first, cancelled, last = one_card.hold(), *(one_card.queue() for _ in range(3))
    upgrade()
    new = one_card.queue()
    one_card.output("cancel", one_card.waiters()[1]["id"])
    assert cancelled.finish() == 143
    for ending, following in (holder, first), (first, last), (last, new):
        assert one_card.still_waits(following)
        ending.finish()
        assert following.line() == uuid(0)


@only_from(SECOND)
def test_a_running_compose_project_is_stopped_started_and_removed(machine, upgrade, compose):
    project = Project(machine, compose).write(a=ALL, b=ALL | {"restart": "unless-stopped"}, web={})
    project.up()
    ids, cards, leases = project.ids(), project.cards(), machine.leases().keys()
    upgrade()
    project.up(options=["--no-wait"])
    assert (project.ids(), machine.leases().keys()) == (ids, leases)

    machine.output(*project.words, "stop")
    eventually(machine.is_clean)
    holder = machine.hold("--pool", *cards["a-1"])
    up = machine.start(*project.words, "up", "-d").queued()
    holder.finish()
    assert up.finish() == 0 and (project.ids(), project.cards()) == (ids, cards)
    held = {lease["task"]: lease["devices"] for lease in machine.status()["leases"]}
    assert held == {f"lab/{name}": {uuid(*cards[f"{name}-1"]): 1} for name in "ab"}

    machine.output(*project.words, "down")
    eventually(machine.is_clean)


def after_a_line(*words):
    """A script that prints a line, and runs a command once it has read one."""
    return ["sh", "-c", 'echo; read line; "$@"; exit $?', "sh", *words]


@only_from(SECOND)
def test_the_shims_of_an_old_job_give_its_containers_its_cards(machine, upgrade, docker):
    job = machine.start("--pool=1,3", "-n2", "exec", *after_a_line(*docker_run("all", {})))
    job.line()
    upgrade()
    assert job.finish() == 0, job.stderr.read()
    assert docker("exec", "job", *SHOW) == f"{uuid(1)},{uuid(3)}"
    assert not machine.is_free("--pool=1,3")
    docker("kill", "job")
    eventually(machine.is_clean)


@only_from(SECOND)
@pytest.mark.parametrize("way", ["shim", "host shim"])
def test_an_old_pipelines_tasks_keep_its_pool_and_options(machine, upgrade, docker, way):
    task = docker.launch("--rm", "--gpus=all") if way == "shim" else ["gpuwrap-exec"]
    holder = machine.hold("--pool=3")
    pipeline = machine.start("--pool=1,3", "-n2", "pipeline", *after_a_line(*task, *SHOW))
    pipeline.line()
    upgrade()
    pipeline.stdin.close()
    eventually(lambda: pipeline.poll() is not None or machine.waiters())
    assert pipeline.poll() is None, pipeline.stderr.read()
    holder.finish()
    assert (pipeline.line(), pipeline.finish()) == (f"{uuid(1)},{uuid(3)}", 0)
    eventually(lambda: machine.is_clean() and not list(machine.folder.glob(".gpuwrap-*")))


@only_from(SECOND)
def test_an_old_pipelines_socket_fails_without_running_and_holds_nothing(machine, upgrade, docker):
    """Its server starts a Python for each create, on modules that the upgrade removes."""
    task = shutil.which("docker"), *docker_run("all", {})[1:]
    pipeline = machine.start("pipeline", *after_a_line(*task))
    pipeline.line()
    upgrade()
    assert pipeline.finish() == 125 and not docker.containers()
    assert machine.is_free("-n4")


@only_from(SECOND)
def test_wait_gives_the_status_of_old_detached_jobs(one_card, upgrade):
    keep_going = one_card.folder / "keep-going"
    keep_going.touch()
    text = "while [ -e keep-going ]; do sleep 0.1; done; exit 3"
    running = one_card.output("--detach", "exec", "sh", "-c", text)
    queued = one_card.output("--detach", "exec", "sh", "-c", "echo $GPUWRAP_GRANTED; exit 4")
    eventually(one_card.keepers)
    upgrade()
    waits = [one_card.start("wait", job) for job in (running, queued)]
    assert one_card.run("--timeout=0.1s", "wait", running).returncode == 75
    keep_going.unlink()
    assert [wait.finish() for wait in waits] == [3, 4]
    assert uuid(0) in (one_card.folder / f"gpuwrap-{queued}.out").read_text()


PYTHON_LEASE = """
import docker, gpuwrap, sys

with gpuwrap.lease() as grant:
    print(flush=True)
    sys.stdin.read()
    docker.from_env().containers.run(
        sys.argv[1], "sleep 600", name="job", detach=True, network_mode="none",
        device_requests=[grant.device_request], labels=grant.labels,
    )
"""


@only_from(SECOND)
def test_an_old_python_lease_holds_its_card_and_passes_it_to_a_container(one_card, upgrade, docker):
    python = one_card.program[0]
    program = one_card.spawn([python, "-c", PYTHON_LEASE, docker.image])
    program.line()
    upgrade()
    waiter = one_card.queue()
    assert program.finish() == 0, program.stderr.read()
    assert one_card.still_waits(waiter)
    docker("kill", "job")
    assert waiter.line() == uuid(0)
