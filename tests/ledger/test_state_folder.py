"""The state folder: where it is, its lock, and what may be wrong with it."""

import fcntl
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from rig.driver import uuid
from rig.machine import GPUWRAP, SHOW
from rig.processes import eventually, kill, state

NAME = "0123456789abcdef"


@pytest.fixture
def locked(machine):
    machine.output("exec", "true")
    eventually(machine.is_clean)
    with open(machine.state / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock


def test_a_relative_folder_is_refused(machine):
    assert "not an absolute path" in machine.refusal("exec", "true", env={"GPUWRAP_STATE_DIR": "s"})


def test_a_file_in_the_folders_place_is_refused(machine):
    machine.state.touch()
    assert "Not a directory" in machine.refusal("exec", "echo", "ran")


def test_the_default_folder_is_never_a_link(machine, unshare):
    plant = f'mount -t tmpfs none /var/tmp && ln -s {machine.folder} /var/tmp/gpuwrap && exec "$@"'
    machine.program = [
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        plant,
        "sh",
        GPUWRAP,
    ]
    message = machine.refusal("exec", "true", env={"GPUWRAP_STATE_DIR": None})
    assert "cannot use the state folder /var/tmp/gpuwrap" in message
    assert not (machine.folder / "lock").exists()


def test_a_full_disk_starts_nothing_and_loses_nothing(machine, unshare):
    machine.state.mkdir()
    story = f"""
        mount -t tmpfs -o size=64k none state
        {GPUWRAP} --pool=0 exec sh -c '
            unset GPUWRAP_LEASE
            cat /dev/zero > state/filler 2>/dev/null
            {GPUWRAP} --pool=1 exec echo ran; echo status $?
            ls state | sed "s/.*[.]//" | sort | xargs'
        rm state/filler
        {GPUWRAP} --no-wait -n all exec echo recovered
    """
    result = machine.command(["unshare", "--mount", "sh", "-c", story])
    assert result.stdout == "status 125\ncards filler keeper lease lock\nrecovered\n"
    assert result.stderr.count("gpuwrap: ") == 1 and "No space left" in result.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:40],
        lambda text: "[" * 100_000,
        lambda text: " " * 1_000_000,
        lambda text: text.replace('"pid": ', '"pid": -'),
        lambda text: json.dumps(json.loads(text) | {"cards": [1]}),
        lambda text: json.dumps(json.loads(text) | {"container": 0}),
    ],
    ids=["empty", "cut", "deep", "huge", "pid", "cards", "container"],
)
def test_a_damaged_lease_with_no_keeper_stops_launches_until_it_is_released(machine, damage):
    holder = machine.hold()
    kill(machine.keeper())
    (record,) = machine.leases()
    record.write_text(damage(record.read_text()))
    assert f"the lease {record} is damaged" in machine.refusal("exec", "echo", "ran")
    holder.finish()
    machine.output("release", record.stem)
    assert machine.is_free("-n", "all")


