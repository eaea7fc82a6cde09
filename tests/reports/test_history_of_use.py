"""What `gpuwrap history` says of use: the figures, their totals over a period, and pipelines."""

import csv
import os
import re
from datetime import UTC, datetime
from functools import partial

import pytest
from rig import CHECKOUT, past
from rig.driver import GIB, uuid
from rig.past import FIRST, HOUR, SECOND, document, write

from gpuwrap.reports import pipeline_table

NEW_YEAR = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp() * 1000)
DECEMBER = "--since=2025-12-01", "--until=2026-01-01"
IN_UTC = {"env": {"TZ": "UTC"}}
KEY, PIPELINE = "0123456789abcdef", "feedfacefeedface"

line = partial(past.line, now=NEW_YEAR)


def table(machine, *options, **more):
    return list(csv.DictReader(machine.output("history", "--csv", *options, **more).splitlines()))


def screen(machine, *options, **more):
    return [
        " ".join(row.split()) for row in machine.output("history", *options, **more).split("\n")
    ]


def use(percent, gib=4):
    return {"mean_utilization_percent": percent, "peak_memory_bytes": int(gib * GIB)}


def hours(total):
    return total["gpu_hours"], total["used_gpu_hours"], total["measured_gpu_hours"]


def test_figures_are_beside_the_request_and_unknown_is_not_zero(machine):
    figures = {"requested_memory_bytes": 10 * GIB, "energy_joules": 7.5, **use(0.0)}
    malformed = {"peak_memory_bytes": "4G", "mean_utilization_percent": 1e99, "other_cards": 7}
    write(machine, line("old", 3, 2), line("new", 2, 1, **figures), line("bad", 2, 1, **malformed))
    old, new, bad = document(machine)["leases"]
    assert {key: new[key] for key in figures} == figures and new["used_gpu_hours"] == 0
    assert {each[key] for each in (old, bad) for key in (*figures, "used_gpu_hours")} == {None}

    old, new, _ = table(machine)
    assert [old[key] for key in figures] == [""] * 4
    assert {key: float(new[key]) for key in figures} == figures
    assert list(old).index("waited_for") == 19  # Columns are only ever added at the end.
    assert screen(machine)[2].endswith("1h00m 0% 4G")


def test_the_manual_has_every_field(machine):
    write(machine, line("a", 2, 1))
    manual = (CHECKOUT / "docs/formats.md").read_text()
    found = document(machine)
    objects = found, found["leases"][0], found["users"][0], *table(machine, "--totals")
    assert set().union(*objects) - set(re.findall(r"`(\w+)`", manual)) == set()
    assert set(table(machine)[0]) == {*found["leases"][0], "gpus"}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([line("a", 4, 0, {0: 1, 1: 1}, **use(25))], (8, 2, 8)),
        ([line("a", 4, 0, {0: 0.5}, **use(25)), line("b", 4, 0, {1: 1})], (6, 1, 2)),
        ([line("a", 4, 0)], (4, None, 0)),
        ([line("a", 4, 0, **use(50)), line("b", 3, 1, within=["a"], **use(100))], (4, 2, 4)),
        ([line("a", 4, 0), line("b", 3, 1, within=["a"], **use(100))], (4, 2, 2)),
        ([line("a", 4, 0, reservation=True), line("b", 3, 1, within=["a"], **use(50))], (4, 1, 2)),
        ([line("a", 4, 0, reservation=True), line("b", 5, 3, {0: 1, 1: 1})], (7, None, 0)),
        ([line("a", 4, 0, {}), line("b", 3, 1, within=["a"], **use(50))], (2, 1, 2)),
        ([line(key, 4, 0, project="lab", **use(25)) for key in "ab"], (4, 2, 4)),
    ],
    ids=[
        *("two cards", "a share", "unmeasured", "in a job", "in an unmeasured job"),
        *("in a reservation", "taken over by a reservation", "in a job with no card", "a project"),
    ],
)
def test_hours_held_used_and_measured(machine, lines, expected):
    write(machine, *lines)
    (user,) = document(machine)["users"]
    assert hours(user) == expected


def test_a_groups_reservation_counts_only_while_no_member_has_its_card(machine):
    write(machine, line("a", 4, 0, uid=0, reservation=True), line("b", 3, 2))
    found = document(machine)
    assert {each["uid"]: each["gpu_hours"] for each in found["users"]} == {0: 3, FIRST: 1}
    assert found["devices"][0]["gpu_hours"] == 4


