"""A launch beside a long queue, whose waiters are copies of one real waiter's record."""

import os
import select
import signal

import pytest
from rig.driver import uuid
from rig.processes import eventually

from gpuwrap.ledger.folder import Folder, new_id
from gpuwrap.ledger.ledger import Ledger


@pytest.fixture
def lengthen(machine):
    """The function that copies the last waiter. It returns the FIFOs that keep the copies alive."""
    fifos = []

    def copy_last_waiter(count):
        with Folder(str(machine.state), create=False) as folder:
            ledger = Ledger(folder)
            last = ledger.read().queue[-1]
            with ledger.change() as change:
                for _ in range(count):
                    copy = last._replace(caller=last.caller._replace(id=new_id()))
                    fifos.append(change.add(copy, has_turn=True))
        return fifos

    yield copy_last_waiter
    for fifo in fifos:
        os.close(fifo)


def test_a_launch_on_other_cards_starts_and_the_next_one_waits_for_it(machine, lengthen):
    machine.hold("--pool=0")
    machine.queue("--pool=0")
    lengthen(30)
    first = machine.hold("--pool=1")
    second = machine.queue("--pool=1")
    first.finish()
    assert second.line() == uuid(1)
    assert len(machine.waiters()) == 31


def test_one_waiter_among_many_keeps_its_claim(machine, lengthen):
    machine.hold("--pool=0,3", "-n2", "--time=1h")
    machine.queue("--pool=0")
    lengthen(30)
    machine.queue("--pool=1,3", "-n2")
    assert not machine.is_free("--pool=1")
    assert machine.is_free("--pool=2")


def test_waiters_for_other_cards_still_count_towards_a_limit(machine, lengthen):
    machine.hold("--pool=0")
    machine.queue("--pool=0", "--name=sweep", "--limit=1")
    lengthen(30)
    assert not machine.is_free("--pool=1", "--name=sweep", "--limit=1")


def test_a_launch_on_other_cards_wakes_the_waiter_whose_card_it_finds_free(machine, lengthen):
    holder = machine.hold("--pool=0")
    real = machine.queue("--pool=0")
    fifos = lengthen(30)
    real.kill()
    real.wait()
    os.kill(machine.keeper(), signal.SIGKILL)
    holder.finish()
    eventually(lambda: not machine.keepers())
    assert not select.select(fifos, [], [], 0)[0]
    machine.hold("--pool=1")
    assert select.select(fifos, [], [], 0)[0]


def test_a_waiter_that_comes_to_want_a_card_is_noticed(machine, lengthen):
    machine.hold("--pool=0")
    machine.queue("--pool=0")
    lengthen(30)
    with Folder(str(machine.state), create=False) as folder:
        ledger = Ledger(folder)
        assert ledger.is_long_queue_elsewhere([uuid(1)])
        waiter = ledger.read().queue[-1]
        other_card = waiter.need.candidates[0]._replace(uuid=uuid(1))
        with ledger.change() as change:
            change.rewrite(waiter._replace(need=waiter.need._replace(candidates=(other_card,))))
        assert not ledger.is_long_queue_elsewhere([uuid(1)])
