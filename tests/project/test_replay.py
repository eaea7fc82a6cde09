"""benchmarks/replay.py, run as its users run it."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/replay.py"
HEADER = "arrival_s,run_s,gpus\n"
TRACE = HEADER + "0,600,1\n60,600,all\n120,6000,0.5\n30,60,0.5\n"


def replay(folder, text, *options):
    (folder / "trace").write_bytes(text.encode())
    words = [sys.executable, SCRIPT, "trace", "--cards=2", "--schedule=out", *options]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    assert "Traceback" not in result.stderr
    if result.returncode:
        return result.stderr, []
    return " ".join(result.stdout.split()), (folder / "out").read_text().splitlines()[1:]


def test_without_times_a_long_job_passes(tmp_path):
    said, rows = replay(tmp_path, TRACE)
    assert rows == ["0,0", "6120,0 1", "120,1", "30,1"]
    assert "mean wait: 25.2 min mean wait, several cards: 101.0 min longest wait: 101.0 min" in said
    assert f"utilisation: {(600 + 1200 + 3000 + 30) / (2 * 6720):.1%}" in said


def test_with_times_it_does_not(tmp_path):
    assert replay(tmp_path, TRACE, "--times=2")[1] == ["0,0", "600,0 1", "1200,0", "30,1"]


def test_a_trace_from_a_spreadsheet_gives_the_same(tmp_path):
    saved = "\ufeff" + TRACE.upper().replace(",", " , ").replace("\n", "\r\n") + ",,\r\n\r\n"
    assert replay(tmp_path, saved) == replay(tmp_path, TRACE)


def test_users_share_fairly_unless_it_is_the_baseline(tmp_path):
    rows = ["0,600,2,ann", "1,600,2,ann", "2,600,2,ann", "3,60,2,ben", "4,60,2, cat "]
    trace = "arrival_s,run_s,gpus,user\n" + "\n".join(rows)
    said, rows = replay(tmp_path, trace)
    assert [row.split(",")[0] for row in rows] == ["0", "720", "1320", "600", "660"]
    assert "median user's mean wait: 10.9 min" in said
    said, rows = replay(tmp_path, trace, "--baseline")
    assert [row.split(",")[0] for row in rows] == ["0", "600", "1200", "1800", "1860"]
    assert "median user's mean wait: 29.9 min" in said


@pytest.mark.parametrize(("stated", "start"), [("300", "120,1"), ("", "1200,0"), ("0", "1200,0")])
def test_a_job_passes_on_the_time_that_it_states(tmp_path, stated, start):
    trace = f"arrival_s,run_s,gpus,time_s\n0,600,1,600\n60,600,all,600\n120,6000,1,{stated}\n"
    assert replay(tmp_path, trace)[1][2] == start


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "needs the header"),
        (HEADER, "has no jobs"),
        (HEADER + "0,1,3\n", "job 1: gpus 3 asks for 3 GPUs of a pool of 2"),
        (HEADER + "0,1,1\n0,nan,1\n", "job 2 of trace: nan is not"),
        (HEADER + "0,1\n", "has no 'gpus'"),
        ("arrival_s,run_s,gpus,time_s\n0,1,1,-5\n", "job 1 of trace: -5 is not"),
        ("{", "cannot read trace"),
    ],
)
def test_a_bad_trace_is_explained(tmp_path, text, fault):
    assert fault in replay(tmp_path, text)[0]


@pytest.mark.parametrize("form", ["--csv", "--json"])
def test_a_history_shows_what_more_cards_would_buy(machine, form):
    machine.cards(2)
    holder = machine.hold("-n2")
    machine.run("--timeout=1.5", "exec", "true")  # The CSV has only whole seconds.
    waiter = machine.queue("-n0.5")
    machine.run("--timeout=2", "exec", "true")
    assert holder.finish() == waiter.finish() == 0
    history = machine.output("history", form)
    few, more = (replay(machine.folder, history, f"--cards={n}")[1] for n in (2, 4))
    assert [row.split(",")[1] for row in (*few, *more)] == ["0 1", "0", "0 1", "2"]
    assert float(few[1].split(",")[0]) > float(more[1].split(",")[0])
