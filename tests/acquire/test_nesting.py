"""A call inside a lease divides that lease."""

import pytest
from rig.driver import uuid
from rig.machine import GPUWRAP, SHOW
from rig.processes import eventually


@pytest.fixture
def outer(machine):
    """A job that holds cards 1 and 3, with the environment that its children get."""
    job = machine.start("--pool=1,3", "-n2", "exec", "sh", "-c", "env; echo END; read line")
    job.inside = {"env": dict(line.split("=", 1) for line in iter(job.line, "END"))}
    return job


def test_siblings_take_turns_on_the_parents_cards(machine, outer):
    first, second = machine.hold(**outer.inside), machine.hold(**outer.inside)
    assert (first.granted, second.granted) == (uuid(1), uuid(3))
    third = machine.queue(**outer.inside)
    second.finish()
    assert third.line() == uuid(3)


def test_an_outside_waiter_does_not_hold_up_the_inside(machine, outer):
    machine.queue("-n", "all")
    assert machine.hold(**outer.inside).granted == uuid(1)


def test_a_card_stays_held_until_the_last_child_on_it_ends(machine, outer):
    child = machine.hold(**outer.inside)
    outer.finish()
    assert (machine.is_free("--pool=1"), machine.is_free("--pool=3")) == (False, True)
    child.finish()
    assert machine.is_free("--pool=1")


def test_a_request_larger_than_its_parent_is_refused(machine, outer):
    message = machine.refusal("--pool=all", "-n3", "exec", "true", **outer.inside)
    assert "asks for 3 GPUs of a pool of 2" in message and "enclosing lease" in message


def test_an_ended_lease_is_ignored(machine, outer):
    outer.finish()
    machine.hold("--pool=1")
    assert machine.output("exec", *SHOW, **outer.inside) == uuid(3)
    assert machine.output("--pool=0", "exec", *SHOW, **outer.inside) == uuid(0)


def test_a_made_up_lease_is_ignored(one_card):
    one_card.hold()
    assert not one_card.is_free(env={"GPUWRAP_LEASE": "../lock"})


def test_three_levels_in_one_process(one_card):
    assert one_card.output("exec", GPUWRAP, "exec", GPUWRAP, "exec", *SHOW) == uuid(0)
    eventually(one_card.is_clean)


def test_a_container_inside_a_lease(machine, docker, outer):
    machine.hold(**outer.inside)
    seen = machine.variables(*docker.launch("--rm", "--gpus=all"), **outer.inside)
    assert (seen["NVIDIA_VISIBLE_DEVICES"], seen["CUDA_VISIBLE_DEVICES"]) == (uuid(3), "0")
