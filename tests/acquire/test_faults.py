"""Faults of the machine: each is named for what it is, and a passing one ends no wait."""

import os
import resource
import subprocess
import sys

import pytest
from rig.driver import uuid
from rig.machine import SHOW
from rig.planting import REPORTS
from rig.processes import PATIENCE, eventually, kill
from rig.runtimes import script

BOB = 61002
DRIVER_NOT_LOADED, VERSION_MISMATCH = 9, 18


def limit(kind, value):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (value, value))}


@pytest.mark.parametrize("words", [("--no-wait", "exec", "true"), ("status",)], ids=" ".join)
def test_a_lack_of_descriptors_is_named_at_every_step(machine, words):
    machine.hold()
    machine.queue("--pool=0")
    machine.output("drain", "3")
    failures = 0
    while (result := machine.run(*words, **limit(resource.RLIMIT_NOFILE, 5 + failures))).returncode:
        assert result.returncode == 125 and "`ulimit -n`" in result.stderr, result.stderr
        failures += 1
    assert failures


def test_a_lack_of_processes_is_named_and_no_job_runs_without_a_keeper(machine, user):
    def capped(most):
        return user(61777) | limit(resource.RLIMIT_NPROC, most)

    for most in 1, 2:
        assert "`ulimit -u`" in machine.refusal("exec", "echo", "ran", **capped(most))
    assert machine.is_free("-n", "all")


@pytest.mark.parametrize(
    ("step", "fault", "said"),
    [
        ("probe.every_card", "bytearray(1 << 60)", "not enough memory"),
        ("pool.resolve", "bytearray(1 << 60)", "not enough memory"),
        ("probe.every_card", "os.kill(os.getpid(), 9)", "was killed"),
    ],
)
def test_a_lack_of_memory_is_named(machine, step, fault, said):
    start = "import os; from gpuwrap import cli; from gpuwrap.gpus import pool, probe"
    patch = f"assert {step}; {step} = lambda *_, **__: {fault}"
    program = f"{start}; {patch}; raise SystemExit(cli.main())"
    machine.program = [sys.executable, "-c", program]
    assert said in machine.refusal("exec", "true")


def test_a_deleted_working_folder_is_named_where_it_matters(machine):
    script(machine.folder / "bin/docker", "")
    machine.environment["PATH"] += f":{machine.folder}/bin"
    machine.prefix = ["sh", "-c", 'mkdir gone && cd gone && rmdir ../gone && exec "$@"', "sh"]
    for words in ("shim", "here"), ("pipeline", "true"):
        assert f"folder {machine.folder}/gone has been deleted" in machine.refusal(*words)
    for words in ("shim", machine.folder / "shims"), ("exec", "true"), ("status",), ("history",):
        machine.output(*words)


def test_a_state_folder_that_cannot_be_reached_is_not_shown_as_empty(machine, user):
    machine.environment["GPUWRAP_STATE_DIR"] = f"{machine.folder}/closed/state"
    machine.output("drain", "0")
    (machine.folder / "closed").chmod(0o700)
    for words in ("status",), ("history",):
        assert "Permission denied" in machine.refusal(*words, **user(BOB))


def test_a_caller_that_cannot_read_the_boot_id_frees_nothing(one_card, unshare):
    one_card.hold()
    hide = 'mount -t proc -o subset=pid proc /proc && exec "$@"'
    one_card.prefix = ["unshare", "--mount", "sh", "-c", hide, "sh"]
    assert "boot_id" in one_card.refusal("--no-wait", "exec", "echo", "ran")


@pytest.fixture
def small_disk(one_card, unshare):
    """Put the state folder on a disk of its own, and give the file that fills it."""
    one_card.state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", one_card.state], check=True)
    yield one_card.state / "filler"
    one_card.close()
    subprocess.run(["umount", "--lazy", one_card.state], check=True)


def fill(filler):
    """Hard links keep the leases' blocks in use, so that a release makes no room."""
    for record in filler.parent.glob("*.lease"):
        (filler.parent / f"spare-{record.stem}").hardlink_to(record)
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(1 << 20))


def test_twelve_waiters_keep_their_order_through_a_full_disk(one_card, small_disk):
    holder = one_card.hold()
    waiters = [one_card.queue() for _ in range(12)]
    fill(small_disk)
    holder.finish()
    assert "still in the queue, but cannot use" in waiters[0].says("No space left")
    small_disk.unlink()
    for at, waiter in enumerate(waiters):
        assert waiter.line() == uuid(0)
        assert one_card.still_waits(*waiters[at + 1 :])
        assert waiter.finish() == 0
        assert b"No space" not in waiter.stderr.read()


LEASING = """
import gpuwrap
with gpuwrap.lease() as grant:
    {step}
    input("in the block\\n")
input("after the block\\n")
"""


@pytest.mark.parametrize("step", ["pass", "grant.labels"])
def test_a_block_that_ends_on_a_full_disk_frees_its_card_later(one_card, small_disk, step, request):
    if "labels" in step:
        request.getfixturevalue("docker")
    program = one_card.spawn([sys.executable, "-uc", LEASING.format(step=step)])
    assert program.line() == "in the block"
    fill(small_disk)
    program.stdin.write(b"\n")
    assert program.line() == "after the block"
    assert "the GPUs stay held for now" in program.says("No space left")
    small_disk.unlink()
    assert one_card.hold("--timeout=30").granted == uuid(0)
    assert program.poll() is None


