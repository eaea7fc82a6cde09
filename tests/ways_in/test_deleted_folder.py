"""A launch starts even if the state folder is deleted in the middle of one of its steps."""

import json
import os
import shutil
import signal
import sys

import pytest
from rig import ways_in
from rig.ways_in import Request

# Deletes the folder just before the first FIFO whose name has the given part is made.
DELETING = """
import os, shutil, sys
import gpuwrap.cli

def make_fifo(name, real=os.mkfifo, **options):
    if {part!r} in name and not os.path.exists({done!r}):
        os.mkdir({done!r})
        shutil.rmtree(os.environ["GPUWRAP_STATE_DIR"])
    real(name, **options)

os.mkfifo = make_fifo
sys.exit(gpuwrap.cli.main())
"""


@pytest.mark.parametrize(
    ("way", "part"),
    [
        (ways_in.prefix, ".name-"),
        (ways_in.prefix, ".keeper"),
        (ways_in.detach, ".job"),
        (ways_in.socket, ".name-"),
        (ways_in.compose, ".name-"),
        (ways_in.compose, ".keeper"),
    ],
)
def test_a_launch_outlasts_a_deletion(machine, docker, compose, way, part):
    done = machine.folder / "deleted"
    machine.program = [sys.executable, "-c", DELETING.format(part=part, done=str(done))]
    status, said = way(machine, docker, Request(demand=3)).result()
    assert (status, done.exists()) == (0, True), said
    assert not machine.is_free("--pool=3")


def test_reports_do_not_call_a_card_free_while_its_record_is_deleted(machine, docker):
    ways_in.prefix(machine, docker, Request(demand=3)).result()
    keeper = machine.keeper()
    machine.stop(keeper)
    try:
        shutil.rmtree(machine.state)
        report = json.loads(machine.run("status", "--json").stdout)
        assert {card["state"] for card in report["devices"]} == {"unknown"}
        assert "has been deleted" in machine.run("doctor").stdout
        assert not machine.state.exists()
    finally:
        os.kill(keeper, signal.SIGCONT)
