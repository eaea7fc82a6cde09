"""A card stays held while anything that its job has started lives."""

import json
import os
import resource
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from rig.driver import uuid
from rig.machine import GPUWRAP, HOLD, SHOW
from rig.processes import PATIENCE, eventually, kill, state, stop

ALICE, BOB = 61001, 61002
RLIMIT_LOCKS = 10
DAEMON = "(setsid env -i sh -c 'echo $$; exec sleep 600 >&- 2>&-' <&- &)"
"""It keeps no parent, session, variable or descriptor of the job's."""


@pytest.fixture
def leftover():
    """Read the PID that a job prints, and end that process after the test."""
    handles = []

    def read(job):
        handles.append(os.pidfd_open(pid := int(job.line())))
        return pid

    yield read
    for handle in handles:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)


def leave_daemon(machine, leftover, *options, **more):
    job = machine.start(*options, "exec", "sh", "-c", f"{DAEMON}; read line", **more)
    pid = leftover(job)
    eventually(lambda: "sleep" in Path(f"/proc/{pid}/comm").read_text())
    return job, pid


@pytest.mark.parametrize(
    "keeper", [lambda pid: None, kill, stop], ids=["kept", "killed", "stopped"]
)
def test_a_daemon_holds_the_card_until_it_ends(one_card, user, leftover, keeper):
    job, pid = leave_daemon(one_card, leftover, **user(ALICE))
    keeper(one_card.keeper())
    waiter = one_card.queue(**user(BOB))
    job.finish()
    message = one_card.refusal("--no-wait", "exec", "true", status=75, **user(BOB))
    assert f"(sleep, left running by sh, PID {pid})" in message and not waiter.has_printed()
    kill(pid)
    assert waiter.line() == uuid(0)


def test_the_keeper_follows_one_process_after_another(one_card, leftover):
    job = one_card.start("exec", "sh", "-c", f"{DAEMON}; {DAEMON}")
    pids = {leftover(job), leftover(job)}
    (first,) = eventually(lambda: survivors(one_card) & pids)
    kill(first)
    (second,) = eventually(lambda: survivors(one_card) & pids - {first})
    assert not one_card.is_free()
    kill(second)
    eventually(one_card.is_clean)


def survivors(machine):
    return {each["survivor"]["pid"] for each in machine.leases().values() if each["survivor"]}


def test_a_chain_of_forks_is_never_lost_between_two_links(one_card):
    chain = """if True:
        import os, select
        while not select.select([0], [], [], 0.001)[0]:
            if os.fork():
                os._exit(0)
    """
    job = one_card.start("exec", sys.executable, "-c", chain)
    job.wait(PATIENCE)
    assert not any(one_card.is_free() for _ in range(5))
    job.stdin.close()
    eventually(one_card.is_clean)


def test_status_names_a_leftover_process_and_release_frees_its_card(one_card, leftover):
    job, pid = leave_daemon(one_card, leftover)
    (record,) = one_card.leases()
    assert "still running" in one_card.refusal("release", record.stem)
    job.finish()
    said = " ".join(one_card.output("status").split())
    assert f"left sleep (PID {pid}) running" in said and f"gpuwrap release {record.stem}" in said
    (lease,) = json.loads(one_card.output("status", "--json"))["leases"]
    assert (lease["pid"], lease["survivor"], lease["unsure"]) == (pid, "sleep", None)
    one_card.output("release", record.stem)
    assert one_card.is_free() and state(pid) != "Z"
    eventually(lambda: one_card.is_clean() and not one_card.keepers())


def test_an_agent_that_was_started_on_demand_holds_nothing(one_card, leftover):
    agent = shutil.copy("/bin/sleep", one_card.folder / "ssh-agent")
    job = one_card.start("exec", "sh", "-c", f"{agent} 600 & echo $!")
    pid = leftover(job)
    eventually(one_card.is_clean)
    assert state(pid) != "Z"


def test_in_apptainer(one_card, hpc_runtime, leftover):
    job = one_card.start(*hpc_runtime.launch(), "sh", "-c", "setsid sleep 600 & echo $!")
    pid = leftover(job)
    job.wait(PATIENCE)
    assert not one_card.is_free()
    kill(pid)
    eventually(one_card.is_clean)


def test_a_nested_job_keeps_only_its_own_cards(machine, leftover):
    job = machine.start("-n2", "exec", "sh", "-c", '"$@"; true', "sh", *nested(DAEMON))
    pid = leftover(job)
    job.wait(PATIENCE)
    assert (machine.is_free("--pool=0"), machine.is_free("--pool=1")) == (False, True)
    kill(pid)
    eventually(machine.is_clean)


