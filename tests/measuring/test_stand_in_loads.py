"""The stand-in's loads, on which the tests of measuring and packing rely."""

import time

from rig import driver
from rig.driver import GIB
from rig.loads import HOLD

CARD = driver.uuid(0)


def test_the_driver_shows_a_load_in_a_container_until_it_ends(one_card, runtime):
    load = one_card.load
    is_oci = runtime.name in ("docker", "podman")
    words = runtime.launch(*load.mount(runtime), *(["--rm", "-i"] if is_oci else []))
    job = one_card.start(*words, *load.command(4096, 30, HOLD))
    assert job.line() == CARD

    def activity():
        card = one_card.status()["devices"][0]
        return card["memory_used_bytes"], card["utilization_percent"]

    assert activity() == (4 * GIB, 30)
    assert job.finish() == 0
    assert activity() == (0, 0)


def test_a_load_fails_when_the_memory_is_full(machine):
    load = machine.load
    machine.spawn(load.command(30 * 1024, 0, HOLD, card=CARD)).line()
    assert machine.command(load.command(9 * 1024, 0, 0, card=CARD)).returncode == 0
    failed = machine.command(load.command(9 * 1024, 0, 0, 10 * 1024, 0, 0, card=CARD))
    assert (failed.returncode, failed.stderr) == (1, "load: out of memory\n")


def test_a_load_is_slower_on_a_card_that_is_over_100_percent_busy(machine):
    load = machine.load
    for _ in range(3):
        machine.spawn(load.command(1, 100, HOLD, card=CARD)).line()
    began = time.monotonic()
    assert machine.command(load.command(1, 100, 0.25, card=CARD)).returncode == 0
    assert time.monotonic() - began >= 1
