"""A driver that takes its time over each card: ask it little, and trust nothing out of date."""

import json
import os
import shutil
from contextlib import closing

import pytest
from rig import driver
from rig.driver import GIB, card, slice_uuid, sliced, uuid
from rig.machine import HOLD, SHOW, set_constants, set_intervals
from rig.namespace import Namespace
from rig.processes import PATIENCE, eventually, kill
from rig.slurm import SLURM_GPU_JOB

CUDA = "CUDA_VISIBLE_DEVICES"
ALICE, BOB = 61001, 61002
TIMEOUT, GPU_IS_LOST, UNKNOWN = 10, 15, 999
EIGHT = list(range(8))


def eight(**changed):
    """Eight cards, of which `_3=card(...)` replaces one."""
    return [changed.get(f"_{index}", card(index)) for index in EIGHT]


def touched(machine):
    return driver.touched(machine.folder / "driver")


def recorded_candidates(machine):
    """The cards in the waiters' records. `status` would not do, since it asks the driver itself."""
    records = [json.loads(path.read_text()) for path in machine.state.glob("*.wait")]
    return [candidate for record in records for candidate in record["need"]["candidates"]]


@pytest.fixture
def seen(machine):
    """A node of eight cards that has had one launch."""
    machine.cards(8, cost=0)
    machine.output("exec", "true")
    assert touched(machine) == EIGHT
    eventually(machine.is_clean)
    return machine


def test_a_launch_touches_only_the_cards_that_it_gets(seen):
    assert (seen.hold().granted, touched(seen)) == (uuid(0), [0])
    assert (seen.variables("exec")[CUDA], touched(seen)) == ("1", [1])
    seen.output("--pool=5,7", "-n2", "exec", "true")
    assert touched(seen)[1:] == [5, 7]
    seen.output("--optional", "exec", "true", env={CUDA: ""})
    assert touched(seen) == []


def test_create_touches_few_cards(seen, docker):
    for expected in [0], [1]:
        seen.output("docker", "create", *docker.launch()[2:], "true")
        assert touched(seen) == expected


def test_the_topology_is_remembered(machine):
    machine.cards([card(i, nvlink=i % 2, socket=0) for i in range(4)], cost=0)
    first = machine.output("-n2", "exec", *SHOW)
    touched(machine)
    assert first == machine.output("-n2", "exec", *SHOW) == f"{uuid(0)},{uuid(2)}"
    assert touched(machine) == [0, 2]


def test_a_queued_job_touches_two_cards(seen):
    holder = seen.hold("-n", "all")
    touched(seen)
    waiters = [seen.start("exec", *SHOW).queued() for _ in range(16)]
    holder.finish()
    assert [waiter.wait(PATIENCE) for waiter in waiters] == [0] * 16
    assert len(touched(seen)) <= 2 * 16 + 2  # Rarely, one ahead takes a card that was offered.


def test_a_launch_that_meets_a_queue_finds_a_new_card(seen):
    seen.hold("-n", "all")
    seen.stop(seen.queue().pid)
    seen.cards(9, cost=0)
    assert seen.output("--no-wait", "exec", *SHOW) == uuid(8)


def test_a_launch_that_meets_a_queue_is_refused_a_lost_card(seen):
    seen.hold("-n", "all")
    seen.stop(seen.queue().pid)
    seen.cards(eight(_0=card(0, error=GPU_IS_LOST)), cost=0)
    assert "has failed" in seen.refusal("--pool=0", "--timeout=5", "exec", *SHOW)


def test_a_burst_on_a_new_node_reads_every_card_once(machine):
    machine.cards(8, cost=50_000)
    jobs = [machine.start("exec", *HOLD) for _ in range(8)]
    assert sorted(job.line() for job in jobs) == sorted(map(uuid, EIGHT))
    assert len(touched(machine)) <= 8 + 2 * 8