def test_a_months_report_has_only_the_hours_inside_it(machine):
    write(
        machine,
        line("november", 800, 790),
        line("into december", 750, 740, **use(50)),
        line("into january", 2, -10, {0: 1, 1: 1}, uid=0, sudo_uid=SECOND, host="=b", **use(25)),
        line("january", 0, -5),
        line("forged", 9, 8, sudo_uid=SECOND, time_ms=2000),
    )
    rows = table(machine, *DECEMBER, **IN_UTC)
    assert [(row["id"], row["uid"], row["gpu_hours"], row["host"]) for row in rows] == [
        ("into december", str(FIRST), "4.0", os.uname().nodename),
        ("into january", str(SECOND), "4.0", "'=b"),
        ("forged", str(FIRST), "1.0", os.uname().nodename),
    ]
    assert (rows[2]["time_seconds"], rows[2]["overrun_seconds"]) == ("2.0", "3598.0")
    first, second = table(machine, "--totals", *DECEMBER, **IN_UTC)
    assert (hours(first), first["overruns"]) == (("5.0", "2.0", "4.0"), "1")
    assert (hours(second), second["until"]) == (("4.0", "1.0", "4.0"), "2026-01-01T00:00:00Z")
    assert table(machine, "--user=root") == []

    shown = screen(machine, "--totals", *DECEMBER, **IN_UTC)
    assert shown[:2] == [
        "3 leases since 2025-12-01 00:00 until 2026-01-01 00:00",
        "9.00 GPU-hours held; 3.00 used, of the 8.00 that were measured",
    ]
    assert "1 job ran past the stated --time: forged." in shown
    # The day starts in the caller's own time zone.
    assert len(table(machine, *DECEMBER, env={"TZ": "XXX+2"})) == 4


def test_a_running_job_counts(machine):
    machine.hold("-n2")
    machine.edit_lease(lambda lease: lease.update(since=(NEW_YEAR - 3 * HOUR) * 10**6))
    found = document(machine, *DECEMBER, **IN_UTC)
    assert (found["users"][0]["gpu_hours"], found["users"][0]["running"]) == (6, 1)
    assert (found["leases"], found["running"][0]["gpu_hours"]) == ([], 6)
    (row,) = table(machine, *DECEMBER, **IN_UTC)
    assert (row["outcome"], row["end_estimated"], row["gpu_hours"]) == ("running", "1", "6.0")
    assert table(machine, "--until=2025-12-01") == table(machine, "--failed") == []