def test_a_full_disk_does_not_put_off_a_timeout(one_card, small_disk):
    holder, waiter = one_card.hold(), one_card.queue("--timeout=5")
    fill(small_disk)
    holder.finish()
    assert waiter.wait(PATIENCE) == 75
    said = waiter.stderr.read().decode()
    assert said.count("still in the queue") == 1 and "in time: cannot use the state folder" in said


@pytest.mark.parametrize(
    "fault", [{"error": VERSION_MISMATCH}, {"crash": 1}, {"error": DRIVER_NOT_LOADED}], ids=str
)
def test_a_waiter_keeps_its_place_while_the_driver_fails(one_card, fault):
    holder, first = one_card.hold(), one_card.queue("--optional")
    second = one_card.start("exec", *SHOW).queued()
    one_card.cards(4, **fault)
    holder.finish()
    first.says("still in the queue, but ")
    one_card.cards(4)
    assert first.line() == uuid(0) and one_card.still_waits(second)
    first.finish()
    assert second.line() == uuid(0)


@pytest.mark.parametrize(
    ("fork", "then"),
    [("ctypes.CDLL(None).fork()", "pass"), ("os.fork()", "os.kill(os.getpid(), 9)")],
    ids=["released", "killed"],
)
def test_a_fork_does_not_keep_the_lock(machine, fork, then):
    program = f"""if True:
        import ctypes, os
        from gpuwrap.ledger.ledger import Ledger
        from gpuwrap.ledger.folder import Folder
        with Ledger(Folder({str(machine.state)!r}, create=True)).change():
            if not {fork}:
                os.read(0, 1)
                os._exit(0)
            {then}
    """
    machine.spawn([sys.executable, "-c", program]).wait(PATIENCE)
    assert machine.is_free()


def test_a_fork_beside_a_starting_lease_does_not_hold_it_up(one_card):
    """The fork comes while the pipes to the lease's helper are open at both ends."""
    program = """if True:
        import os, sys, threading, gpuwrap
        def fork():
            if not os.fork():
                os.read(0, 1)
                os._exit(0)
        def fork_as_it_starts(event, _):
            if event == "subprocess.Popen":
                print("forking", flush=True)
                (thread := threading.Thread(target=fork)).start()
                thread.join(1)
        sys.addaudithook(fork_as_it_starts)
        with gpuwrap.lease():
            print("in", flush=True)
    """
    job = one_card.spawn([sys.executable, "-c", program])
    assert (job.line(), job.line()) == ("forking", "in")
    eventually(one_card.is_clean)


def with_failing_release(machine, body):
    """Have the keeper run `body` before each try at releasing its lease."""
    program = f"""if True:
        import errno, itertools, sys
        from gpuwrap import cli
        from gpuwrap.settings import intervals
        from gpuwrap.ledger import keeper
        release, tries = keeper.release, itertools.count()
        def failing(*arguments):
            open("{machine.folder}/tried", "w").close()
            {body}
            release(*arguments)
        assert intervals.KEEPER_RETRY
        keeper.release, intervals.KEEPER_RETRY = failing, 0.01
        sys.exit(cli.main())
    """
    assert machine.command([sys.executable, "-c", program, "exec", "true"]).returncode == 0
    eventually(lambda: not machine.keepers())
    assert (machine.folder / "tried").exists(), "the keeper no longer calls `release`"


def test_a_keeper_outlasts_a_passing_fault(one_card):
    with_failing_release(one_card, "if next(tries) < 3: raise OSError(errno.ENFILE, 'Full')")
    assert one_card.is_clean()


@pytest.mark.parametrize(
    ("fault", "said"),
    [("KeyError('secret')", "KeyError"), ("OSError(errno.EIO, 'Broken', 'secret')", "Broken")],
)
def test_a_keeper_that_crashes_leaves_a_note(one_card, fault, said):
    with_failing_release(one_card, f"raise {fault}")
    assert one_card.is_free()
    for words in ("status",), ("status", "--json"), ("doctor", "--json"):
        shown = " ".join(one_card.run(*words, env={"PATH": "/none"}).stdout.split())
        assert "keeper of " in shown and f": {said} (<string>:" in shown and "secret" not in shown
    os.utime(one_card.state / "keeper.crash", (1, 1))
    assert "crashed" not in one_card.output("status")


def test_a_planted_crash_note_does_no_harm(untrusted_folder):
    (path := untrusted_folder.machine.state / "keeper.crash").write_bytes(
        b"\x1b[2J\xff\n[red]" * 999
    )
    assert "crashed" in untrusted_folder.survives(*REPORTS)["status",].stdout
    path.unlink()
    path.symlink_to(untrusted_folder.outside / "file")
    assert "precious" not in untrusted_folder.survives(*REPORTS)["status",].stdout


def test_a_lease_without_a_keeper_is_pointed_out(machine):
    def reports():
        commands = ("status",), ("doctor",), ("status", "--json"), ("status", "--prometheus")
        signs = "has no keeper", "has no keeper", '"has_keeper": false', "keeperless_leases 1"
        shown = (machine.run(*words, env={"PATH": "/none"}).stdout for words in commands)
        return [sign in text for sign, text in zip(signs, shown, strict=True)]

    machine.hold()
    assert not any(reports())
    kill(machine.keeper())
    assert all(reports())