def test_cards_with_strangers_are_tried_last_until_those_have_gone(seen):
    pid = seen.spawn(HOLD).pid
    busy = {f"_{i}": card(i, processes=[(pid, GIB)]) for i in range(5)}
    seen.cards(eight(**busy), cost=0)
    assert (seen.output("exec", *SHOW), touched(seen)) == (uuid(5), [0, 1, 2, 3, 4, 5])
    assert (seen.output("exec", *SHOW), touched(seen)) == (uuid(5), [5])
    seen.cards(8, cost=0)
    assert seen.is_free("-n7"), "one that still runs may have left its card"
    kill(pid)
    assert seen.output("exec", *SHOW) == uuid(0)


@pytest.mark.parametrize(
    ("first", "options", "expected"),
    [(card(0, memory=2 * GIB), [], [1]), (card(0), ["-n1-2"], [0, 1])],
    ids=["a display card", "a range"],
)
def test_a_remembered_stranger_costs_no_job_a_better_grant(
    machine, program, first, options, expected
):
    machine.cards([first, card(1, processes=[(program(), GIB)])])
    assert machine.output(*options, "exec", *SHOW) == uuid(0)
    machine.cards([first, card(1)])
    assert machine.output(*options, "exec", *SHOW) == ",".join(map(uuid, expected))


def test_a_stranger_that_only_the_first_waiter_has_seen_lets_nobody_pass_it(machine):
    pid = machine.spawn(HOLD).pid
    machine.cards(2)
    holders = [machine.hold(), machine.hold()]
    first, second = machine.queue(), machine.queue()
    machine.cards([card(0, processes=[(pid, GIB)]), card(1)])
    holders[0].finish()
    eventually(lambda: any(each["is_busy"] for each in recorded_candidates(machine)))
    holders[1].finish()
    assert first.line() == uuid(1) and machine.still_waits(second)


@pytest.mark.parametrize(
    ("cards", "options", "granted", "listed"),
    [
        (eight(_0=card(0, error=GPU_IS_LOST)), [], uuid(1), uuid(1)),
        (eight(_0=card(20, bus=1)), [], uuid(20), "0"),
        (eight(_0=card(0, mode=2)), [], uuid(1), "1"),
        (eight(_0=sliced(0, {0: "7g.40gb"})), [], slice_uuid(0, 0), slice_uuid(0, 0)),
        (eight()[:3] + eight()[4:], ["--pool=3"], uuid(4), "3"),
        (eight(_6=sliced(6, {1: "1g.5gb"})), ["--model=1g.5gb"], *[slice_uuid(6, 1)] * 2),
        (eight(_6=card(20, bus=22)), [f"--pool={uuid(20)}"], uuid(20), "6"),
    ],
    ids=["lost", "replaced", "prohibited", "sliced", "removed", "a new model", "a new name"],
)
def test_a_changed_node_is_read_again(seen, cards, options, granted, listed):
    seen.cards(cards, cost=0)
    variables = seen.variables(*options, "exec")
    assert (variables["GPUWRAP_GRANTED"], variables[CUDA]) == (granted, listed)


def test_a_list_is_never_cut_short_from_memory(seen):
    seen.cards(eight(_6=card(20)), cost=0)
    both = f"{uuid(0)},{uuid(20)}"
    assert seen.output("-n", "all", "exec", *SHOW, env={CUDA: both}) == both


def test_a_card_that_has_come_back_is_used_again(machine):
    machine.cards([card(0), card(1, error=GPU_IS_LOST)])
    machine.hold()
    machine.cards(2)
    result = machine.run("--no-wait", "exec", *SHOW)
    assert (result.stdout.strip(), result.stderr) == (uuid(1), "")


def test_what_one_launch_finds_reaches_waiters_and_other_users(machine, user):
    assert machine.variables("--pool=3", "exec", **user(BOB))[CUDA] == "3"
    holder = machine.hold("--pool=2", **user(ALICE))
    waiter = machine.start("--pool=2", "exec", "printenv", CUDA, **user(ALICE)).queued()
    machine.cards([card(0, error=GPU_IS_LOST), card(1), card(2), card(3)])
    machine.output("exec", "true", **user(ALICE))
    holder.finish()
    assert waiter.line() == uuid(2)
    assert machine.variables("--pool=3", "exec", **user(BOB))[CUDA] == uuid(3)
    machine.cards(4)
    machine.output("exec", "true", **user(ALICE))
    assert machine.variables("--pool=3", "exec", **user(BOB))[CUDA] == "3"


