"""Write a machine's history by hand, and read it back."""

import json
import time

from rig.driver import uuid

HOUR = 3_600_000
FIRST, SECOND = 61001, 61002


def line(key, start, end, cards=None, uid=FIRST, now=None, **more):
    """A lease from `start` to `end` hours before `now`, in the format that the manual gives."""
    now = now or int(time.time() * 1000)
    shares = {uuid(index): share for index, share in ({0: 1} if cards is None else cards).items()}
    times = {"started_ms": now - int(start * HOUR), "ended_ms": now - int(end * HOUR)}
    facts = {"format": 1, "id": key, "uid": uid, "program": "sh", "cards": shares, "waited_ms": 0}
    return facts | times | more


def write(machine, *lines):
    machine.state.mkdir(exist_ok=True)
    text = "".join(each if isinstance(each, str) else json.dumps(each) + "\n" for each in lines)
    (machine.state / "history.jsonl").write_text(text)


def document(machine, *options, **more):
    return json.loads(machine.output("history", "--json", *options, **more))
