"""Streams, signals, the environment and the exit status are as without the prefix."""

import os
import random
import re
import signal
import sys

import pytest
from rig.machine import GPUWRAP
from rig.runtimes import script

OURS = {"GPUWRAP_OUTER", "CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"}
OURS |= {"BASH_ENV", "DOCKER_HOST", "GPUWRAP_COUNT", "GPUWRAP_GRANTED", "GPUWRAP_LEASE"}


@pytest.fixture(params=["launch", "pass-through"])
def prefix(request, machine):
    """Words that have gpuwrap run any program, by either of its paths."""
    if request.param == "launch":
        return ["exec"]
    (machine.folder / "docker").symlink_to("/usr/bin/env")
    return ["./docker"]


def test_the_job_is_the_process_that_the_caller_started_with_no_child_of_ours(machine):
    job = machine.start("exec", "sh", "-c", "read kids </proc/$$/task/$$/children; echo $$ $kids")
    assert job.stdout.read().split() == [str(job.pid).encode()]


@pytest.mark.parametrize(("ending", "status"), [("exit 75", 75), ("kill -TERM $$", -15)])
def test_the_status_is_the_jobs(machine, prefix, ending, status):
    assert machine.run(*prefix, "sh", "-c", ending).returncode == status


def test_a_containers_status_is_the_jobs(machine, runtime):
    assert machine.run(*runtime.launch(), "sh", "-c", "exit 42").returncode == 42


@pytest.mark.parametrize("ignored", [[], ["SIGINT", "SIGHUP", "SIGTERM", "SIGCHLD", "SIGTSTP"]])
def test_ignored_and_blocked_signals_are_the_callers(machine, prefix, ignored):
    def arrange():
        for name in ignored:
            signal.signal(signal.Signals[name], signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR1, signal.SIGQUIT])

    words = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    bare = machine.command(words, preexec_fn=arrange).stdout
    assert machine.run(*prefix, *words, preexec_fn=arrange).stdout == bare
    assert int(bare.split()[-1], 16) & (1 << signal.SIGPIPE - 1) == 0


def test_a_waiter_that_ignores_sigint_keeps_waiting(one_card):
    holder = one_card.hold()
    waiter = one_card.queue(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    waiter.send_signal(signal.SIGINT)
    holder.finish()
    assert waiter.line()


@pytest.mark.parametrize("locale", [{}, {"LANG": "C"}, {"LC_CTYPE": "POSIX"}, {"LC_ALL": "C"}])
def test_the_environment_is_the_callers(machine, prefix, locale):
    odd = {"LANG": None, **locale, "BASH_FUNC_f%%": "() { :\n}", "RAW": os.fsdecode(b"\xff\xfe=")}
    bare = machine.command(["env", "-0"], env=odd, text=False).stdout.split(b"\0")
    wrapped = machine.run(*prefix, "env", "-0", env=odd, text=False).stdout.split(b"\0")
    wrapped = [re.sub(rb"^PATH=[^:]*/exec-\w+:", b"PATH=", entry) for entry in wrapped]  # Shims.
    assert [entry for entry in wrapped if entry.partition(b"=")[0].decode() not in OURS] == bare


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_arguments_keep_their_bytes(machine, prefix, locale):
    words = [b"", b"\xff\xfe", "é\n".encode(), b"--", b"-n"]
    result = machine.run(*prefix, "printf", r"%s\0", *words, text=False, env={"LC_ALL": locale})
    assert result.stdout.split(b"\0")[:-1] == words


def test_a_dry_run_keeps_odd_bytes_and_shows_no_escape_sequence(machine):
    word = b"\x1b[2J\xff'\\7"
    line = machine.run("--dry-run", "exec", "printf", "%s", word, text=False).stdout
    assert b"\x1b" not in line
    assert machine.command(["bash", "-c", line], text=False).stdout == word


def test_binary_streams_pass_through_a_container(machine, runtime):
    data = random.Random(1).randbytes(1 << 20)
    launch = runtime.gpu_launch(machine.folder)
    assert machine.run(*launch, "cat", input=data, text=False).stdout == data


def test_input_is_not_read_during_a_wait(one_card):
    holder = one_card.hold()
    job = one_card.start("exec", "cat")
    job.stdin.write(b"early\n")
    job.queued()
    holder.finish()
    assert job.line() == "early"


def test_descriptors_are_the_callers(machine, prefix):
    listing = "ls /proc/$$/fd"
    line = '"$@" sh -c "$0" <&- 2>&- 7</dev/null'
    bare = machine.command(["sh", "-c", line, listing]).stdout
    assert machine.command(["sh", "-c", line, listing, GPUWRAP, *prefix]).stdout == bare == "1\n7\n"


def test_a_message_with_nowhere_to_go_does_not_cost_the_job(machine):
    reader, writer = os.pipe()
    os.close(reader)
    job = machine.start("-v", "exec", "echo", "ran", stderr=writer)
    os.close(writer)
    assert job.line() == "ran"


def test_command_substitution_ends_with_a_detached_launch(machine, oci_runtime):
    words = [GPUWRAP, *oci_runtime.launch("-d"), "sleep", "600"]
    result = machine.command(["sh", "-c", 'id=$("$@" 2>&1); echo "$id"', "sh", *words])
    assert oci_runtime.inspect(result.stdout.strip())["State"]["Running"]


def test_sigterm_reaches_a_container_through_its_client(machine, oci_runtime):
    trap = 'trap "echo caught; exit 3" TERM; echo ready; sleep 600 & wait'
    job = machine.start(*oci_runtime.launch("--rm"), "sh", "-c", trap)
    job.line()
    job.terminate()
    assert (job.line(), job.wait()) == ("caught", 3)


def test_a_script_without_an_interpreter_line_runs_as_in_a_shell(machine):
    (path := machine.folder / "job").write_text('echo "$1"\n')
    path.chmod(0o755)
    assert machine.output("exec", "./job", "ran") == "ran"


def test_a_program_that_cannot_run_fails_as_in_a_shell_and_holds_nothing(one_card):
    (one_card.folder / "data").touch()
    script(one_card.folder / "orphan", "").write_text("#!/no/such/interpreter\n")
    script(one_card.folder / "alien", "").write_bytes(b"\x7fELF\0\0\0")
    cases = {"nothing": 127, "": 127, "./orphan": 127, "./data": 126, "./alien": 126, "/tmp": 126}
    for program, status in cases.items():
        one_card.refusal("exec", program, status=status)
        assert one_card.is_free()


def test_a_pass_through_loads_nothing_but_gpuwrap(machine):
    def modules(*words):
        trace = machine.command([sys.executable, "-X", "importtime", *words]).stderr
        return {line.rpartition("|")[2].strip() for line in trace.splitlines()}

    script(machine.folder / "docker", "")
    entry = "import gpuwrap.cli; gpuwrap.cli.main()"
    extra = modules("-c", entry, "./docker", "ps") - modules("-c", "pass")
    assert {name.partition(".")[0] for name in extra} - {"errno"} == {"gpuwrap"}
