"""`gpuwrap status`."""

import re

from rig.driver import card, uuid
from rig.processes import stop

from gpuwrap.system.processes import user_name


def rows(machine, *options):
    return [re.split(" {2,}", line) for line in machine.output(*options, "status").splitlines()]


def test_cards_holders_and_waiters(machine):
    machine.cards([card(0), card(1), card(2, error=15), card(3)])
    holder = machine.hold()
    first, second = machine.queue("--pool=0"), machine.queue("--pool=0,3", "-n2")
    stop(first.pid)
    (lease,) = machine.leases()
    me, model = user_name(lease.stat().st_uid), card(0)["name"]

    shown = [
        [cell for cell in row if not re.fullmatch(r"\d+s", cell)]
        for row in rows(machine, "--pool=0,1")
    ]
    assert shown == [
        ["GPU", "MODEL", "STATE", "USER", "PID", "PROGRAM", "FOR", "LEASE"],
        ["0", model, "held", me, str(holder.pid), "sh", lease.stem],
        ["1", model, "free"],
        ["2", "-", "unusable"],
        ["3", model, "not in pool"],
        [""],
        ["The pool is --pool '0,1'."],
        ["GPU 2 is unusable: GPU is lost."],
        [""],
        ["QUEUE", "WANTS", "STATE", "USER", "PID", "PROGRAM", "FOR"],
        ["1", "1 GPU", "stopped", me, str(first.pid), "sh"],
        ["2", "2 GPUs", "waiting", me, str(second.pid), "sh"],
    ]


def test_an_unused_node_is_left_without_a_state_folder(machine):
    assert [row[2] for row in rows(machine)[1:5]] == ["free"] * 4
    assert not machine.state.exists()


def test_a_held_card_that_the_caller_cannot_see_is_listed(machine):
    machine.hold("--pool=3")
    machine.cards(1)
    assert rows(machine)[2][:3] == [uuid(3), "-", "held"]


def test_other_peoples_text_is_shown_as_text(machine):
    machine.hold()
    machine.edit_lease(lambda lease: lease["caller"].update(program="\x1b[2J\n\ud800"))
    assert r"\x1b[2J\n\ud800" in rows(machine)[1]


def test_a_damaged_lease_leaves_no_card_shown_as_free(machine):
    machine.hold()
    (record,) = machine.leases()
    record.write_text("{")
    result = machine.run("status")
    assert (result.returncode, result.stdout.count("unknown")) == (125, 4)
    assert f"{record} is damaged" in result.stderr
