"""The history: what is recorded when a lease ends, and what `gpuwrap history` shows."""

import csv
import io
import json
import os
import re
import time

import pytest
from rich.cells import cell_len
from rig.driver import uuid
from rig.past import FIRST, SECOND, document, line, write
from rig.processes import eventually, kill

from gpuwrap.acquire.waiting import new_caller
from gpuwrap.ledger import history
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.records import Lease
from gpuwrap.settings.request import WHOLE


def test_each_lease_is_recorded_once_with_its_cards_and_its_wait(machine):
    holder = machine.hold("-n4")
    waiters = [machine.queue("-n0.5") for _ in range(6)]
    assert document(machine)["leases"] == []
    for job in holder, *waiters:
        job.finish()

    first, *rest = document(machine)["leases"]
    assert first["devices"] == {uuid(index): 1 for index in range(4)}
    assert [list(each["devices"].values()) for each in rest] == [[0.5]] * 6
    assert all(each["waited_seconds"] > first["waited_seconds"] for each in rest)
    assert not any(each["end_estimated"] for each in [first, *rest])
    eventually(lambda: not machine.keepers())
    assert (machine.state / "history.jsonl").read_text().count("\n") == 7


def test_an_end_that_nobody_saw_is_marked(machine):
    holder = machine.hold()
    kill(machine.keeper(), holder.pid)
    assert document(machine)["leases"][0]["end_estimated"]


def test_a_lease_that_a_reboot_ended_counts_no_further_than_the_boot(machine):
    holder = machine.hold()
    kill(machine.keeper(), holder.pid)
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)

    def before_the_boot(lease):
        lease["caller"]["boot"]["id"] = "an earlier one"
        lease["since"] = int(booted - 7200) * 10**9

    machine.edit_lease(before_the_boot)
    (lease,) = document(machine)["leases"]
    assert lease["end_estimated"] and lease["gpu_hours"] == pytest.approx(2, abs=0.01)


def test_work_inside_a_reservation_is_not_counted_twice(one_card):
    one_card.output("reserve", "--for=1h")
    one_card.output("exec", "true")
    assert [each["gpu_hours"] for each in document(one_card)["leases"]] == [0]
    one_card.output("release")
    job, reservation = document(one_card)["leases"]
    assert (job["gpu_hours"], job["within"]) == (0, [reservation["id"]])
    assert reservation["kind"] == "reservation" and 0 < reservation["gpu_hours"] < 0.1


def test_any_user_can_add_to_the_history_whatever_the_umask(machine, user):
    for uid in FIRST, SECOND:
        machine.output("exec", "true", **user(uid, 0o077))
        eventually(lambda: not machine.keepers())
    assert [each["uid"] for each in document(machine, **user(FIRST))["leases"]] == [FIRST, SECOND]
    assert len(list(machine.state.glob("history*"))) == 1


@pytest.mark.parametrize("kind", ["link", "hard link", "fifo", "folder"])
def test_anything_but_a_plain_history_file_is_set_aside(machine, kind):
    precious, path = machine.folder / "precious", machine.state / "history.jsonl"
    precious.write_text("untouched")
    machine.state.mkdir()
    makers = {"link": path.symlink_to, "hard link": path.hardlink_to}
    makers |= {"fifo": lambda _: os.mkfifo(path), "folder": lambda _: path.mkdir()}
    makers[kind](precious)
    machine.output("exec", "true")
    assert len(document(machine)["leases"]) == 1
    assert precious.read_text() == "untouched"


def test_a_history_that_cannot_be_written_fails_no_job(one_card, user):
    one_card.output("exec", "true")
    eventually(lambda: not one_card.keepers())
    one_card.state.chmod(0o1777)  # So that it cannot be set aside either.
    (one_card.state / "history.jsonl").chmod(0o644)
    for _ in range(2):
        result = one_card.run("--no-wait", "exec", "true", **user(FIRST))
        assert (result.returncode, result.stderr) == (0, "")
    eventually(one_card.is_clean)
    assert len(document(one_card)["leases"]) == 1