LOSSES = {
    "damaged": lambda record: record.write_text("{"),
    "deleted": Path.unlink,
    # A keeper can put its record back before the folder itself has gone.
    "folder deleted": lambda record: shutil.rmtree(record.parent, ignore_errors=True),
    "folder moved": lambda record: record.parent.rename(record.parent.with_name("old")),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_nothing_is_granted_until_the_keeper_has_restored_its_lease(machine, lose):
    machine.hold()
    machine.stop(keeper := machine.keeper())
    ((record, written),) = machine.leases().items()
    lose(record)
    assert "Its keeper" in machine.refusal("--no-wait", "exec", "echo", "ran", status=75)
    waiter = machine.start("exec", *SHOW)
    waiter.says("Its keeper")
    os.kill(keeper, signal.SIGCONT)
    assert waiter.line() == uuid(1)
    assert machine.leases()[record] == written


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_job_that_ends_before_its_lease_is_restored_leaks_nothing(one_card, lose):
    holder = one_card.hold()
    waiter = one_card.queue()
    lose(*one_card.leases())
    holder.finish()
    assert waiter.line() == uuid(0)


def test_no_wait_waits_for_a_record_to_be_restored(machine):
    machine.hold()
    Path.unlink(*machine.leases())
    assert machine.output("--no-wait", "exec", *SHOW) == uuid(1)


def test_a_lease_that_gpuwrap_has_removed_is_not_taken_for_deleted(one_card):
    holder = one_card.hold()
    one_card.stop(keeper := one_card.keeper())
    holder.finish()
    assert one_card.is_free() and one_card.is_free()
    os.kill(keeper, signal.SIGCONT)
    eventually(one_card.is_clean)


def test_state_folders_side_by_side_have_their_own_lease_locks(one_card):
    one_card.hold()
    assert one_card.is_free(env={"GPUWRAP_STATE_DIR": f"{one_card.state}2"})


def test_a_lease_in_a_newer_format_asks_for_an_upgrade(machine):
    machine.hold()
    kill(machine.keeper())
    machine.edit_lease(lambda lease: lease.update(format=99))
    assert "Upgrade" in machine.refusal("exec", "true")


def test_a_lease_that_a_power_cut_left_blank_has_ended(machine):
    machine.state.mkdir()
    (record := machine.state / f"{NAME}.lease").touch()
    os.utime(record, (1, 1))
    assert machine.is_free("-n", "all")


@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_a_lease_that_is_no_file_is_not_read(machine, plant):
    machine.state.mkdir()
    plant(machine.state / f"{NAME}.lease")
    assert "is damaged" in machine.refusal("exec", "true")


def test_a_lock_that_is_a_link_is_not_followed(machine):
    machine.state.mkdir()
    (machine.state / "lock").symlink_to(machine.folder / "target")
    machine.refusal("exec", "true")
    assert not (machine.folder / "target").exists()


def test_stale_files_are_swept_and_other_files_are_left(machine):
    machine.state.mkdir()
    for name in f"{NAME}.draft", f"{NAME}.keeper", f"{NAME}.wait", "README":
        (machine.state / name).touch()
    machine.output("exec", "true")
    (machine.state / "README").unlink()
    eventually(machine.is_clean)


def test_a_stuck_lock_ends_only_a_timed_wait_and_is_named(machine, locked):
    patient = machine.start("exec", "echo", "ran")
    assert f"PID {os.getpid()} " in machine.refusal("--no-wait", "exec", "true", status=75)
    patient.says("waiting for the lock")
    assert "free" in machine.output("status")
    locked.close()
    assert patient.line() == "ran"


def test_brief_contention_does_not_fail_no_wait(machine, locked):
    job = machine.start("--no-wait", "exec", "echo", "ran")
    eventually(lambda: "nanosleep" in Path(f"/proc/{job.pid}/wchan").read_text())
    locked.close()
    assert job.line() == "ran"


def test_ctrl_z_takes_effect_only_once_the_lock_is_released(machine):
    program = f"""if True:
        import os, signal
        from gpuwrap.ledger.ledger import Ledger
        from gpuwrap.ledger.folder import Folder
        with Ledger(Folder({str(machine.state)!r}, create=True)).change():
            os.kill(os.getpid(), signal.SIGTSTP)
    """
    job = machine.spawn([sys.executable, "-c", program], start_new_session=False, process_group=0)
    eventually(lambda: state(job.pid) == "T")
    assert machine.is_free()
    job.send_signal(signal.SIGCONT)


def test_a_lease_in_format_1_is_understood(one_card):
    holder = one_card.hold()
    kill(one_card.keeper())
    ((path, written),) = one_card.leases().items()
    path.write_text(
        json.dumps(
            {
                "format": 1,
                "caller": {
                    "task": "",
                    "folder": "",
                    "program": "train",
                    "boot": written["caller"]["boot"],
                    "process": written["caller"]["process"],
                },
                "cards": {uuid(0): 10**15},
                "within": [],
                "turn": 1,
                "waited": 0,
                "until": None,
                "since": 1_700_000_000_000_000_000,
                "container": None,
                "added later": True,
            }
        )
    )
    assert "(train, " in one_card.refusal("--no-wait", "exec", "true", status=75)
    holder.finish()
    assert one_card.is_free()