def test_one_job_is_drawn_over_time(machine):
    traces = {"memory_trace": "0599", "utilization_trace": "?9\x1b0"}
    more = {"outcome": "failed", "packed": True, "time_ms": HOUR // 2, "energy_joules": 360_000}
    write(machine, line(KEY, 2, 0, requested_memory_bytes=5 * GIB, **use(40), **traces, **more))
    shown = screen(machine, KEY[:4].upper())
    assert {
        "peak 4 GiB, of 5 GiB asked for",
        "mean util 40%",
        "energy 100 Wh",
        "ran 2h00m; it stated 30m00s, and overran by 1h30m",
        "memory " + "_" * 16 + "+" * 16 + "@" * 32,
        "util " + "?" * 16 + "@" * 16 + "?" * 16 + "_" * 16,
    } <= set(shown)
    assert "packing may be the cause" in shown[-1]
    assert "memory " + "_" * 8 + "+" * 7 + "@" * 14 in screen(machine, KEY, env={"COLUMNS": 40})


def test_a_job_beyond_its_grant_is_named_in_every_form(machine):
    notes = {"above_share": True, "other_cards": [uuid(2)], "card_fault": "GPU is lost"}
    write(machine, line(KEY, 2, 1, name="greedy", requested_memory_bytes=GIB, **use(9), **notes))
    for options in [], ["--totals"], [KEY]:
        shown = " ".join(screen(machine, *options))
        assert "greedy" in shown and "above its share: 4G of 1G" in shown
        assert "on GPU 2, which it was not granted" in shown and "GPU is lost" in shown
    (job,), (row,), (user,) = (
        document(machine)["leases"],
        table(machine),
        table(machine, "--totals"),
    )
    assert (job["above_share"], job["other_devices"]) == (True, [uuid(2)])
    assert (row["above_share"], row["other_devices"]) == ("1", uuid(2))
    assert job["device_fault"] == row["device_fault"] == "GPU is lost"
    assert (user["jobs_above_share"], user["jobs_on_other_devices"]) == ("1", "1")


def test_jobs_are_selected_by_ids_or_by_name(machine):
    names = {"aaaa1": "lr-1", "bbbb2": "lr-2", "cccc3": "other"}
    write(machine, *(line(key, 2, 1, name=name) for key, name in names.items()))
    assert [row["name"] for row in table(machine, "--name", "lr-*")] == ["lr-1", "lr-2"]
    assert [row["name"] for row in table(machine, "aaaa", "cccc")] == ["lr-1", "other"]
    assert {"name lr-2", "name other"} <= set(screen(machine, "bbbb", "cccc"))
    assert len(screen(machine, "--name", "lr-*")) == 3


def task(key, name, start, end, cards=None, **more):
    facts = {"task": name, "pipeline": PIPELINE, "outcome": "finished"}
    return line(key, start, end, cards, **facts | {"requested_memory_bytes": 40 * GIB} | more)


def test_a_pipelines_table(machine):
    write(
        machine,
        line("reservation", 9, 0, reservation=True),
        task("a", "FOLD:ALIGN (a)", 5, 3, waited_ms=60_000, within=["reservation"], **use(20, 3)),
        task("b", "FOLD:ALIGN (b)", 3, 1, {1: 1}, packed=True, outcome="failed", **use(30, 3.9)),
        task("c", "train (1)", 5, 2, {2: 1, 3: 1}, **use(100, 38)),
        task("d", "its container", 5, 2, {2: 1, 3: 1}, within=["c"], **use(100, 38)),
        task("e", "\x1b[2J", 1, 0),
        task("f", "cancelled", 1, 1, {}),
        task("g", "of another run", 1, 0, pipeline=KEY, container=PIPELINE),
    )
    text = pipeline_table.render(str(machine.state), PIPELINE)
    *rows, again = [" ".join(row.split()) for row in text.splitlines()]
    assert rows == [
        "PROCESS TASKS MEAN WAIT HELD USED PEAK ENOUGH",
        "train 1 0s 6.00 6.00 38G -n 2",
        "ALIGN 2 30s 4.00 1.00 3.9G --memory 5G",
        r"\x1b[2J 1 0s 1.00 ? ? ?",
        "HELD and USED are GPU-hours. PEAK is the most memory of one task on one GPU.",
        "USED leaves out 1 task with no measurement.",
        "1 packed task failed, and packing may be the cause: ALIGN (b).",
    ]
    assert screen(machine, again.split()[-1]) == rows
    assert [row["id"] for row in table(machine, PIPELINE[:6])] == list("abcdef")
    assert pipeline_table.render(str(machine.state), "0" * 16) == ""
    assert pipeline_table.render(str(machine.folder / "absent"), PIPELINE) == ""


def test_a_detached_pipeline_has_its_table_beneath_its_own_facts(machine):
    write(machine, task("a", "ALIGN (a)", 2, 1, **use(50)), line(PIPELINE, 3, 0, {}, name="flow"))
    shown = screen(machine, PIPELINE)
    assert "name flow" in shown and "ALIGN 1 0s 1.00 0.50 4G --memory 5G" in shown
    assert [row["id"] for row in table(machine, PIPELINE)] == [PIPELINE]
    assert hours(table(machine, PIPELINE, "--totals")[0]) == ("1.0", "0.5", "1.0")


def test_only_its_owner_sees_a_jobs_line_and_it_is_not_wrapped(machine, user):
    secret = "--token=" + "s" * 200
    key = machine.output("--detach", "-n0", "exec", "true", secret, "a b")
    machine.output("wait", key)
    facts = dict(row.split(" ", 1) for row in screen(machine, key))
    assert facts["line"].endswith(f"exec true {secret} 'a b'")
    assert facts["folder"] == str(machine.folder) and os.path.exists(facts["log"])
    shown = machine.output("history", key, **user(FIRST))
    assert key in shown and "token" not in shown
