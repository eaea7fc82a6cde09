"""People who compute on a card without a lease."""

import shutil

import pytest
from rig import driver
from rig.driver import GIB, MIB, card, uuid
from rig.machine import HOLD, SHOW
from rig.processes import eventually, kill

from gpuwrap.system.processes import user_name

GONE = 2**22 + 1  # Above any PID.


def in_use(machine, *pids, **facts):
    machine.cards([card(0, processes=[(pid, GIB) for pid in pids], **facts)])


def is_busy(machine, *options, **more):
    """Without the pause in which a real launch would wait for leftover memory to be freed."""
    result = machine.run("--dry-run", *options, "exec", "true", **more)
    assert result.returncode == 0, result.stderr
    return "would wait" in result.stderr


def test_a_stranger_is_avoided_named_and_waited_for(machine, program):
    pid = program()
    machine.cards([card(0, processes=[(pid, GIB)]), card(1)])
    assert machine.hold().granted == uuid(1)
    waiter = machine.start("exec", *HOLD)
    line = waiter.says("\n")
    assert "; used without a lease by " in line and line.endswith(f" (train, PID {pid})\n")
    kill(pid)
    machine.cards(2)
    assert waiter.line() == uuid(0)


def test_the_wait_line_names_the_strangers_user(machine, user):
    stranger = machine.spawn(HOLD, **user(4321))
    stranger.line()
    in_use(machine, stranger.pid)
    message = machine.refusal("--no-wait", "exec", "true", status=75, **user(4322))
    assert f"{user_name(4321)} (sh, PID {stranger.pid})" in message


def test_a_strangers_name_cannot_drive_the_terminal(machine, program):
    in_use(machine, program("a\x1b[2J) R\n"))
    assert "(a\\x1b[2J) R\\n, PID" in machine.refusal("--no-wait", "exec", "true", status=75)


def test_the_threshold(machine, program):
    machine.cards([card(0, processes=[(program("a"), 100 * MIB)])])
    assert machine.is_free() and not machine.is_free("--busy-above=0")
    machine.cards([card(0, processes=[(program("b"), 100 * MIB)], mps=[(program("c"), 99 * MIB)])])
    assert not machine.is_free("-n0.1") and machine.is_free("--busy-above=199M")


def test_a_stranger_of_unknown_size_counts_unless_the_check_is_off(machine, program):
    machine.cards([card(0, memory=None, processes=[(program(), None)])])
    assert not machine.is_free("--busy-above=1T")
    assert machine.is_free("--busy-above=Off")
    assert machine.is_free(env={"SLURM_SHARDS_ON_NODE": "1"})


def test_a_display_server_is_no_job_but_headless_cards_come_first(machine, program):
    drawing = [(program("firefox"), 2 * GIB)]
    desktop = card(0, display=1, used=4 * GIB, processes=[(program("Xorg"), GIB)], graphics=drawing)
    machine.cards([desktop, card(1)])
    assert [machine.hold("--no-wait").granted for _ in range(2)] == [uuid(1), uuid(0)]


@pytest.mark.parametrize(
    ("facts", "busy"),
    [
        ({"used": 2 * GIB}, True),
        ({"used": 900 * MIB}, False),
        ({"used": 2 * GIB, "graphics": [(GONE, 1500 * MIB)]}, False),
        ({"used": 2 * GIB, "display": 1}, False),
        ({"used": 2 * GIB, "numa": 1}, False),
        ({"used": 2 * GIB, "processes": None}, False),
        ({"processes": [(GONE, GIB)]}, True),
    ],
    ids=str,
)
def test_memory_whose_owner_cannot_be_seen(machine, facts, busy):
    machine.cards([card(0, **facts)])
    assert is_busy(machine) == busy


def test_an_older_driver_lists_strangers_too(machine, program, new_folder):
    cards = [card(0, processes=[(program(), GIB)]), card(1, used=2 * GIB), card(2)]
    machine.cards(cards, library=driver.build(new_folder(), "-DDRIVER_470"))
    assert machine.output("exec", *SHOW) == uuid(2)


def test_memory_that_is_never_freed_is_reported(machine):
    machine.cards([card(0, used=2 * GIB)])
    message = machine.refusal("--no-wait", "exec", "true", status=75)
    assert "an unseen process (2 GiB in use)" in message


def test_even_no_wait_waits_for_the_last_jobs_memory_to_be_freed(machine):
    """The card clears once it has been seen full, so no clock decides the result."""
    machine.cards([card(0)])
    node = machine.folder / "driver/node.txt"
    node.rename(machine.folder / "freed")
    machine.cards([card(0, used=30 * GIB)], then=machine.folder / "freed")
    assert machine.is_free()
    assert not (machine.folder / "freed").exists()


@pytest.mark.parametrize(
    "job",
    [
        "echo $$; read line",
        "env -i sleep 600 & echo $!; read line",
        "(setsid sh -c 'echo $$; exec sleep 600' &); read line",
    ],
    ids=["itself", "a child with no variables", "a daemon"],
)
def test_a_holders_own_process_is_no_stranger(machine, program, job):
    pid = int(machine.start("--pool=0", "-n0.5", "exec", "sh", "-c", job).line())
    try:
        in_use(machine, pid)
        assert machine.is_free("-n0.5")
        in_use(machine, pid, program())
        assert not machine.is_free("-n0.5")
    finally:
        kill(pid)


def test_a_process_in_a_holders_container_is_no_stranger(machine, oci_runtime, program):
    launch = oci_runtime.launch("--name=job", "-i")
    machine.start("--pool=0", "-n0.5", *launch, "env", "-i", "/bin/sh", *HOLD[1:]).line()
    eventually(lambda: all(each["container"]["process"] for each in machine.leases().values()))
    machine.spawn([oci_runtime.name, "exec", "-i", "job", "env", "-i", "/bin/sh", *HOLD[1:]]).line()
    column = ["hpid"] if oci_runtime.name == "podman" else ["-o", "pid"]
    pids = list(map(int, oci_runtime("top", "job", *column).split()[1:]))
    assert len(pids) == 2
    in_use(machine, pids[0])
    assert machine.is_free("-n0.5")
    in_use(machine, pids[1])
    assert machine.is_free("-n0.5")
    in_use(machine, *pids, program())
    assert not machine.is_free("-n0.5")


def test_a_stranger_that_arrives_during_a_job_keeps_the_card_from_a_waiter(machine, program):
    machine.cards(1)
    holder, pid = machine.hold(), program("sleep")
    try:
        waiter = machine.queue()
        in_use(machine, pid)
        # The next look at the card takes this copy away, and leaves the card as busy as it was.
        busy = shutil.copy(machine.folder / "driver/node.txt", machine.folder / "busy")
        machine.cards([card(0, processes=[(pid, GIB)])], then=busy)
        holder.finish()
        eventually(lambda: not busy.exists())
        assert f"(sleep, PID {pid})" in machine.refusal("--no-wait", "exec", "true", status=75)
        assert machine.still_waits(waiter)
    finally:
        kill(pid)
    machine.cards(1)
    assert waiter.line() == uuid(0)
