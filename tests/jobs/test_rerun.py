"""`gpuwrap rerun`."""

import os
import shutil

from rig.processes import PATIENCE


def test_a_rerun_has_the_line_the_options_and_the_folder_but_todays_variables(machine, jobs):
    (work := machine.folder / "work").mkdir()
    text = 'printf "%s|" "$PWD" "$GPUWRAP_COUNT" "$X" "$@" >>seen'
    words = [
        "-qn2",
        "exec",
        "--log",
        "%x.log",
        "--",
        "sh",
        "-c",
        text,
        "sh",
        "a b",
        "",
        "--n=\udcff",
    ]
    first = jobs.submit(*words, cwd=work, env={"X": "old", "GPUWRAP_NAME": "true"})
    machine.output("wait", first)
    assert machine.output("rerun", "--dry-run", first).startswith(f"would rerun {first}: gpuwrap")

    second = machine.output("rerun", first[:5], env={"X": "new"})
    machine.output("wait", second)
    expected = "".join(f"{work}|2|{x}|a b||--n=\udcff|" for x in ("old", "new"))
    assert (work / "seen").read_bytes() == os.fsencode(expected)
    assert f"queued as {second}" in (work / "true.log").read_text()
    assert f"rerun already, as {second}" in machine.refusal("rerun", first)


def test_failed_picks_each_failure_once_and_in_order_even_for_two_calls(one_card, jobs):
    for n in range(4):
        jobs.script(f"echo {n} >>order; test -e mended || exit {n}", "--name=sweep")
    assert one_card.run("wait", "--name=sweep").returncode == 1
    holder = one_card.hold()
    one_card.output("cancel", jobs.script("echo cancelled >>order"))
    (one_card.folder / "mended").touch()

    calls = [one_card.start("rerun", "--failed") for _ in range(2)]
    assert [each.wait(PATIENCE) for each in calls] == [0, 0]
    printed = sorted(each.stdout.read().decode().split() for each in calls)
    assert printed[0] == [] and set(printed[1]) == jobs.waiting() and len(printed[1]) == 3
    holder.finish()
    assert one_card.run("wait", "--name=sweep").returncode == 0
    assert (one_card.folder / "order").read_text().split() == list("0123123")


def test_a_vanished_folder_or_a_live_job_queues_nothing(machine, jobs):
    (work := machine.folder / "work").mkdir()
    first, second = jobs.script("exit 1"), jobs.script("exit 1", cwd=work)
    machine.run("wait", first, second)
    shutil.rmtree(work)
    said = machine.refusal("rerun", "--failed")
    assert f"'{work}', the working folder of {second}, no longer exists" in said
    assert "has not ended" in machine.refusal("rerun", first, jobs.gated("a"))
    work.mkdir()
    assert len(machine.output("rerun", "--failed").split()) == 2


def test_a_line_that_is_refused_now_can_be_rerun_later(machine, jobs):
    job = jobs.script("exit 1", "-n2")
    machine.run("wait", job)
    result = machine.run("rerun", job, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (result.returncode, result.stdout) == (125, "") and "not queued again" in result.stderr
    assert machine.output("rerun", job)


def test_the_queue_comes_back_after_a_reboot_that_erased_the_state_folder(one_card, jobs):
    one_card.output("wait", jobs.script("echo again >>once"))
    jobs.has_printed(jobs.gated("a"))
    jobs.gated("b")
    jobs.reboot()
    shutil.rmtree(one_card.state)
    first, second = one_card.output("rerun", "--failed").split()
    jobs.has_printed(first, "began a")
    assert jobs.waiting() == {second}


def test_old_records_are_pruned_but_not_that_of_a_live_job(machine, jobs):
    ended, live = jobs.script(":"), jobs.gated("a")
    machine.output("wait", ended)
    (kept,) = machine.folder.glob(".local/state/gpuwrap/*")
    for path in kept.iterdir():
        os.utime(path, (0, 0))
    new = jobs.gated("b")
    assert {path.stem for path in kept.glob("*.json")} == {live, new}
