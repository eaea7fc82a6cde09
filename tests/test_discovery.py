"""What the probe learns from NVIDIA's driver, and what it does without."""

import pickle
import sys

import pytest
from rig.driver import GIB, MIB, card, slice_uuid, sliced, uuid


@pytest.fixture
def discover(machine):
    """The node as a fresh process finds it, since the loader reads its path only at the start."""

    def run(**options):
        script = (
            "import pickle, sys; from gpuwrap.devices import probe;"
            f" pickle.dump(probe.discover(**{options}), sys.stdout.buffer)"
        )
        result = machine.command([sys.executable, "-c", script], text=False)
        assert result.returncode == 0, result.stderr
        return pickle.loads(result.stdout)

    return run


def test_activity_is_read_only_on_request(machine, discover):
    machine.cards(
        [
            card(0, used=3 * GIB, utilisation=87),
            card(1, memory=None, utilisation="!999"),
            sliced(2, {1: ("1g.5gb", {"used": 20 * MIB})}),
            card(3, error=15),
        ]
    )
    node = discover(activity=True)
    assert node.activity == {
        uuid(0): (3 * GIB, 87),
        uuid(1): (None, None),
        slice_uuid(2, 1): (20 * MIB, None),
    }
    assert (node.driver, node.cuda) == ("535.161.08", (12, 2))
    assert discover().activity == {}
