"""gpuwrap writes nothing that it could not read again."""

import json
import os

from rig.driver import uuid
from rig.processes import eventually


def test_a_value_that_no_reader_would_take_is_refused(one_card):
    holder = one_card.hold()
    assert "--busy-above" in one_card.refusal("--busy-above=9999999T", "exec", "true")
    assert not one_card.status()["queue"]
    holder.finish()
    eventually(one_card.is_clean)


def test_a_queue_of_large_records_is_full_before_the_ledger_is_too_large(untrusted_folder):
    machine = untrusted_folder.machine
    machine.environment["PATH"] = os.environ["PATH"]
    holder, first = machine.hold("-n", "all"), machine.queue()
    at_the_back = untrusted_folder.live(untrusted_folder.waiter) | {"turn": 2**62}
    large = at_the_back | {"added later": "x" * 10**6}
    planted = [untrusted_folder.record("wait", large) for _ in range(26)]

    assert "the queue is full: 27 launches" in machine.refusal("exec", "true")
    assert len(machine.status()["queue"]) == 27
    holder.finish()
    assert first.line() == uuid(0)
    assert machine.output("cancel", "--all").count("cancelled") == len(planted)
    assert machine.is_free()


def test_a_full_history_is_searched_for_a_job(machine):
    machine.start("exec", "sh", "-c", "echo; exit 3").line()
    eventually(machine.is_clean)
    job_id = json.loads((machine.state / "history.jsonl").read_text())["id"]
    os.rename(machine.state / "history.jsonl", machine.state / "history.1.jsonl")
    machine.output("exec", "true")
    for typed in job_id, job_id[:8].upper():
        assert machine.run("wait", typed).returncode == 3