def test_the_history_is_bounded_and_keeps_the_newest(machine, monkeypatch):
    monkeypatch.setattr(history, "FILE_BYTES", 1000)
    folder = Folder(str(machine.state), create=True)
    leases = [Lease(new_caller("sh"), {"a": WHOLE}, (), 0, 0, None) for _ in range(200)]
    for lease in leases:
        history.record(folder, [history.of_lease(lease, None, has_keeper=True)])
    sizes = [path.stat().st_size for path in machine.state.glob("history*")]
    assert len(sizes) == 8 and max(sizes) <= 1000
    kept = [each["id"] for each in document(machine)["leases"]]
    assert len(kept) > 35 and kept == [lease.caller.id for lease in leases[-len(kept) :]]
    listed = machine.output("history", "--last=12").splitlines()[1:13]
    assert [row[:8] for row in listed] == [key[:8] for key in kept[-12:]]
    assert f"id         {kept[0]}" in machine.output("history", kept[0])


def test_damage_costs_only_the_damaged_lines(machine):
    changes = [
        {"format": 2},
        {"uid": -1},
        {"cards": {"a": float("nan")}},
        {"cards": []},
        {"ended_ms": 10**30},
        {"task": 7},
        {"within": [[]]},
    ]
    bad = [*(line("bad", 2, 1) | change for change in changes), "[" * 99999 + "\n", "null\n"]
    write(machine, line("good", 2, 1), *bad, "\r\n", '{"format":1,"id":"torn')
    machine.output("exec", "true")
    result = machine.run("history", "--json")
    assert [each["program"] for each in json.loads(result.stdout)["leases"]] == ["sh", "true"]
    assert (result.returncode, "left out 10 records" in result.stderr) == (0, True)


@pytest.fixture
def week(machine):
    now = int(time.time() * 1000)
    write(
        machine,
        line("long", 100, 90, {0: 1, 1: 1}, waited_ms=60_000, now=now),
        line("inner", 39, 38, {2: 1}, SECOND, within=["outer"], now=now),
        line("outer", 40, 30, {2: 1}, SECOND, reservation=True, now=now),
        line("overrun", 31, 27, {2: 1}, SECOND, within=["outer"], now=now),
        line("share", 28, 20, {0: 0.25}, waited_ms=180_000, task="ALIGN (a)", now=now),
    )
    return machine


def hours(found, part, key):
    return {each[key]: pytest.approx(each["gpu_hours"], abs=0.02) for each in found[part]}


def test_totals_by_user_and_by_card(week):
    found = document(week)
    assert hours(found, "leases", "id") == {
        "long": 20,
        "inner": 0,
        "outer": 10,
        "overrun": 3,
        "share": 2,
    }
    assert hours(found, "users", "uid") == {FIRST: 22, SECOND: 13}
    assert hours(found, "devices", "uuid") == {uuid(0): 12, uuid(1): 10, uuid(2): 13}
    first = found["users"][0]
    assert (first["waited_seconds"], first["longest_wait_seconds"]) == (240, 180)


def test_since_cuts_a_lease_at_the_start_of_the_period(week):
    assert hours(document(week, "--since", " 1D "), "leases", "id") == {"share": 1}
    assert len(document(week, "--since=2020-01-01 09:30")["leases"]) == 5
    assert hours(document(week, f"--user={SECOND}"), "users", "uid") == {SECOND: 13}


def test_the_totals_and_the_timeline(week):
    week.hold("--pool=3")
    shown = week.output("history", "--since=150h", "--totals")
    rows = [" ".join(row.split()) for row in shown.splitlines()]
    assert re.fullmatch(r"6 leases since .*", rows[0])
    assert rows[1] == "35.00 GPU-hours held; their use was not measured"
    # 75 columns of two hours each. Each lease starts a moment before a column does.
    patterns = r"0 \.{24}aAAAAA\.{30}a{5}\.{10}", r"1 \.{24}aAAAAA\.{45}", r"2 \.{54}bB{6}b\.{13}"
    assert all(map(re.fullmatch, patterns, rows[4:7])), shown
    assert re.fullmatch(r"3 \.{74}[a-z]", rows[7])
    assert rows[8].startswith(f"A=uid {FIRST} B=uid {SECOND}")
    assert f"uid {FIRST} 2 22.00 ? 2m00s 3m00s" in rows
    assert f"2 {uuid(2)} 3 13.00 ? 0s" in rows
    assert "includes 1 job still running" in shown and "ALIGN" not in shown


