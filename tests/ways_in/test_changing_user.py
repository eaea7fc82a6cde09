"""A job that changes its user keeps its mask and its lease, or is refused."""

import re
import shutil

import pytest
from rig import require
from rig.processes import eventually, is_root
from rig.runtimes import script


@pytest.fixture
def ran(machine):
    """Put stand-ins for sudo and its like on PATH. Return the file that each of them makes."""
    path = machine.folder / "ran"
    for name in "sudo", "doas", "pkexec", "su", "runuser":
        script(machine.folder / "bin" / name, f"touch {path}")
    machine.environment["PATH"] = f"{machine.folder}/bin:{machine.environment['PATH']}"
    return path


@pytest.mark.parametrize(
    "line",
    [
        "sudo train",
        "sudo -b train",
        "bin/sudo -u alice train",
        "doas train",
        "pkexec train",
        "su - alice -c train",
        "su --login alice -c train",
        "runuser -l alice -c train",
        "env sudo train",
        "env RATE=1 sudo train",
        "nohup sudo train",
        "taskset ff sudo train",
        "nice -n 5 sudo train",
        "timeout 60 sudo train",
        "nohup nice -n 5 timeout 60 su - alice -c train",
    ],
)
def test_a_program_that_would_drop_the_mask_is_refused_before_any_wait(one_card, ran, line):
    one_card.hold()
    message = one_card.refusal("--no-wait", "exec", *line.split())
    assert re.search(r"\b(sudo|doas|pkexec|su|runuser) .*gpuwrap ", message), message
    assert not ran.exists()


def test_a_job_with_no_card_may_use_sudo(machine, ran):
    machine.output("-n0", "exec", "sudo", "train")
    assert ran.exists()


@pytest.mark.parametrize("line", ["echo sudo", "env TOOL=x nice echo sudo", "timeout 60 echo sudo"])
def test_sudo_as_an_argument_is_left_alone(machine, ran, line):
    assert machine.output("exec", *line.split()) == "sudo"


@pytest.mark.parametrize(
    "words",
    [["su", "nobody", "-s", "/bin/sh", "-c"], ["runuser", "-u", "nobody", "--", "sh", "-c"]],
    ids=["su", "runuser"],
)
def test_work_that_another_user_leaves_running_stays_masked_and_held(machine, words):
    require(is_root() and shutil.which(words[0]), f"changing user needs root and {words[0]}")
    machine.folder.chmod(0o1777)
    seen, keep_going = machine.folder / "seen", machine.folder / "keep-going"
    keep_going.touch()
    text = f"echo $CUDA_VISIBLE_DEVICES >{seen}; while [ -e {keep_going} ]; do sleep 0.1; done"
    train = script(machine.folder / "train", text)
    try:
        machine.output("--pool=2", "exec", *words, f"{train} >/dev/null 2>&1 &")
        assert eventually(lambda: seen.exists() and seen.read_text()) == "2\n"
        assert not machine.is_free("--pool=2")
    finally:
        keep_going.unlink()
    eventually(machine.is_clean)