def test_a_failed_card_outside_the_pool_is_noticed(seen):
    seen.cards(eight(_0=card(0, error=GPU_IS_LOST)), cost=0)
    assert seen.variables("--pool=1", "exec")[CUDA] == uuid(1)


@pytest.mark.parametrize("words", [["status"], ["doctor"], ["--dry-run", "exec", "true"]])
def test_a_failed_card_that_a_report_has_found_is_noticed(seen, words):
    seen.cards(eight(_7=card(7, error=GPU_IS_LOST)), cost=0)
    seen.run(*words, env={"PATH": "/none"})
    assert seen.variables("exec")[CUDA] == uuid(0)


def test_a_new_driver_is_read_again(seen):
    seen.cards(8, cost=0, driver="580.65.06")
    seen.output("exec", "true")
    assert touched(seen) == EIGHT


@pytest.fixture
def kernel(machine, new_folder, unshare):
    """The root of a namespace that has the kernel's files for eight cards."""
    with closing(Namespace(new_folder())) as space:
        for path in "/sys/module", "/sys/bus", "/proc/driver":
            space.mount("-t", "tmpfs", "none", path)
        (space.root / "sys/module/nvidia").mkdir()
        for index in EIGHT:
            address = f"0000:{card(index)['bus']:02x}:00.0"
            (space.root / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
            (device := space.root / "sys/bus/pci/devices" / address).mkdir(parents=True)
            (device / "config").write_bytes(b"\xde\x10")
            space.add_device(driver.node(index))
        space.admit(machine)
        yield space


def reboot(space):
    (boot := space.root / "sys/module/boot_id").write_text("another\n")
    space.mount("--bind", f"/sys/module/{boot.name}", "/proc/sys/kernel/random/boot_id")


def reload(space):
    (space.root / "sys/module/nvidia").rename(space.root / "sys/module/unloaded")
    (space.root / "sys/module/nvidia").mkdir()


def add_slice(space):
    (space.root / "proc/driver/nvidia/capabilities/gpu2/mig/gi1/ci0").mkdir(parents=True)


def fall_off(space):
    (space.root / "sys/bus/pci/devices/0000:10:00.0/config").write_bytes(b"\xff\xff")


@pytest.mark.parametrize("event", [reboot, reload, add_slice, fall_off])
def test_the_kernel_tells_of_a_change_to_another_card(kernel, seen, event):
    """With card 0 gone, CUDA's card 5 would be another job's."""
    assert (seen.variables("--pool=5", "exec")[CUDA], len(touched(seen))) == ("5", 2)
    eventually(seen.is_clean)
    seen.cards(eight(_0=card(0, error=GPU_IS_LOST)), cost=0)
    event(kernel)
    assert seen.variables("--pool=5", "exec")[CUDA] == uuid(5)


def test_jobs_that_can_open_the_same_cards_share_what_is_known(kernel, seen):
    seen.output("exec", "true", env={**SLURM_GPU_JOB, CUDA: "0"})
    assert touched(seen) == [0]


@pytest.mark.parametrize("other", [{"SLURM_JOB_ID": "8"}, {}], ids=["another id", "the same"])
def test_two_jobs_views_are_never_mixed(machine, other):
    job = {**SLURM_GPU_JOB, CUDA: "0"}
    machine.cards([card(2)])
    assert machine.hold(env=job).granted == uuid(2)
    machine.cards([card(5)])
    assert machine.start("exec", *SHOW, env=job | other).line() == uuid(5)


def test_views_that_have_a_card_in_common_are_not_mixed_either(machine):
    job = {**SLURM_GPU_JOB, CUDA: "0,1"}
    machine.cards([card(0), card(1)])
    machine.hold("-n2", env=job)
    machine.cards([card(0), card(2)])
    assert machine.start("exec", *SHOW, env=job | {"SLURM_JOB_ID": "8"}).line() == uuid(2)


def test_the_files_of_ended_jobs_do_not_pile_up(machine):
    machine.output("exec", "true")
    for age in range(100):
        os.utime(shutil.copy("/dev/null", machine.state / f"{age:08}.cards"), (age, age))
    machine.output("exec", "true", env={**SLURM_GPU_JOB, CUDA: "0"})
    left = {path.stem for path in machine.state.glob("*.cards")}
    assert len(left) == 64 and "00000099" in left and "00000000" not in left


def _renumber(path, outside):
    saved = json.loads(path.read_text())
    saved[2]["devices"][0]["ordinal"] = 7
    path.write_text(json.dumps(saved))


def _replaced_by(make):
    def spoil(path, outside):
        path.unlink()
        make(path, outside)

    return spoil


SPOILERS = {
    "an edited index": _renumber,
    "cut short": lambda path, _: os.truncate(path, 200),
    "deep": lambda path, _: path.write_text("[" * 500_000),
    "huge": lambda path, _: os.truncate(path, 1 << 34),
    "a number": lambda path, _: path.write_text("7"),
    "writable": lambda path, _: path.chmod(0o666),
    "another user's": lambda path, _: os.chown(path, BOB, BOB),
    "a link": _replaced_by(lambda path, outside: path.symlink_to(outside)),
    "a hard link": _replaced_by(lambda path, outside: path.hardlink_to(outside)),
    "a FIFO": _replaced_by(lambda path, _: os.mkfifo(path, 0o600)),
    "a folder": _replaced_by(lambda path, _: path.mkdir()),
}


@pytest.mark.parametrize("how", SPOILERS)
def test_a_spoilt_file_is_replaced(seen, unshare, how):
    (path,) = seen.state.glob("*.cards")
    (outside := seen.folder / "precious").write_text("precious")
    outside.chmod(0o600)
    SPOILERS[how](path, outside)
    assert (seen.variables("exec")[CUDA], touched(seen)) == ("0", EIGHT)
    seen.output("exec", "true")
    assert len(touched(seen)) == 1 and outside.read_text() == "precious"


def test_users_do_not_displace_each_others_files(machine, user):
    machine.cards(8, cost=0)
    counts = []
    for uid in ALICE, BOB, ALICE, BOB:
        machine.output("exec", "true", **user(uid))
        counts.append(len(touched(machine)))
    assert counts == [8, 8, 1, 1]


def test_a_launch_that_is_stopped_while_it_reads_every_card_holds_nobody_up(machine):
    (stuck := machine.folder / "stuck").touch()
    machine.cards(2, stuck_while=stuck)
    first = machine.start("exec", *HOLD)
    eventually(lambda: list(machine.state.glob("*.cards")))
    machine.stop(first.pid)
    stuck.unlink()
    assert machine.is_free("-n2")


def test_a_killed_launch_whose_child_is_stuck_in_the_driver_holds_nobody_up(machine):
    (stuck := machine.folder / "stuck").touch()
    machine.cards(2)
    (machine.folder / "driver/node.txt").rename(healthy := machine.folder / "healthy")
    machine.cards(2, stuck_while=stuck, then=healthy)
    first = machine.start("exec", *HOLD)
    eventually(lambda: not healthy.exists())
    kill(first.pid)
    set_constants(machine, "gpuwrap.gpus.probe", LIMIT_SECONDS=3)
    assert machine.is_free("-n2")
    stuck.unlink()


def test_the_limit_on_silence_is_for_each_card(machine):
    machine.cards(8, cost=400_000)
    set_constants(machine, "gpuwrap.gpus.probe", LIMIT_SECONDS=2)
    machine.output("status")


def test_a_driver_that_serves_other_launches_is_not_silent(seen):
    seen.cards(8, cost=600_000)
    set_constants(seen, "gpuwrap.gpus.probe", LIMIT_SECONDS=2)
    jobs = [seen.start("exec", "true") for _ in range(8)]
    assert [job.wait(PATIENCE) for job in jobs] == [0] * 8


@pytest.mark.parametrize(
    "cards",
    [[card(0, error=UNKNOWN)], [card(0, error=TIMEOUT)], [card(0, memory=f"!{UNKNOWN}")], []],
    ids=["unknown", "timeout", "after its UUID", "none shown"],
)
def test_a_waiter_outlasts_errors_from_its_card(machine, cards):
    machine.cards(1)
    holder, first, second = machine.hold(), machine.queue("--optional"), machine.queue()
    machine.cards(cards)
    holder.finish()
    first.says("still in the queue, but ")
    machine.cards(1)
    assert first.line() == uuid(0) and machine.still_waits(second)


def test_a_waiter_outlasts_a_silent_driver(machine):
    machine.cards(1, stuck_while=(stuck := machine.folder / "stuck"))
    set_constants(machine, "gpuwrap.gpus.probe", LIMIT_SECONDS=2)
    holder, waiter = machine.hold(), machine.queue()
    stuck.touch()
    holder.finish()
    waiter.says("still in the queue, but the GPU driver gave no answer")
    stuck.unlink()
    assert waiter.line() == uuid(0)


def test_a_waiter_takes_a_card_that_has_recovered_while_its_others_stay_held(machine):
    machine.cards(2)
    holder, _, waiter = machine.hold(), machine.hold(), machine.queue()
    machine.cards([card(0, error=UNKNOWN), card(1)])
    holder.finish()
    eventually(lambda: [each["uuid"] for each in recorded_candidates(machine)] == [uuid(1)])
    machine.cards(2)
    assert waiter.line() == uuid(0)


@pytest.mark.parametrize("pool", ["all", f"{uuid(0)[:12]},{uuid(1)}"])
def test_a_later_waiter_takes_a_card_that_was_failing_when_it_arrived(machine, pool):
    machine.cards([card(0, error=TIMEOUT), card(1)])
    machine.hold()
    machine.queue("--pool=1")
    waiter = machine.start(f"--pool={pool}", "exec", *SHOW)
    waiter.says("waiting for")
    machine.cards(2)
    assert waiter.line() == uuid(0)


def test_a_waiter_for_all_cards_does_not_settle_for_fewer_after_a_passing_error(machine):
    machine.cards(2)
    holder, waiter = machine.hold(), machine.queue("-n", "all")
    machine.cards([card(0), card(1, error=TIMEOUT)])
    holder.finish()
    waiter.says("still in the queue, but GPU 1 fails: Timeout")
    machine.cards(2)
    assert waiter.line() == f"{uuid(0)},{uuid(1)}"


@pytest.mark.parametrize(("error", "patience"), [(GPU_IS_LOST, 600), (UNKNOWN, 1)])
def test_a_waiter_gives_up_on_a_card_that_stays_failed(machine, error, patience):
    machine.cards(1)
    set_intervals(machine, CARD_FAULT_LIMIT=patience)
    holder, waiter = machine.hold(), machine.queue()
    machine.cards([card(0, error=error)])
    holder.finish()
    assert waiter.wait(PATIENCE) == 125


def test_a_card_that_fails_during_the_wait_is_mentioned(machine):
    machine.cards(2)
    holder, waiter = machine.hold(), machine.queue("-n", "all")
    machine.cards([card(0), card(1, error=GPU_IS_LOST)])
    holder.finish()
    assert waiter.line() == uuid(0) and waiter.says("skipping GPU 1: GPU is lost")


def test_doctor_names_the_cards_without_persistence_mode(machine):
    def findings():
        return machine.run("doctor", "--json", env={"PATH": "/none"}).stdout

    assert "persistence" not in findings()
    machine.cards([card(0), card(1, persistent=0), card(2, persistent=None)])
    assert "persistence mode is off for GPU 1, so" in findings()