def nested(line):
    return GPUWRAP, "exec", "sh", "-c", line


def test_a_nested_container_keeps_only_its_own_cards(machine, podman):
    launch = GPUWRAP, *podman.launch("-d"), "sleep", "600"
    machine.output("-n2", "exec", "sh", "-c", '"$@"; true', "sh", *launch)
    assert (machine.is_free("--pool=0"), machine.is_free("--pool=1")) == (False, True)


def test_a_descendant_that_queues_does_not_wait_for_itself(one_card):
    line = '(unset GPUWRAP_LEASE; while kill -0 $$; do :; done; exec "$@") &'
    job = one_card.start("exec", "sh", "-c", line, "sh", GPUWRAP, "exec", *SHOW)
    job.wait(PATIENCE)
    assert job.line() == uuid(0)


def test_a_hard_limit_that_leaves_no_room_for_the_tag(one_card, leftover):
    capped = {"preexec_fn": lambda: resource.setrlimit(RLIMIT_LOCKS, (100, 100))}
    job = one_card.start("exec", "sh", "-c", "setsid sleep 600 & echo $!", **capped)
    pid = leftover(job)
    job.wait(PATIENCE)
    assert not one_card.is_free()
    kill(pid)
    eventually(one_card.is_clean)


def test_a_caller_that_cannot_see_a_descendant_leaves_the_lease_to_its_keeper(
    one_card, user, unshare, leftover
):
    job, pid = leave_daemon(one_card, leftover, **user(ALICE))
    job.finish()
    hide = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    one_card.prefix = ["unshare", "--mount", "sh", "-c", hide, "sh"]
    waiter = one_card.queue(**user(BOB))
    kill(pid)
    assert waiter.line() == uuid(0)


@pytest.mark.parametrize("proc", [["--mount-proc"], []], ids=["own proc", "the host's proc"])
def test_in_another_pid_namespace(one_card, unshare, proc):
    init = ["unshare", "--pid", "--fork", *proc, "sh", "-c", '"$@"; echo over; sleep 600', "sh"]
    job = one_card.spawn([*init, *nested("exec 3<&0; cat <&3 &")])
    assert job.line() == "over" and not one_card.is_free()
    job.stdin.close()
    eventually(one_card.is_clean)


CHILDREN = {
    "started": f"subprocess.Popen({HOLD}, env=os.environ | grant.environment)",
    "forked": "os.environ.update(grant.environment)"
    "; os.fork() or (os.write(1, b'\\n'), os.read(0, 1), os._exit(0))",
}


@pytest.mark.parametrize("child", CHILDREN.values(), ids=CHILDREN)
@pytest.mark.parametrize("then", ["pass", "os.kill(os.getpid(), 9)"], ids=["leaves", "is killed"])
def test_a_child_that_outlives_a_block_of_the_api(one_card, user, child, then):
    program = f"""if True:
        import gpuwrap, os, subprocess
        with gpuwrap.lease() as grant:
            {child}
            {then}
    """
    job = one_card.spawn([sys.executable, "-c", program])
    job.line()
    job.wait(PATIENCE)
    eventually(lambda: survivors(one_card))
    assert not one_card.is_free() and not one_card.is_free(**user(BOB))
    job.stdin.close()
    eventually(one_card.is_clean)


def test_a_fork_holds_the_card_before_it_has_run_at_all(one_card):
    program = """if True:
        import os
        os.register_at_fork(after_in_child=lambda: (os.read(0, 1), os._exit(0)))
        import gpuwrap
        with gpuwrap.lease() as grant:
            os.environ.update(grant.environment)
            limits = open("/proc/self/limits").read()
            os.fork()
            print(limits == open("/proc/self/limits").read(), flush=True)
    """
    job = one_card.spawn([sys.executable, "-c", program])
    assert job.line() == "True", "the parent does not keep the tag"
    assert job.wait(PATIENCE) == 0 and not one_card.is_free()
    job.stdin.close()
    eventually(one_card.is_clean)


def test_a_child_on_record_needs_no_keeper_to_vouch_for_it(one_card, user):
    program = "import gpuwrap, os, subprocess\nwith gpuwrap.lease() as grant: "
    program += CHILDREN["started"]
    job = one_card.spawn([sys.executable, "-c", program])
    eventually(lambda: survivors(one_card))
    kill(one_card.keeper())
    assert not one_card.is_free(**user(BOB))
    job.stdin.close()
    eventually(lambda: one_card.is_free(**user(BOB)))
