"""Judging a lease on the host from the kernel's own facts."""

import fcntl
import os
import sys

import pytest
from rig.driver import uuid
from rig.machine import GPUWRAP, HOLD
from rig.processes import eventually, kill, state, stop

from gpuwrap.system import mounts
from gpuwrap.system.processes import this_boot


@pytest.fixture
def unkept(one_card):
    """A job whose keeper is dead."""
    holder = one_card.hold()
    kill(one_card.keeper())
    return holder


def test_a_running_or_stopped_job_holds_its_card(one_card, unkept):
    assert not one_card.is_free()
    stop(unkept.pid)
    assert not one_card.is_free()


def test_a_zombie_is_dead(one_card, unkept):
    kill(unkept.pid)
    assert os.path.exists(f"/proc/{unkept.pid}")
    assert one_card.is_free()


def test_a_job_whose_main_thread_has_left_is_alive(one_card):
    program = (
        "import ctypes, sys, threading;"
        "threading.Thread(target=sys.stdin.read).start(); ctypes.CDLL(None).pthread_exit(0)"
    )
    job = one_card.start("exec", sys.executable, "-c", program)
    eventually(lambda: state(job.pid) == "Z")
    assert not one_card.is_free()


def test_a_reused_pid_is_not_the_job(one_card, unkept):
    kill(unkept.pid)
    one_card.edit_lease(lambda lease: lease["caller"]["process"].update(pid=os.getpid()))
    assert one_card.is_free()


def test_a_reboot_ends_the_lease(one_card, unkept):
    def reboot(lease):
        lease["caller"]["boot"]["id"] = lease["caller"]["process"]["view"] = "an earlier boot"

    one_card.edit_lease(reboot)
    assert one_card.is_free()


def test_another_host_proves_nothing(one_card, unkept):
    def move(lease):
        lease["caller"]["boot"] = {"host": "node7", "id": "its boot"}
        lease["caller"]["process"]["view"] = "its boot"

    kill(unkept.pid)
    one_card.edit_lease(move)
    assert not one_card.is_free()
    assert "cannot be seen from here (node7)" in one_card.output("status")


@pytest.mark.parametrize("proc", [["--mount-proc"], []], ids=["own proc", "the host's proc"])
def test_a_caller_in_another_pid_namespace_cannot_free_a_card(one_card, unkept, unshare, proc):
    words = ["unshare", "--pid", "--fork", *proc, GPUWRAP, "--no-wait", "exec", "true"]
    assert one_card.command(words).returncode == 75


def test_a_job_in_another_pid_namespace_is_released_by_its_keeper(one_card, unshare):
    init = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@"; sleep 600', "sh"]
    job = one_card.spawn([*init, GPUWRAP, "exec", *HOLD])
    job.line()
    waiter = one_card.queue()
    job.stdin.close()
    assert waiter.line() == uuid(0)


NAMESPACE = ["unshare", "--pid", "--fork"]


@pytest.mark.parametrize("proc", [["--mount-proc"], []], ids=["own proc", "the host's proc"])
@pytest.mark.parametrize("init", [[], ["sh", "-c", '"$@"; true', "sh"]], ids=["as PID 1", "below"])
def test_a_job_that_takes_its_namespace_with_it_is_judged_from_above(one_card, unshare, proc, init):
    job = one_card.spawn([*NAMESPACE, *proc, *init, GPUWRAP, "exec", *HOLD])
    job.line()
    kill(*one_card.keepers())
    assert not one_card.is_free()
    assert job.finish() == 0
    # Any other namespace cannot tell one that is gone from one that it never could see.
    assert one_card.is_free() == (os.readlink("/proc/self/ns/pid") == "pid:[4026531836]")


def test_a_namespace_that_lives_on_shows_that_its_job_has_ended(one_card, unshare):
    init = ["sh", "-c", '"$@"; echo over; sleep 600', "sh"]
    job = one_card.spawn([*NAMESPACE, "--mount-proc", *init, GPUWRAP, "exec", *HOLD])
    job.line()
    kill(one_card.keeper())
    job.stdin.close()
    assert job.line() == "over"
    assert one_card.is_free()


def test_a_job_that_is_pid_1_inherits_no_keeper(one_card, unshare):
    words = [*NAMESPACE, "--mount-proc", GPUWRAP, "exec", sys.executable, "-c"]
    listed = one_card.command([*words, "import glob; print(*glob.glob('/proc/[0-9]*'))"])
    assert listed.stdout == "/proc/1\n"


def test_the_keeper_works_without_pidfd(one_card):
    old_kernel = "import os, sys, gpuwrap.cli; del os.pidfd_open; sys.exit(gpuwrap.cli.main())"
    one_card.program = [sys.executable, "-c", old_kernel]
    holder = one_card.hold()
    assert not one_card.is_free()
    holder.finish()
    eventually(one_card.is_clean)


def test_the_keeper_holds_nothing_of_the_callers_and_no_driver(one_card):
    one_card.hold()
    keeper = one_card.keeper()
    held = [os.readlink(f"/proc/{keeper}/fd/{fd}") for fd in os.listdir(f"/proc/{keeper}/fd")]
    assert not [path for path in held if path.startswith("pipe:")]
    assert os.readlink(f"/proc/{keeper}/cwd") == "/"
    with open(f"/proc/{keeper}/maps") as maps:
        assert "libnvidia-ml" not in maps.read()


def test_the_folder_is_marked_in_use_while_a_lease_lives(one_card):
    one_card.hold()
    folder = os.open(one_card.state, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)


def rename_and_reboot(lease):
    lease["caller"]["boot"] |= {"host": "its earlier name", "id": "an earlier boot"}
    lease["caller"]["process"]["view"] = "an earlier boot"


@pytest.fixture
def machine_id(tmp_path):
    if not this_boot().machine or not mounts.place(str(tmp_path), mounts.table("self")).is_local:
        pytest.skip("needs a machine id and a local disk")


def test_a_reboot_ends_the_lease_though_the_host_has_a_new_name(one_card, unkept, machine_id):
    one_card.edit_lease(rename_and_reboot)
    assert one_card.is_free()


def test_another_machine_id_is_another_host(one_card, unkept):
    one_card.edit_lease(rename_and_reboot)
    one_card.edit_lease(lambda lease: lease["caller"]["boot"].update(machine="another"))
    assert not one_card.is_free()


def test_a_clone_that_may_share_the_folder_is_another_host(one_card, unshare, machine_id):
    """No network file system can be mounted here. A ramfs is not known to be local either."""
    holder = one_card.hold()
    kill(one_card.keeper(), holder.pid)
    one_card.edit_lease(rename_and_reboot)
    (one_card.folder / "shared").mkdir()
    script = 'mount -t ramfs none shared && cp state/*.lease shared && exec "$@"'
    one_card.prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    assert not one_card.is_free(env={"GPUWRAP_STATE_DIR": one_card.folder / "shared"})
    assert one_card.is_free()