def test_the_default_is_the_list_of_jobs(week):
    shown = week.output("history", "--last=2")
    rows = [" ".join(row.split()) for row in shown.splitlines()]
    assert rows[0] == "ID ENDED USER GPU JOB OUTCOME WAITED RAN"
    assert rows[2].endswith(f"{FIRST} 0.25 of 0 ALIGN (a) unknown 3m00s 8h00m")
    assert rows[4:] == ["These are the last 2. For more, use --last; for the hours, --totals."]


def test_the_list_fits_a_terminal_of_24_lines(machine):
    write(machine, *(line(f"{n:016x}", 2, 1, uid=FIRST + n % 7) for n in range(99)))
    assert len(machine.output("history").splitlines()) <= 23


def test_the_screen_fits_with_56_cards_and_long_names(machine):
    machine.cards(40)
    everything = dict.fromkeys(range(0, 56, 3), 1)
    lines = [line(str(n), 900 - n, 1, {n: 1}, FIRST + n, task="名前" * 99) for n in range(56)]
    write(machine, *lines, line("all", 9000, 1, everything, estimated=True))
    shown = machine.output("history", "--totals")
    assert max(map(cell_len, [*shown.splitlines(), *machine.output("history").splitlines()])) <= 80
    assert all(uuid(index) in shown for index in range(56)) and "+=others" in shown


def test_names_with_the_same_start_stay_apart(driverless):
    for name in "stand-in-a", "stand-in-b":
        driverless.output(f"--pool={name}", "exec", "true")
    rows = [row.split()[0] for row in driverless.output("history", "--totals").splitlines()[4:6]]
    assert rows == ["stand-in-a", "stand-in-b"]


def test_a_timeline_of_a_moment_has_columns_of_a_second(one_card):
    one_card.output("exec", "true")
    assert "A column is 1s;" in one_card.output("history", "--totals")


def test_an_empty_history(machine):
    assert machine.output("history") == "No finished jobs on record."
    assert machine.output("history", "--totals") == "No jobs on record."
    assert machine.output("history", "--totals", "--csv").count("\n") == 0
    assert f"of uid {FIRST} on record" in machine.output("history", f"--user={FIRST}")
    assert machine.output("history", "--csv").count("\n") == 0
    assert document(machine)["users"] == []
    assert not machine.state.exists()


def test_other_peoples_text_is_neither_an_escape_nor_a_formula(machine):
    texts = ["=1+1", " +A1", "-2", "@SUM(A1)", "\t=1", 'a",=1;=2\r\n\x1b[2J\ud800', "[bold]x"]
    write(machine, *(line(text, 2, 1, task=text, folder=text) for text in texts))
    rows = list(csv.DictReader(io.StringIO(machine.output("history", "--csv"))))
    safe = ["'=1+1", "' +A1", "'-2", "'@SUM(A1)", r"\t=1", r'a",=1;=2\r\n\x1b[2J\ud800', "[bold]x"]
    assert [[row[key] for row in rows] for key in ("id", "task", "folder")] == [safe] * 3
    assert (rows[0]["devices"], float(rows[0]["gpu_hours"])) == (uuid(0), 1)
    shown = machine.output("history", env={"COLUMNS": 120})
    assert safe[-2] in shown and safe[-1] in shown


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--since=2026-13-01", "neither a duration nor a date"),
        ("--since=", "neither a duration nor a date"),
        ("--user=no-such-login", "has no user"),
        ("--last=-1", "not a number"),
        ("--last=5 --csv", "lists every lease"),
        ("--last=5 --totals", "counts every lease"),
        ("--until=soon", "--until: 'soon' is neither a duration nor a date"),
        ("--since=2026-03-01 --until=2026-03-01", "is not after --since"),
        ("--name=absent", "no job has a name that matches"),
        ("abcd --name=a", "both --name and the ID"),
        ("--json --csv", "exclude each other"),
    ],
)
def test_bad_options(machine, words, said):
    assert said in machine.refusal("history", *words.split())
