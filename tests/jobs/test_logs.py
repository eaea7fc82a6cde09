"""`gpuwrap logs`, and the names that --log gives."""

import pytest
from rig.processes import PATIENCE

from gpuwrap.launch import log_names

ALICE, BOB = 4321, 4322


def test_follow_prints_as_the_job_does_and_ends_with_it(one_card, jobs):
    holder, job = one_card.hold(), jobs.gated("a")
    following = one_card.start("logs", "-f", job[:6])
    assert f"queued as {job}" in following.line()
    holder.finish()
    while following.line() != "began a":
        pass
    jobs.finish("a", 3)
    assert following.wait(PATIENCE) == 0
    assert following.stdout.read().endswith(b"ended: failed, with status 3\n")
    assert one_card.run("logs", "-f", job, cwd="/").stdout == jobs.log(job)


def test_a_name_prints_each_log_under_a_heading(machine, jobs):
    ids = [jobs.script(f"printf '{n}\\377\\n'", f"--name=a/{n}", "--log=%x-%j.%%") for n in "12"]
    machine.output("wait", *ids)
    logs = [(machine.folder / f"a_{n}-{e}.%").read_bytes() for n, e in enumerate(ids, 1)]
    printed = machine.run("logs", "--name=a/*", text=False).stdout
    headings = [f"==> {each} a/{n} <==\n".encode() for n, each in enumerate(ids, 1)]
    assert printed == headings[0] + logs[0] + b"\n" + headings[1] + logs[1]


@pytest.mark.parametrize(
    ("template", "name", "expected"),
    [
        ("logs/%x/%j", "..", "logs/__/ID"),
        ("%x.out", "../../etc/x", ".._.._etc_x.out"),
        ("%x/out", "", "_/out"),
        ("%x", "%j\n", "%j_"),
        ("%%j 5% %A", "a", "%j 5% %A"),
        ("%x", "é" * 200, "é" * 100),
    ],
)
def test_the_name_of_a_log(template, name, expected):
    assert log_names.expand(template, "ID", name) == expected


def test_a_log_is_named_after_a_container(machine, jobs, docker):
    machine.output("wait", jobs.submit("--log=%x", *docker.launch("--name=box"), "echo", "hi"))
    assert "\nhi\n" in (machine.folder / "box").read_text()


def test_follow_ends_when_its_reader_has_gone(machine, jobs):
    job = jobs.gated("a")
    following = machine.start("logs", "--follow", job)
    following.line()
    following.stdout.close()
    assert following.wait(PATIENCE) == 0 and not following.stderr.read()


def test_a_job_without_a_log_to_read(machine, jobs):
    machine.hold()
    (foreground,) = jobs.running()
    assert "was not detached" in machine.refusal("logs", foreground)
    assert "not a regular file" in machine.refusal("logs", jobs.script(":", "--log=/dev/null"))
    deleted = jobs.script(":", "--log=gone")
    (machine.folder / "gone").unlink()
    assert "No such file" in machine.refusal("logs", deleted)


def test_the_line_is_private_and_no_variable_is_kept(machine, jobs, user):
    alice = user(ALICE, umask=0) | {"env": {"TOKEN": "in-a-variable"}}
    job = jobs.submit("exec", "true", "--key=on-the-line", **alice)
    machine.output("wait", job)
    (record,) = machine.folder.glob(f".local/state/gpuwrap/*/{job}.json")
    assert (record.stat().st_mode & 0o777, record.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert "on-the-line" in record.read_text() and "in-a-variable" not in record.read_text()
    shared = [path.read_bytes() for path in machine.state.iterdir() if path.is_file()]
    assert not any(b"on-the-line" in data for data in shared)
    assert "Only its owner" in machine.refusal("logs", job, **user(BOB))
    assert "Only its owner" in machine.refusal("rerun", job, env={"HOME": machine.folder / "root"})


def test_a_home_that_cannot_be_written_stops_no_launch(machine, jobs):
    (machine.folder / "file").touch()
    env = {"XDG_STATE_HOME": machine.folder / "file"}
    result = machine.run("--detach", "exec", "true", env=env)
    assert result.returncode == 0 and "will not know this job" in result.stderr
    assert machine.run("wait", result.stdout.strip(), env=env).returncode == 0
    assert "cannot write to" in machine.refusal("rerun", "--failed", env=env)
