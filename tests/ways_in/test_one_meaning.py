"""The same request gives the same result through every way in."""

from dataclasses import dataclass

import pytest
from rig import ways_in
from rig.compose import attached, variables
from rig.driver import card, p100, uuid
from rig.processes import eventually
from rig.ways_in import NAME, WAYS, Request

POOL = 1, 2, 3
WITHOUT_GPU_FLAGS = ways_in.python, ways_in.script
"""These have only gpuwrap's options. No option says a wish, and `--pool` replaces the pool."""


@dataclass(frozen=True)
class Case:
    request: Request
    held: tuple = ()
    """The cards that other jobs hold when the request is sent."""
    freed: int | None = None
    """The one of those that is freed once the request waits."""
    cards: tuple = ()
    share: float = 1
    status: int = 0
    says: str = ""
    not_through: tuple = ()
    """The ways that cannot say this request."""


TABLE = {
    "all is one card": Case(Request(), cards=(1,)),
    "a count": Case(Request(count=2), cards=(1, 3)),
    "a demand": Case(Request(demand=3), cards=(3,)),
    "a wish that is free": Case(Request(wish=3), cards=(3,), not_through=WITHOUT_GPU_FLAGS),
    "a wish that is held": Case(
        Request(wish=3), held=(3,), cards=(1,), not_through=WITHOUT_GPU_FLAGS
    ),
    "a share": Case(Request(gpus="0.25", model="a100"), cards=(1,), share=0.25),
    "memory": Case(Request(memory="20G"), cards=(1,), share=0.5),
    "a model": Case(Request(model="p100"), cards=(2,)),
    "no card": Case(Request(gpus="0"), not_through=(ways_in.python,)),
    "more than the pool has": Case(Request(count=4), status=125, says="4 GPUs of a pool of 3"),
    "a demand outside the pool": Case(
        Request(demand=0), status=125, says="outside", not_through=WITHOUT_GPU_FLAGS
    ),
    "a wait": Case(Request(model="a100"), held=(1, 3), freed=3, cards=(3,)),
    "a timeout": Case(Request(demand=3, timeout="0.2s"), held=(3,), status=75, says="held by"),
}


def pairs(starts):
    return [
        pytest.param(case, way, id=f"{name}-{way.__name__}")
        for name, case in TABLE.items()
        for way in WAYS
        if way not in case.not_through and (case.status == 0) == starts
    ]


@pytest.fixture(autouse=True)
def node(machine, compose):
    machine.cards([card(0), card(1), p100(2), card(3)])
    machine.environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(uuid, POOL))


def send(machine, docker, case, way):
    """Send the request, and check its answer. Return the other jobs that still hold cards."""
    holders = {index: machine.hold(f"--pool={index}") for index in case.held}
    sent = way(machine, docker, case.request)
    if case.freed is not None:
        eventually(machine.waiters)
        assert not docker("ps", "--quiet")
        holders.pop(case.freed).finish()
    status, said = sent.result()
    assert status == case.status, said
    assert case.says in said
    return holders


@pytest.mark.parametrize(("case", "way"), pairs(starts=True))
def test_a_request_gets_the_same_cards_until_its_container_ends(machine, docker, case, way):
    holders = send(machine, docker, case, way)

    container = docker.inspect(NAME)
    seen = variables(container)
    assert container["State"]["Running"]
    assert tuple(attached(container)) == case.cards
    assert seen["CUDA_VISIBLE_DEVICES"] == ",".join(map(str, range(len(case.cards))))
    assert seen["GPUWRAP_COUNT"] == str(len(case.cards))
    assert float(seen.get("GPUWRAP_SHARE") or 1) == case.share

    status = machine.status()
    shares = dict.fromkeys(map(uuid, case.cards), case.share)
    held = {each["uuid"]: each["held"] for each in status["devices"] if each["held"]}
    assert held == shares | dict.fromkeys(map(uuid, holders), 1)
    own = [each for each in status["leases"] if each["id"] == seen.get("GPUWRAP_LEASE")]
    has_lease = case.cards or way.__name__ == "detach"
    assert [(each["devices"], each["unsure"]) for each in own] == (
        [(shares, None)] if has_lease else []
    )
    assert not status["queue"] and not status["unleased"]

    docker("rm", "--force", NAME)
    for holder in holders.values():
        holder.finish()
    # No gpuwrap command runs meanwhile, so it is the keepers that release.
    eventually(machine.is_clean)


@pytest.mark.parametrize(("case", "way"), pairs(starts=False))
def test_a_request_fails_alike_and_leaves_nothing(machine, docker, case, way):
    holders = send(machine, docker, case, way)
    assert not docker.containers()
    status = machine.status()
    assert len(status["leases"]) == len(holders) and not status["queue"]
